"""Recovery and retention. Both are safe to run at any time, from any number of processes."""

import logging
import time
from itertools import islice

from lensq.infra.folder_store import DRAFTS
from lensq.jobs.life import Jobs
from lensq.jobs.records import OPEN, RESULTS

log = logging.getLogger(__name__)

PAGE = 1000


def recover(jobs: Jobs) -> None:
    """Put back what is open and unknown to Redis, and expire what is overdue.

    The cost follows open work, not history.
    """
    entries = jobs.store.list(OPEN)
    while page := {x.key.removeprefix(f"{OPEN}/"): x.modified for x in islice(entries, PAGE)}:
        overdue = time.time() - jobs.settings.deadline_seconds
        due = {ticket for ticket, modified in page.items() if modified < overdue}
        for ticket in sorted(due.union(jobs.queue.unknown(list(page))), key=page.__getitem__):
            try:
                jobs.resume(ticket)
            except ValueError:
                log.error("the record of %s is damaged, or from a newer lensq", ticket)
    for model in jobs.settings.models:
        jobs.queue.forget_workers(model)


def sweep(jobs: Jobs) -> None:
    """Remove results and tombstones once their time is up. Open work is never touched."""
    store, settings = jobs.store, jobs.settings
    # A worker may commit until the deadline, and only a stored ending would stop it.
    cutoff = time.time() - settings.deadline_seconds - settings.retention_seconds
    for entry in store.list(RESULTS):
        opened = f"{OPEN}/{entry.key.removeprefix(f'{RESULTS}/')}"
        if entry.modified < cutoff and store.get(opened, first=1) is None:
            store.delete(entry.key)
    for entry in store.list(DRAFTS):
        if entry.modified < cutoff:
            store.delete(entry.key)
