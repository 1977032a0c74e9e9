"""Recovery and retention. Both are safe to run at any time, from any number of processes."""

import time
from itertools import islice

from lensq.infra.folder_store import DRAFT_KEY, DRAFTS
from lensq.jobs.life import Jobs, skipping_unreadable
from lensq.jobs.records import OPEN, RESULTS, tickets_in

PAGE = 1000


def recover(jobs: Jobs) -> None:
    """Put back what is open and unknown to Redis, and expire what is overdue.

    The cost follows open work, not history.
    """
    tickets = tickets_in(jobs.store, OPEN)
    while page := dict(islice(tickets, PAGE)):
        overdue = time.time() - jobs.settings.deadline_seconds
        due = {ticket for ticket, modified in page.items() if modified < overdue}
        for ticket in sorted(due.union(jobs.queue.unknown(list(page))), key=page.__getitem__):
            with skipping_unreadable(ticket):
                jobs.resume(ticket)
    for model in jobs.settings.models:
        jobs.queue.forget_workers(model)


def sweep(jobs: Jobs) -> None:
    """Remove results and tombstones once their time is up. Open work is never touched."""
    store, settings = jobs.store, jobs.settings
    # A worker may commit until the deadline, and only a stored ending would stop it.
    cutoff = time.time() - settings.deadline_seconds - settings.retention_seconds
    for ticket, modified in tickets_in(store, RESULTS):
        if modified < cutoff and store.get(f"{OPEN}/{ticket}", first=1) is None:
            store.delete(f"{RESULTS}/{ticket}")
    for entry in store.list(DRAFTS):
        if entry.modified < cutoff and DRAFT_KEY.fullmatch(entry.key):
            store.delete(entry.key)
