"""Turn a batch's input into chunks. The plan becomes real with the first entry of the ledger."""

import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

from lensq.infra.store.base import StoreError
from lensq.infra.threads import map_ahead
from lensq.protocol.errors import JobError
from lensq.service.batches.batch_io import BatchIO, BatchIOFactory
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
        made = _write_chunks(io, BatchInputSpec.model_validate_json(body), name)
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


def _write_chunks(io: BatchIO, spec: BatchInputSpec, name: str) -> Manifest:
    services, full_id = io.services, io.header.full_id
    source, recipe = io.source(spec)
    check = SingleModelCheck(services.settings, recipe)

    def write(numbered: tuple[int, list[bytes]]) -> None:
        number, rows = numbered
        write_chunk(services.store, ChunkKey(full_id, name, number), recipe, rows)

    def write_all(chunks: Iterator[list[bytes]], first: int) -> int:
        return sum(1 for _ in map_ahead(write, enumerate(_while_open(io, chunks), first), ahead=8))

    with Ordering() as ordering:
        for row in _while_open(io, source.rows()):
            ordering.add(check(row))
        refused = write_all(ordering.refused_chunks(), first=0)
        runnable = write_all(ordering.chunks(), first=refused)
    return Manifest(
        name=name,
        model=check.model or services.served(None),
        at=time.time(),
        rows=ordering.rows,
        chunks=refused + runnable,
        refused=refused,
        skipped=source.skipped.count,
        skipped_example=source.skipped.example,
    )


def _while_open[T](io: BatchIO, items: Iterable[T]) -> Iterator[T]:
    looked = time.monotonic()
    for item in items:
        if time.monotonic() - looked > LOOK_SECONDS:
            if BatchRecords(io.services.store).final(io.header.full_id):
                raise JobError("batch_ended", "the batch ended while it was planned")
            looked = time.monotonic()
        yield item
