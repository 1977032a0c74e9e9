"""Remove what has had its time. Open work is never touched, nor a key that lensq did not write."""

import re
import time
from collections.abc import Iterator
from itertools import groupby

from lensq.infra.folder_store import DRAFT_KEY, DRAFTS
from lensq.infra.settings import HOUR
from lensq.infra.store import Store
from lensq.jobs.bulk.life import Batches
from lensq.jobs.bulk.records import BATCH_ID, ENDED, WORK, Ending, Header, Records
from lensq.jobs.bulk.repeats import KEY_NAME, KEYS
from lensq.jobs.bulk.watching import TAKEN
from lensq.jobs.files import CONTENTS, FILE_ID, FILES
from lensq.jobs.life import Jobs, skipping_unreadable
from lensq.jobs.records import JOB_ID, OPEN, RESULTS, ticket_of, tickets_in

UPLOAD_SECONDS = 6 * HOUR  # parts that have no file yet may be on their way to one
DRAFT_SECONDS = HOUR  # an older draft is a write that a kill cut off, and may hold a user's data


def sweep(jobs: Jobs) -> None:
    store, settings = jobs.store, jobs.settings
    # A worker may commit until the deadline, and only a stored ending would stop it.
    cutoff = time.time() - settings.deadline_seconds - settings.retention_seconds
    for ticket, modified in tickets_in(store, RESULTS, JOB_ID):
        if modified < cutoff and store.get(f"{OPEN}/{ticket}", first=1) is None:
            _remove_ending(jobs, RESULTS, ticket)
    for folder in (KEYS, TAKEN):
        for ticket, modified in tickets_in(store, folder, KEY_NAME):
            if modified < cutoff:
                store.delete(f"{folder}/{ticket}")
    draft_cutoff = max(cutoff, time.time() - DRAFT_SECONDS)
    for entry in store.list(DRAFTS):
        if entry.modified < draft_cutoff and DRAFT_KEY.fullmatch(entry.key):
            store.delete(entry.key)
    _sweep_batches(jobs)
    _sweep_files(jobs)


def _remove_ending(jobs: Jobs, folder: str, ticket: str) -> None:
    if not jobs.webhooks.is_due(ticket):
        jobs.webhooks.forget(ticket)
        jobs.store.delete(f"{folder}/{ticket}")


def _sweep_batches(jobs: Jobs) -> None:
    store, cutoff = jobs.store, time.time() - jobs.settings.bulk_retention_seconds
    for ticket, modified in tickets_in(store, ENDED, BATCH_ID):
        if modified < cutoff and store.get(Records(store, ticket).open_key, first=1) is None:
            _remove_ending(jobs, ENDED, ticket)
    for ticket, _ in _folders(store, WORK, BATCH_ID):
        with skipping_unreadable(ticket):
            records = Records(store, ticket)
            found = records.state()
            if found is None:
                store.clear(records.folder)
            elif isinstance(found, Ending) and found.status == "deleted":
                Batches(jobs).erase(found.header)
            elif isinstance(found, Ending):  # a late worker or planner may have written since
                Batches(jobs).tidy(found)


def _sweep_files(jobs: Jobs) -> None:
    store, now = jobs.store, time.time()
    for ticket, modified in tickets_in(store, FILES, FILE_ID):
        with skipping_unreadable(ticket):
            file = (stored := jobs.files.stored(ticket)) and stored.file
            if file and file.expires_at < now:
                Batches(jobs).delete_file(*ticket.split("/"))
            elif not file and modified < now - jobs.settings.bulk_retention_seconds:
                store.delete(f"{FILES}/{ticket}")
    for ticket, modified in _folders(store, CONTENTS, FILE_ID):
        with skipping_unreadable(ticket):
            tenant, file_id = ticket.split("/")
            batch = Records(store, ticket_of(tenant, f"batch_{file_id.split('-')[1]}"))
            if not isinstance(batch.state(), Header):
                stored = jobs.files.stored(ticket)
                if (not stored.file) if stored else modified < now - UPLOAD_SECONDS:
                    store.clear(f"{CONTENTS}/{ticket}")


def _folders(store: Store, folder: str, ids: re.Pattern[str]) -> Iterator[tuple[str, float]]:
    """The tickets that name a folder under `folder`, with the time of each one's last write."""
    found = ((x.key.removeprefix(f"{folder}/").split("/")[:2], x) for x in store.list(folder))
    for names, entries in groupby(found, key=lambda pair: pair[0]):
        if len(names) == 2 and ids.fullmatch(names[1]):
            yield "/".join(names), max(entry.modified for _, entry in entries)
