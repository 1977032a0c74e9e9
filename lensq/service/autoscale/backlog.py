"""How much is left to do for each model, and who is there to do it."""

import time
from dataclasses import dataclass

from lensq.service.services import Services


@dataclass(frozen=True)
class Backlog:
    rows: int  # open single jobs, and the rows of planned batches that have no result
    oldest_seconds: float  # of the open single jobs
    stalled_seconds: float  # the longest that an open batch has gone without a result
    workers: int
    answered: float  # these two count on from 0 whenever Redis starts
    busy_seconds: float


def backlog(services: Services) -> dict[str, Backlog]:
    """Raises `QueueError`. After Redis has lost its data, it is short until recovery has run."""
    queue, fleet = services.queue, services.fleet
    found, batches, now = {}, fleet.batches(), time.time()
    for model in services.settings.models:
        singles, oldest = queue.length(model, "jobs")
        chunks = queue.length(model, "batches")[0] + queue.length(model, "watched")[0]
        own, totals = [x for x in batches if x.model == model], fleet.totals(model)
        found[model] = Backlog(
            rows=singles + max(chunks, sum(batch.rows for batch in own)),
            oldest_seconds=max(0, now - oldest) if singles else 0,
            stalled_seconds=max((now - batch.last_result_at for batch in own), default=0),
            workers=fleet.workers(model),
            answered=totals.get("rows", 0),
            busy_seconds=totals.get("engine_busy_seconds", 0),
        )
    return found
