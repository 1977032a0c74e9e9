"""Turn a batch's input into chunks. The plan becomes real with the first entry of the ledger."""

import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

from lensq.infra.store.base import StoreError
from lensq.infra.threads import map_ahead
from lensq.protocol.errors import JobError
from lensq.protocol.row import BatchRow
from lensq.service.batches.chunks import ChunkKey, write_chunk
from lensq.service.batches.ordering import Ordering
from lensq.service.batches.records import BatchHeader, BatchRecords, LedgerEntry, Manifest
from lensq.service.batches.sources import BatchInput
from lensq.service.services import Services

LOOK_SECONDS = 2  # how soon planning notices that its batch has ended


def plan(services: Services, full_id: str) -> None:
    """Safe to run twice, and to cut off."""
    records = BatchRecords(services.store, full_id)
    header, source = records.state(), records.source()
    if not (isinstance(header, BatchHeader) and source) or records.entry(0):
        return
    planner = _Planner(services, records)
    try:
        made = planner.write_chunks(BatchInput(services, header, source))
        if not (made.rows or (header.watch and not header.retry_of)):
            raise JobError("empty_file", f"{header.input_url or 'the file'} has no rows or files")
    except JobError as error:
        made = Manifest(name=planner.name, model="", at=time.time(), error=error.problem)
    except StoreError:  # so that failed attempts do not pile up until the batch ends
        with suppress(StoreError):
            services.store.clear(f"{records.folder}/{planner.name}")
        raise
    records.add_entry(LedgerEntry(plan=made, marks=[(made.at, 0)]))
    if made.error or not ((first := records.entry(0)) and first.plan.name == made.name):
        services.store.clear(f"{records.folder}/{planner.name}")
    services.task_queue.schedule(records.task("advance"))


class _Planner:
    def __init__(self, services: Services, records: BatchRecords) -> None:
        self.name = secrets.token_hex(4)
        self._services, self._records, self._chunks = services, records, 0
        self._model: str | None = None

    def write_chunks(self, given: BatchInput) -> Manifest:
        with Ordering() as ordering:
            for row in self._while_open(given.rows()):
                ordering.add(row if row.problem else self._of_one_model(row, given))
            refused = self._write(ordering.refused_chunks(), given)
            self._write(ordering.chunks(), given)
        return Manifest(
            name=self.name,
            model=self._model or self._services.served(None),
            at=time.time(),
            rows=ordering.rows,
            chunks=self._chunks,
            refused=refused,
            skipped=given.skipped.count,
            skipped_example=given.skipped.example,
        )

    def _of_one_model(self, row: BatchRow, given: BatchInput) -> BatchRow:
        asked = next((x.model for x in (row.body, given.recipe) if x and x.model), None)
        try:
            model = self._services.served(asked)
        except JobError as error:
            return row.refused(error.code, error.message)
        self._model = self._model or model
        if model != self._model:
            message = f"a batch runs on one model, and an earlier row asks for {self._model}"
            return row.refused("mismatched_model", message)
        return row

    def _write(self, chunks: Iterator[list[bytes]], given: BatchInput) -> int:
        def write(numbered: tuple[int, list[bytes]]) -> None:
            key = ChunkKey(self._records.full_id, self.name, numbered[0])
            write_chunk(self._services.store, key, given.recipe, numbered[1])

        written = map_ahead(write, enumerate(self._while_open(chunks), self._chunks), ahead=8)
        self._chunks += sum(1 for _ in written)
        return self._chunks

    def _while_open[T](self, items: Iterable[T]) -> Iterator[T]:
        looked = time.monotonic()
        for item in items:
            if time.monotonic() - looked > LOOK_SECONDS:
                if self._records.final():
                    raise JobError("batch_ended", "the batch ended while it was planned")
                looked = time.monotonic()
            yield item
