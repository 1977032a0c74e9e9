"""Remove what has had its time. Open work is never touched, nor a key that lensq did not write."""

import re
import time
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from lensq.infra.settings import HOUR
from lensq.infra.store.base import Store
from lensq.infra.store.folder import TEMP_FOLDER, TEMP_KEY
from lensq.protocol.file import FILE_ID
from lensq.service.batches.idempotency import KEY_NAME, KEYS
from lensq.service.batches.records import (
    BATCH_ID,
    WORK,
    BatchFinalRecord,
    BatchHeader,
    BatchRecords,
)
from lensq.service.batches.service import BatchService
from lensq.service.files import CONTENTS, FILES
from lensq.service.jobs import JobRecords
from lensq.service.records import RecordStore, full_id_of, full_ids_in, skipping_unreadable
from lensq.service.services import Services
from lensq.service.watch.batch_io import TAKEN

UPLOAD_SECONDS = 6 * HOUR  # parts that have no file yet may be on their way to one
TEMP_SECONDS = HOUR  # an older temporary file was left by a kill, and may hold a user's data


def sweep(services: Services) -> None:
    store, settings = services.store, services.settings
    # A worker may commit until the deadline, and only a stored final record would stop it.
    cutoff = time.time() - settings.deadline_seconds - settings.retention_seconds
    _sweep_final_records(services, JobRecords(store), cutoff)
    for folder in (KEYS, TAKEN):
        for full_id, modified in full_ids_in(store, folder, KEY_NAME):
            if modified < cutoff:
                store.delete(f"{folder}/{full_id}")
    temp_cutoff = max(cutoff, time.time() - TEMP_SECONDS)
    for entry in store.list(TEMP_FOLDER):
        if entry.modified < temp_cutoff and TEMP_KEY.fullmatch(entry.key):
            store.delete(entry.key)
    _sweep_batches(services)
    _sweep_files(services)


def _sweep_final_records(services: Services, records: RecordStore[Any, Any], cutoff: float) -> None:
    for full_id in records.ended_before(cutoff):
        if not services.webhooks.is_due(full_id):
            services.webhooks.forget(full_id)
            records.forget(full_id)


def _sweep_batches(services: Services) -> None:
    store, records = services.store, BatchRecords(services.store)
    _sweep_final_records(services, records, time.time() - services.settings.bulk_retention_seconds)
    for full_id, _ in _folders(store, WORK, BATCH_ID):
        with skipping_unreadable(full_id):
            match records.state(full_id):
                case None:
                    store.clear(f"{WORK}/{full_id}")
                case BatchFinalRecord(status="deleted", header=header):
                    BatchService(services).erase(header)
                case BatchFinalRecord() as final:  # a late worker or planner may have written since
                    BatchService(services).tidy(final)


def _sweep_files(services: Services) -> None:
    store, now = services.store, time.time()
    for full_id, modified in full_ids_in(store, FILES, FILE_ID):
        with skipping_unreadable(full_id):
            file = (stored := services.files.stored(full_id)) and stored.file
            if file and file.expires_at < now:
                BatchService(services).delete_file(*full_id.split("/"))
            elif not file and modified < now - services.settings.bulk_retention_seconds:
                store.delete(f"{FILES}/{full_id}")
    for full_id, modified in _folders(store, CONTENTS, FILE_ID):
        with skipping_unreadable(full_id):
            tenant, file_id = full_id.split("/")
            batch = full_id_of(tenant, f"batch_{file_id.split('-')[1]}")
            if not isinstance(BatchRecords(store).state(batch), BatchHeader):
                stored = services.files.stored(full_id)
                if (not stored.file) if stored else modified < now - UPLOAD_SECONDS:
                    store.clear(f"{CONTENTS}/{full_id}")


def _folders(store: Store, folder: str, ids: re.Pattern[str]) -> Iterator[tuple[str, float]]:
    """The full ids that name a folder under `folder`, with the time of each one's last write."""
    found = ((x.key.removeprefix(f"{folder}/").split("/")[:2], x) for x in store.list(folder))
    for names, entries in groupby(found, key=lambda pair: pair[0]):
        if len(names) == 2 and ids.fullmatch(names[1]):
            yield "/".join(names), max(entry.modified for _, entry in entries)
