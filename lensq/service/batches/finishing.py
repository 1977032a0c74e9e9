"""End a batch. The order of writes is: its files, its final record; then webhook, tidy, close."""

import logging
import time
from functools import partial

from lensq.protocol.batch import OUTPUT_KINDS
from lensq.protocol.file import FileObject
from lensq.service.batches.batch_io import BatchIO
from lensq.service.batches.records import (
    BatchFinalRecord,
    BatchRecords,
    LedgerEntry,
    StopRequest,
)
from lensq.service.batches.service import BatchService
from lensq.service.batches.views import view_of_ended
from lensq.service.services import Services

log = logging.getLogger(__name__)


def finish(io: BatchIO, entry: LedgerEntry | None, stop: StopRequest | None) -> None:
    """`entry` is the last one, or None if the batch was stopped before it had a plan."""
    services, header = io.services, io.header
    final = BatchFinalRecord(
        header=header, status="completed", at=time.time(), entry=entry, stop=stop
    )
    if entry and entry.plan.error:
        final.status = "failed"
    elif entry and not entry.plan.rows:  # its source had nothing left to answer
        final.status = "deleted"
    elif stop and (stop.status == "cancelled" or not entry or entry.tally.not_run):
        final.status = stop.status
    for kind in OUTPUT_KINDS:
        if entry and entry.parts[kind]:
            file = FileObject(
                id=header.file_id(kind),
                bytes=entry.sizes[kind],
                created_at=int(final.at),
                expires_at=int(final.at + header.keep_seconds),
                filename=f"{header.id}_{kind}.jsonl",
                purpose="batch_output",
            )
            services.files.complete(header.tenant, file, entry.parts[kind])
    if not (records := BatchRecords(services.store)).final(header.full_id):
        if header.output and header.output.whole:
            sink = io.sink(header.output)
            sink.write_table(view_of_ended(final), partial(services.files.content, header.tenant))
            if entry:
                entry.notes = sink.problems
        records.end(final)


def close(services: Services, final: BatchFinalRecord) -> None:
    header = final.header
    if final.status == "deleted":
        return BatchService(services).erase(header)
    if header.webhook_url:
        services.webhooks.start(header.full_id, header.webhook_url, f"batch.{final.status}")
    BatchService(services).tidy(final)
    services.fleet.forget_batch(header.full_id)
    log.info("%s %s", header.full_id, final.status)
    return BatchRecords(services.store).close(header.full_id)
