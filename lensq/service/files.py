"""Uploaded files, and the output of batches.

`files/<full id>` is a `StoredFile`. Its bytes are `contents/<full id>/<n>`, written first.
"""

import secrets
import time
from collections.abc import Iterator
from functools import partial
from typing import IO, Literal

from pydantic import BaseModel

from lensq.data.streams import PART_BYTES, PARTS_AHEAD
from lensq.infra.store.base import Store, StoreError
from lensq.infra.threads import for_each, map_ahead
from lensq.protocol.errors import JobError
from lensq.protocol.file import FILE_ID, FileObject
from lensq.service.records import full_id_of, full_ids_in, read_record

FILES, CONTENTS = "files", "contents"


class StoredFile(BaseModel):
    format: Literal[1] = 1
    file: FileObject | None  # None is a tombstone
    parts: int = 0


class Files:
    def __init__(self, store: Store) -> None:
        self._store = store

    def upload(
        self, tenant: str, content: IO[bytes], name: str, purpose: str, keep: float
    ) -> FileObject:
        file_id, now = f"file-{newest_first()}", int(time.time())
        parts = enumerate(iter(partial(content.read, PART_BYTES), b""))
        for_each(lambda part: self.write_part(tenant, file_id, *part), parts, PARTS_AHEAD)
        file = FileObject(
            id=file_id,
            bytes=content.tell(),
            created_at=now,
            expires_at=int(now + keep),
            filename=name,
            purpose=purpose,
        )
        self.complete(tenant, file, -(-file.bytes // PART_BYTES))
        return file

    def write_part(self, tenant: str, file_id: str, number: int, data: bytes) -> None:
        self._store.create(_part_key(tenant, file_id, number), data)

    def complete(self, tenant: str, file: FileObject, parts: int) -> None:
        record = StoredFile(file=file, parts=parts).model_dump_json().encode()
        self._store.create(f"{FILES}/{full_id_of(tenant, file.id)}", record)

    def get(self, tenant: str, file_id: str) -> tuple[FileObject, int]:
        """With the number of its parts."""
        stored = self.stored(full_id_of(tenant, file_id)) if FILE_ID.fullmatch(file_id) else None
        if not (stored and stored.file):
            raise JobError("file_not_found", "there is no such file")
        return stored.file, stored.parts

    def stored(self, full_id: str) -> StoredFile | None:
        return read_record(self._store, f"{FILES}/{full_id}", StoredFile)

    def list(
        self, tenant: str, after: str = "", oldest_first: bool = False
    ) -> Iterator[FileObject]:
        folder, last = f"{FILES}/{tenant}", full_id_of(tenant, after)
        found = full_ids_in(self._store, folder, FILE_ID, "" if oldest_first else f"{FILES}/{last}")
        full_ids = (full_id for full_id, _ in found)
        if oldest_first:
            full_ids = (x for x in reversed([*full_ids]) if not after or x < last)
        return (
            stored.file for stored in map_ahead(self.stored, full_ids) if stored and stored.file
        )

    def content(self, tenant: str, file_id: str) -> Iterator[bytes]:
        return self.parts(tenant, file_id, range(self.get(tenant, file_id)[1]))

    def parts(self, tenant: str, file_id: str, numbers: range) -> Iterator[bytes]:
        def read(number: int) -> bytes:
            if (part := self._store.get(_part_key(tenant, file_id, number))) is None:
                raise StoreError(f"a part of {file_id} is gone")
            return part

        return map_ahead(read, numbers, PARTS_AHEAD)

    def delete(self, tenant: str, file_id: str) -> None:
        """A tombstone keeps a slow task from bringing a batch's output back."""
        full_id = full_id_of(tenant, file_id)
        self._store.put(f"{FILES}/{full_id}", StoredFile(file=None).model_dump_json().encode())
        self._store.clear(f"{CONTENTS}/{full_id}")


def newest_first() -> str:
    """32 digits that sort before all earlier ones, since a store lists in one direction only."""
    return f"{2**56 - time.time_ns() // 1000:014x}{secrets.token_hex(9)}"


def _part_key(tenant: str, file_id: str, number: int) -> str:
    return f"{CONTENTS}/{full_id_of(tenant, file_id)}/{number}"
