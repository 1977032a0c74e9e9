"""Turn a batch's input into chunks. The plan becomes real with the first entry of the ledger."""

import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

from lensq.data.sources.base import RowSource
from lensq.infra.store.base import StoreError
from lensq.infra.threads import map_ahead
from lensq.protocol.errors import JobError
from lensq.protocol.recipe import Recipe
from lensq.service.batches.batch_io import BatchIOFactory
from lensq.service.batches.chunks import ChunkKey, write_chunk
from lensq.service.batches.ordering import Ordering
from lensq.service.batches.records import (
    BatchHeader,
    BatchInputSpec,
    BatchRecords,
    Ledger,
    LedgerEntry,
    Manifest,
    batch_task,
)
from lensq.service.models import SingleModelCheck
from lensq.service.services import Services

LOOK_SECONDS = 2  # how soon planning notices that its batch has ended


def plan(services: Services, full_id: str, io_for: BatchIOFactory) -> None:
    """Safe to run twice, and to cut off."""
    header, body = BatchRecords(services.store).load(full_id)
    ledger, name = Ledger(services.store, full_id), secrets.token_hex(4)
    if not isinstance(header, BatchHeader) or ledger.entry(0):
        return
    io = io_for(services, header)
    try:
        source, recipe = io.source(BatchInputSpec.model_validate_json(body))
        made = _Planner(services, full_id, name, recipe).write_chunks(source)
        if not made.rows and (header.retry_of or not io.may_be_empty):
            raise JobError("empty_file", f"{header.input_url or 'the file'} has no rows or files")
    except JobError as error:
        made = Manifest(name=name, model="", at=time.time(), error=error.problem)
    except StoreError:  # so that failed attempts do not pile up until the batch ends
        with suppress(StoreError):
            services.store.clear(f"{ledger.folder}/{name}")
        raise
    ledger.add_entry(LedgerEntry(plan=made, marks=[(made.at, 0)]))
    if made.error or not ((first := ledger.entry(0)) and first.plan.name == name):
        services.store.clear(f"{ledger.folder}/{name}")
    services.task_queue.schedule(batch_task("advance", full_id))


class _Planner:
    def __init__(self, services: Services, full_id: str, name: str, recipe: Recipe | None) -> None:
        self._services, self._full_id, self._name, self._recipe = services, full_id, name, recipe
        self._chunks = 0

    def write_chunks(self, source: RowSource) -> Manifest:
        check = SingleModelCheck(self._services.settings, self._recipe)
        with Ordering() as ordering:
            for row in self._while_open(source.rows()):
                ordering.add(check(row))
            refused = self._write(ordering.refused_chunks())
            self._write(ordering.chunks())
        return Manifest(
            name=self._name,
            model=check.model or self._services.served(None),
            at=time.time(),
            rows=ordering.rows,
            chunks=self._chunks,
            refused=refused,
            skipped=source.skipped.count,
            skipped_example=source.skipped.example,
        )

    def _write(self, chunks: Iterator[list[bytes]]) -> int:
        def write(numbered: tuple[int, list[bytes]]) -> None:
            key = ChunkKey(self._full_id, self._name, numbered[0])
            write_chunk(self._services.store, key, self._recipe, numbered[1])

        written = map_ahead(write, enumerate(self._while_open(chunks), self._chunks), ahead=8)
        self._chunks += sum(1 for _ in written)
        return self._chunks

    def _while_open[T](self, items: Iterable[T]) -> Iterator[T]:
        looked = time.monotonic()
        for item in items:
            if time.monotonic() - looked > LOOK_SECONDS:
                if BatchRecords(self._services.store).final(self._full_id):
                    raise JobError("batch_ended", "the batch ended while it was planned")
                looked = time.monotonic()
            yield item
