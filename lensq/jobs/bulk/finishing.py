"""End a batch. The order of writes is: its files, its ending; then webhook, tidy, close."""

import logging
import time

from lensq.jobs.bulk.life import Batches
from lensq.jobs.bulk.outputs import Outputs
from lensq.jobs.bulk.records import Ending, Entry, Header, Records, Stop
from lensq.jobs.bulk.view import HALVES
from lensq.jobs.files import File
from lensq.jobs.life import Jobs

log = logging.getLogger(__name__)


def finish(jobs: Jobs, header: Header, entry: Entry | None, stop: Stop | None) -> None:
    """`entry` is the last one, or None if the batch was stopped before it had a plan."""
    ending = Ending(header=header, status="completed", at=time.time(), entry=entry, stop=stop)
    if entry and entry.plan.error:
        ending.status = "failed"
    elif entry and not entry.plan.rows:  # every file of a watched folder has its answer already
        ending.status = "deleted"
    elif stop and (stop.status == "cancelled" or not entry or entry.tally.not_run):
        ending.status = stop.status
    for half in HALVES:
        if entry and entry.parts[half]:
            file = File(
                id=header.file_id(half),
                bytes=entry.sizes[half],
                created_at=int(ending.at),
                expires_at=int(ending.at + header.keep_seconds),
                filename=f"{header.id}_{half}.jsonl",
                purpose="batch_output",
            )
            jobs.files.complete(header.tenant, file, entry.parts[half])
    if not (records := Records(jobs.store, header.ticket)).ending():
        if header.output and header.output.whole:
            notes = Outputs(jobs, header).write_whole(ending)
            if entry:
                entry.notes = notes
        records.end(ending)


def close(jobs: Jobs, ending: Ending) -> None:
    header, records = ending.header, Records(jobs.store, ending.header.ticket)
    if ending.status == "deleted":
        return Batches(jobs).erase(header)
    if header.webhook_url:
        jobs.webhooks.start(header.ticket, header.webhook_url, f"batch.{ending.status}")
    Batches(jobs).tidy(ending)
    jobs.fleet.forget_batch(header.ticket)
    log.info("%s %s", header.ticket, ending.status)
    return jobs.store.delete(records.open_key)
