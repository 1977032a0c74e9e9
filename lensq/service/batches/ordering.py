"""Put rows in the order that lets a worker's caches do the most, and cut them into chunks.

Rows that share an image come together, and then rows that share a long prefix. Otherwise they
keep the order of the file. Rows wait on disk, so memory does not grow with them.
"""

import hashlib
import os
import sqlite3
import tempfile
from collections.abc import Iterator
from typing import Self

from lensq.protocol.chat import TextPart
from lensq.protocol.errors import JobError
from lensq.protocol.row import MAX_ROWS, BatchRow

CHUNK_ROWS, CHUNK_BYTES = 64, 4 * 2**20
LEAST_CHUNK_ROWS, LEAST_CHUNKS = 8, 16  # a small batch is cut finer, for several workers to share
LINK_CHARACTERS, LINKS = 256, 32

_IN_ORDER = """
SELECT start, size, shared FROM (
  SELECT *, min(line) OVER (PARTITION BY coalesce(shared, substr(chain, 1, 8), line)) AS first
  FROM (
    SELECT line, start, size, chain,
      CASE WHEN count(image) OVER (PARTITION BY image) > 1 THEN image END AS shared
    FROM rows WHERE NOT refused
  )
) ORDER BY first, chain, line
"""


class Ordering:
    def __init__(self) -> None:
        self.rows = self._size = 0
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self._index = sqlite3.connect("", check_same_thread=False)  # a temporary file too
        self._index.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -32768; CREATE TABLE rows"
            " (line INTEGER PRIMARY KEY, name UNIQUE, refused, start, size, image, chain)"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._index.close()
        self._spool.close()

    def add(self, row: BatchRow) -> None:
        """A row whose `custom_id` was used before is refused in its place."""
        if self.rows == MAX_ROWS:
            raise JobError("too_many_rows", f"a batch may have {MAX_ROWS:,} rows at most")
        name = None if row.problem else _digest(row.custom_id or "", size=16)
        data = row.model_dump_json(exclude_defaults=True).encode() + b"\n"
        try:
            self._index.execute(
                "INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?)",
                (row.line, name, not name, self._size, len(data), *_shareable(row)),
            )
        except sqlite3.IntegrityError:
            [(first,)] = self._index.execute("SELECT line FROM rows WHERE name = ?", [name])
            error = JobError("duplicate_custom_id", f"line {first} has the same custom_id")
            self.add(row.refused(error))
        else:
            self._size += self._spool.write(data)
            self.rows += 1

    def refused_chunks(self) -> Iterator[list[bytes]]:
        return self._chunks("SELECT start, size, NULL FROM rows WHERE refused", 16 * CHUNK_ROWS)

    def chunks(self) -> Iterator[list[bytes]]:
        """Each row is a `BatchRow` as a line of JSON."""
        usual = min(max(self.rows // LEAST_CHUNKS, LEAST_CHUNK_ROWS), CHUNK_ROWS)
        return self._chunks(_IN_ORDER, usual)

    def _chunks(self, query: str, usual: int) -> Iterator[list[bytes]]:
        """A chunk runs on, up to twice its usual rows or bytes, to keep an image's rows in one."""
        self._spool.flush()
        chunk: list[bytes] = []
        held, last = 0, None
        for start, size, image in self._index.execute(query):
            stretch = 2 if image and image == last else 1
            if chunk and (len(chunk) >= stretch * usual or held + size > stretch * CHUNK_BYTES):
                yield chunk
                chunk, held = [], 0
            chunk.append(os.pread(self._spool.fileno(), size, start))
            held, last = held + size, image
        if chunk:
            yield chunk


def _shareable(row: BatchRow) -> tuple[bytes | None, bytes | None]:
    """Its last image, and a chain of digests that starts alike for prompts that do."""
    if not row.body:
        return (_digest(row.image_url) if row.image_url else None), None
    image, links, text = None, list[bytes](), ""
    for message in row.body.messages:
        text += message.role
        for part in message.content:
            if isinstance(part, TextPart):
                text += part.text[: LINKS * LINK_CHARACTERS]
                while len(text) >= LINK_CHARACTERS:
                    links.append(_digest(text[:LINK_CHARACTERS]))
                    text = text[LINK_CHARACTERS:]
            else:
                image = _digest(part.image_url.url)
                links.append(_digest(text + image.hex()))
                text = ""
    return image, b"".join(links[:LINKS]) or None


def _digest(text: str, size: int = 8) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:size]
