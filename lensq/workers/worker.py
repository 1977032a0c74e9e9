"""The supervisor: claim jobs and chunks from the queue, and hold them until they are answered."""

import asyncio
import logging
import secrets
import socket
import time
from collections import Counter
from contextlib import suppress
from functools import partial

from lensq.infra.redis.client import QueueError
from lensq.infra.redis.work_queue import Lane
from lensq.infra.store.base import StoreError
from lensq.service.services import Services
from lensq.workers.claimed_chunk import ClaimedChunk
from lensq.workers.claimed_job import ClaimedJob
from lensq.workers.health import WorkerHealth
from lensq.workers.model_choice import ModelChoice
from lensq.workers.pipeline import Pipeline, open_pipeline

log = logging.getLogger(__name__)

BEAT_SECONDS = 1.0  # also how soon a cancelled job leaves the engine
WRITE_SECONDS = 3  # for the finished rows of chunks that are handed back


class Worker:
    def __init__(self, services: Services, model: str, pipeline: Pipeline) -> None:
        self._services, self._model, self._pipeline = services, model, pipeline
        self._name = f"{socket.gethostname()}-{secrets.token_hex(4)}"
        self._beat = min(BEAT_SECONDS, services.settings.claim_seconds / 4)
        self._claims: dict[str, asyncio.Task[None]] = {}

    async def run(self, stop: asyncio.Event) -> None:
        """On `stop`: claim no more, finish what fits the grace time, and hand back the rest."""
        async with asyncio.TaskGroup() as group:
            beating = [group.create_task(beat()) for beat in (self._renew, self._report)]
            pulling = [group.create_task(pull()) for pull in (self._pull_jobs, self._pull_chunks)]
            await stop.wait()
            for task in pulling:
                task.cancel()
            if self._claims:
                await asyncio.wait(
                    self._claims.values(), timeout=self._services.settings.grace_seconds
                )
            for task in beating:
                task.cancel()
        if unfinished := dict(self._claims):
            for task in unfinished.values():
                task.cancel()
            await asyncio.wait(unfinished.values(), timeout=WRITE_SECONDS)
            with suppress(QueueError):  # then the claims lapse by themselves
                await asyncio.to_thread(self._services.queue.hand_back, self._name, [*unfinished])

    async def _pull_jobs(self) -> None:
        while True:
            for full_id in await self._claim(await self._pipeline.single.room(), "jobs"):
                job = ClaimedJob(self._services, full_id, self._pipeline)
                self._hold(full_id, self._pipeline.start(job))

    async def _pull_chunks(self) -> None:
        """The next chunk is claimed once every row of the last has started."""
        while True:
            await self._pipeline.bulk_room()
            full_ids = await self._claim(1, "batches", "watched")
            chunks = [ClaimedChunk(self._services, full_id, self._pipeline) for full_id in full_ids]
            for chunk in chunks:
                self._hold(chunk.key.full_id, chunk.start())
            for chunk in chunks:
                await chunk.all_started.wait()

    async def _claim(self, count: int, *lanes: Lane) -> list[str]:
        claim = partial(
            self._services.queue.claim, self._model, self._name, count, self._beat, lanes
        )
        try:
            full_ids = await asyncio.to_thread(claim)
        except QueueError as error:
            log.warning("Redis did not answer: %s", error)
            await asyncio.sleep(BEAT_SECONDS)
            return []
        # Redis may have lost one that we hold, and been given it again.
        return [full_id for full_id in full_ids if full_id not in self._claims]

    def _hold(self, full_id: str, task: asyncio.Task[None]) -> None:
        self._claims[full_id] = task
        task.add_done_callback(partial(self._release, full_id))

    async def _renew(self) -> None:
        """A claim that is no longer ours was cancelled, or has gone to another worker."""
        while True:
            await asyncio.sleep(self._beat)
            if held := dict(self._claims):
                with suppress(QueueError):
                    for full_id in await asyncio.to_thread(
                        self._services.queue.renew, self._name, [*held]
                    ):
                        held[full_id].cancel()

    async def _report(self) -> None:
        fleet, health = self._services.fleet, self._pipeline.health
        report = partial(fleet.report_worker, self._model, self._name)
        seconds = self._services.settings.claim_seconds
        while True:
            health.beat_at, counts, health.counts = time.monotonic(), health.counts, Counter()
            with suppress(QueueError):
                await asyncio.to_thread(report, health.kv_used, seconds, health.fallbacks)
                await asyncio.to_thread(fleet.add, self._model, counts)
            await asyncio.sleep(BEAT_SECONDS)

    def _release(self, full_id: str, task: asyncio.Task[None]) -> None:
        """An unfinished job's claim now lapses, and a worker takes it up again."""
        del self._claims[full_id]
        error = None if task.cancelled() else task.exception()
        if isinstance(error, StoreError):
            log.warning("%s will be tried again: %s", full_id, error)
        elif error:
            log.error("%s will be tried again", full_id, exc_info=error)


async def serve(
    services: Services, choice: ModelChoice, health: WorkerHealth, stop: asyncio.Event
) -> None:
    """Load the model and work until `stop` is set. Raises `WorkerError`."""

    async def load_and_work() -> None:
        async with open_pipeline(choice, health) as pipeline:
            loading.cancel()
            loaded = pipeline.loaded
            log.info("the worker has %s on %s in %s", choice.model, loaded.device, loaded.dtype)
            await Worker(services, choice.model, pipeline).run(stop)

    async def stop_loading() -> None:
        await stop.wait()
        working.cancel()

    working, loading = asyncio.create_task(load_and_work()), asyncio.create_task(stop_loading())
    with suppress(asyncio.CancelledError):
        await working
