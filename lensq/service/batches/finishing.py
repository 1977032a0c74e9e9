"""End a batch. The order of writes is: its files, its final record; then webhook, tidy, close."""

import logging
import time

from lensq.protocol.batch import OUTPUT_KINDS
from lensq.protocol.file import FileObject
from lensq.service.batches.outputs import Outputs
from lensq.service.batches.records import (
    BatchFinalRecord,
    BatchHeader,
    BatchRecords,
    LedgerEntry,
    StopRequest,
)
from lensq.service.batches.service import BatchService
from lensq.service.services import Services

log = logging.getLogger(__name__)


def finish(
    services: Services, header: BatchHeader, entry: LedgerEntry | None, stop: StopRequest | None
) -> None:
    """`entry` is the last one, or None if the batch was stopped before it had a plan."""
    final = BatchFinalRecord(
        header=header, status="completed", at=time.time(), entry=entry, stop=stop
    )
    if entry and entry.plan.error:
        final.status = "failed"
    elif entry and not entry.plan.rows:  # every file of a watched folder has its answer already
        final.status = "deleted"
    elif stop and (stop.status == "cancelled" or not entry or entry.tally.not_run):
        final.status = stop.status
    for output_kind in OUTPUT_KINDS:
        if entry and entry.parts[output_kind]:
            file = FileObject(
                id=header.file_id(output_kind),
                bytes=entry.sizes[output_kind],
                created_at=int(final.at),
                expires_at=int(final.at + header.keep_seconds),
                filename=f"{header.id}_{output_kind}.jsonl",
                purpose="batch_output",
            )
            services.files.complete(header.tenant, file, entry.parts[output_kind])
    if not (records := BatchRecords(services.store, header.full_id)).final():
        if header.output and header.output.whole:
            notes = Outputs(services, header).write_whole(final)
            if entry:
                entry.notes = notes
        records.end(final)


def close(services: Services, final: BatchFinalRecord) -> None:
    header, records = final.header, BatchRecords(services.store, final.header.full_id)
    if final.status == "deleted":
        return BatchService(services).erase(header)
    if header.webhook_url:
        services.webhooks.start(header.full_id, header.webhook_url, f"batch.{final.status}")
    BatchService(services).tidy(final)
    services.fleet.forget_batch(header.full_id)
    log.info("%s %s", header.full_id, final.status)
    return services.store.delete(records.open_key)
