"""From a batch's records to what callers see."""

import time

from lensq.protocol.batch import BatchErrors, BatchObject, BatchUsage, RequestCounts, Skipped
from lensq.service.batches.records import BatchFinalRecord, BatchHeader, LedgerEntry, StopRequest


def view_of_open(
    header: BatchHeader, entry: LedgerEntry | None, stop: StopRequest | None
) -> BatchObject:
    batch = _view(header, entry, stop)
    if entry and not stop and (rate := entry.rate(time.time())):
        batch.rows_per_second = float(f"{rate:.3g}")
        batch.seconds_left = round((batch.request_counts.total - entry.tally.done) / rate)
    return batch


def view_of_ended(final: BatchFinalRecord) -> BatchObject:
    assert final.status != "deleted"
    batch = _view(final.header, final.entry, final.stop)
    batch.status = final.status
    setattr(batch, f"{final.status}_at", int(final.at))
    if entry := final.entry:
        batch.output_file_id = final.header.file_id("output") if entry.parts["output"] else None
        batch.error_file_id = final.header.file_id("errors") if entry.parts["errors"] else None
    return batch


def _view(header: BatchHeader, entry: LedgerEntry | None, stop: StopRequest | None) -> BatchObject:
    same = {"id", "input_url", "retry_of", "completion_window", "metadata", "created_at"}
    batch = BatchObject(
        **header.model_dump(include=same),
        status="in_progress" if entry else "validating",
        input_file_id=header.input_file_id or "",
        output_url=header.output.folder if header.output else None,
        expires_at=int(header.deadline),
    )
    if stop and stop.status == "cancelled":
        batch.status, batch.cancelling_at = "cancelling", int(stop.at)
    if entry and entry.plan.error:
        batch.errors = BatchErrors(data=[entry.plan.error])
    elif entry:
        plan, tally = entry.plan, entry.tally
        batch.model, batch.in_progress_at = plan.model, int(plan.at)
        batch.request_counts = RequestCounts(
            total=plan.rows + tally.more_pages, **tally.model_dump()
        )
        batch.usage = BatchUsage(
            **tally.model_dump(),
            total_tokens=tally.input_tokens + tally.output_tokens,
            input_tokens_details={"cached_tokens": tally.cached_tokens},
        )
        batch.errors = BatchErrors(data=entry.notes) if entry.notes else None
        if plan.skipped:
            batch.skipped = Skipped(count=plan.skipped, example=plan.skipped_example)
    return batch
