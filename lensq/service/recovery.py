"""Recovery: put back whatever is open and unknown to Redis.

Any number of processes may run it at any time. Its cost follows open work, not history.
"""

import time
from collections.abc import Iterator
from itertools import batched

from lensq.service import webhooks
from lensq.service.batches.records import BatchRecords, batch_task
from lensq.service.jobs import JobRecords, JobService
from lensq.service.records import full_ids_in, skipping_unreadable
from lensq.service.services import Services

PAGE = 1000


def recover(services: Services) -> None:
    for full_id, _ in BatchRecords(services.store).open_ids():
        services.task_queue.schedule(batch_task("advance", full_id))
    for page in pages_of(JobRecords(services.store).open_ids()):
        overdue = time.time() - services.settings.deadline_seconds
        due = {full_id for full_id, modified in page.items() if modified < overdue}
        for full_id in sorted(due.union(services.queue.unknown(list(page))), key=page.__getitem__):
            with skipping_unreadable(full_id):
                JobService(services).resume(full_id)
    for page in pages_of(full_ids_in(services.store, webhooks.DUE, webhooks.SUBJECT_ID)):
        for full_id in services.task_queue.unknown("notify", list(page)):
            with skipping_unreadable(full_id):
                services.webhooks.resume(full_id)
    for model in services.settings.models:
        services.queue.forget_workers(model)


def pages_of(full_ids: Iterator[tuple[str, float]]) -> Iterator[dict[str, float]]:
    return map(dict, batched(full_ids, PAGE, strict=False))
