"""The durable records under jobs and batches.

`<open folder>/<full id>` is a header on one line, then a body. It exists until the work has ended.
`<ended folder>/<full id>` is the final record. It is written once, and replaced only by a
tombstone: a final record with the status "deleted".
"""

import heapq
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import groupby
from operator import itemgetter
from typing import Literal

from pydantic import BaseModel

from lensq.infra.store.base import Store
from lensq.protocol.errors import JobError

log = logging.getLogger(__name__)

HEADER_BYTES = 128 * 1024  # enough for the largest metadata and URLs, fully escaped


class Header(BaseModel):
    format: Literal[1] = 1
    id: str
    tenant: str

    @property
    def full_id(self) -> str:
        return full_id_of(self.tenant, self.id)


class FinalRecord(BaseModel):
    header: Header
    status: Literal["completed", "failed", "cancelled", "expired", "deleted"]


class RecordStore[H: Header, F: FinalRecord]:
    """A subclass sets the class attributes for one kind of work."""

    noun: str
    ids: re.Pattern[str]
    open_folder: str
    ended_folder: str
    header_type: type[H]
    final_type: type[F]

    def __init__(self, store: Store, end_if_overdue: Callable[[H], bool] = lambda _: False) -> None:
        """`end_if_overdue` sees each open header that is read, and says whether it ended it."""
        self._store, self._end_if_overdue = store, end_if_overdue

    def open(self, header: H, body: bytes) -> None:
        record = header.model_dump_json().encode() + b"\n" + body
        self._store.create(f"{self.open_folder}/{header.full_id}", record)

    def end(self, final: F) -> bool:
        """The first writer wins. False if there was a final record already."""
        key = f"{self.ended_folder}/{final.header.full_id}"
        return self._store.create(key, final.model_dump_json().encode())

    def tombstone(self, final: F) -> None:
        """Replace any final record. The tombstone keeps a late writer from adding one."""
        assert final.status == "deleted"
        key = f"{self.ended_folder}/{final.header.full_id}"
        self._store.put(key, final.model_dump_json().encode())

    def close(self, full_id: str) -> None:
        """Delete the open record. Call it last, since recovery looks only at open records."""
        self._store.delete(f"{self.open_folder}/{full_id}")

    def forget(self, full_id: str) -> None:
        self._store.delete(f"{self.ended_folder}/{full_id}")

    def final(self, full_id: str) -> F | None:
        return read_record(self._store, f"{self.ended_folder}/{full_id}", self.final_type)

    def state(self, full_id: str) -> H | F | None:
        return self.load(full_id, HEADER_BYTES)[0]

    def load(self, full_id: str, first: int | None = None) -> tuple[H | F | None, bytes]:
        """The final record if there is one, or else the header and its body.

        The open record is read first, because it is deleted only after the final one is written.
        """
        record = self._store.get(f"{self.open_folder}/{full_id}", first)
        if (final := self.final(full_id)) or record is None:
            return final, b""
        line, _, body = record.partition(b"\n")
        header = self.header_type.model_validate_json(line)
        return (self.final(full_id), b"") if self._end_if_overdue(header) else (header, body)

    def find(self, tenant: str, name: str) -> H | F:
        """By an id that a caller gave. Raises `JobError` if it is unknown or was deleted."""
        found = self.state(full_id_of(tenant, name)) if self.ids.fullmatch(name) else None
        if found is None or is_tombstone(found):
            raise JobError(f"{self.noun}_not_found", f"there is no such {self.noun}")
        return found

    def list[V](self, tenant: str, after: str, view: Callable[[H | F], V]) -> Iterator[V]:
        """In order of id. Open records are listed first, so one that ends meanwhile is not lost."""
        folders = (f"{self.open_folder}/{tenant}", f"{self.ended_folder}/{tenant}")
        listings = (full_ids_in(self._store, x, self.ids, f"{x}/{after}") for x in folders)
        for full_id, _ in groupby(heapq.merge(*listings), key=itemgetter(0)):
            with skipping_unreadable(full_id):
                if (found := self.state(full_id)) and not is_tombstone(found):
                    yield view(found)

    def open_ids(self, tenant: str | None = None) -> Iterator[tuple[str, float]]:
        folder = f"{self.open_folder}/{tenant}" if tenant else self.open_folder
        return full_ids_in(self._store, folder, self.ids)

    def ended_before(self, cutoff: float) -> Iterator[str]:
        """The full ids that have a final record from before `cutoff`, and no open record."""
        for full_id, at in full_ids_in(self._store, self.ended_folder, self.ids):
            if at < cutoff and self._store.get(f"{self.open_folder}/{full_id}", first=1) is None:
                yield full_id


def is_tombstone(found: Header | FinalRecord) -> bool:
    return isinstance(found, FinalRecord) and found.status == "deleted"


def full_id_of(tenant: str, name: str) -> str:
    return f"{tenant}/{name}"


def full_ids_in(
    store: Store, folder: str, ids: re.Pattern[str], after: str = ""
) -> Iterator[tuple[str, float]]:
    """With the time that each was written. Keys that lensq did not write are left out."""
    for entry in store.list(folder, after):
        *above, tenant, name = entry.key.split("/")
        if folder in ("/".join(above), "/".join([*above, tenant])) and ids.fullmatch(name):
            yield full_id_of(tenant, name), entry.modified


def read_record[R: BaseModel](store: Store, key: str, kind: type[R]) -> R | None:
    record = store.get(key)
    return None if record is None else kind.model_validate_json(record)


@contextmanager
def skipping_unreadable(full_id: str) -> Iterator[None]:
    try:
        yield
    except ValueError:
        log.error("the record of %s is damaged, or from a newer lensq", full_id)
