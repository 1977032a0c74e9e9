"""Recovery: put back whatever is open and unknown to Redis.

Any number of processes may run it at any time. Its cost follows open work, not history.
"""

import time
from collections.abc import Iterator
from itertools import islice

from lensq.service import webhooks
from lensq.service.batches import records as batches
from lensq.service.jobs import JobService, skipping_unreadable
from lensq.service.records import ANY_ID, JOB_ID, OPEN, full_ids_in
from lensq.service.services import Services

PAGE = 1000


def recover(services: Services) -> None:
    for full_id, _ in full_ids_in(services.store, batches.OPEN, batches.BATCH_ID):
        services.task_queue.schedule(batches.BatchRecords(services.store, full_id).task("advance"))
    for page in pages_of(full_ids_in(services.store, OPEN, JOB_ID)):
        overdue = time.time() - services.settings.deadline_seconds
        due = {full_id for full_id, modified in page.items() if modified < overdue}
        for full_id in sorted(due.union(services.queue.unknown(list(page))), key=page.__getitem__):
            with skipping_unreadable(full_id):
                JobService(services).resume(full_id)
    for page in pages_of(full_ids_in(services.store, webhooks.DUE, ANY_ID)):
        for full_id in services.task_queue.unknown("notify", list(page)):
            with skipping_unreadable(full_id):
                services.webhooks.resume(full_id)
    for model in services.settings.models:
        services.queue.forget_workers(model)


def pages_of(full_ids: Iterator[tuple[str, float]]) -> Iterator[dict[str, float]]:
    while page := dict(islice(full_ids, PAGE)):
        yield page
