"""Jobs for async routes, which wait without holding a thread or a Redis connection for each."""

import asyncio
import math
from collections import defaultdict, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from fastapi import Request
from fastapi.concurrency import run_in_threadpool

from lensq.infra.redis.subscriber import Subscriber
from lensq.infra.redis.work_queue import ENDED
from lensq.infra.store.base import StoreError
from lensq.protocol.chat import ChatRequest
from lensq.protocol.completion import ChatCompletion
from lensq.protocol.errors import JobError
from lensq.protocol.job import JobObject
from lensq.service.jobs import JobService
from lensq.service.records import full_id_of
from lensq.service.services import Services

POLL_SECONDS = 5  # a wake-up from Redis can be lost, so the store is asked as well
REMEMBERED = 512  # ids of ended jobs, for a caller who begins to wait just after the message


class AsyncJobs:
    def __init__(self, services: Services) -> None:
        self.subscriber = Subscriber(str(services.settings.redis_url))
        self._jobs = JobService(services)
        self._events: defaultdict[str, set[asyncio.Event]] = defaultdict(set)
        self._lately_ended = deque[str](maxlen=REMEMBERED)
        self._closed = False

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        with self.subscriber.listening(ENDED, self._wake):
            task = asyncio.create_task(self.subscriber.run())
            try:
                yield
            finally:
                task.cancel()

    def close(self) -> None:
        """End every wait, now and from now on."""
        self._closed = True
        for full_id in self._events:
            self._wake(full_id)

    async def submit(self, tenant: str, body: ChatRequest, key: str | None) -> JobObject:
        job = await run_in_threadpool(self._jobs.submit, tenant, body, key)
        body.messages.clear()  # the store has its images, and the wait may be long
        return job

    async def get(self, tenant: str, job_id: str) -> JobObject:
        return await run_in_threadpool(self._jobs.get, tenant, job_id)

    async def until_ended(
        self, tenant: str, job: JobObject, seconds: float = math.inf
    ) -> JobObject:
        """The job once it has ended, or as it is after `seconds` or when the API stops."""
        if job.ended or not seconds:
            return job
        full_id, event = full_id_of(tenant, job.id), asyncio.Event()
        deadline = (loop := asyncio.get_running_loop()).time() + seconds
        self._events[full_id].add(event)
        if self._closed or full_id in self._lately_ended:  # since `job` was read, perhaps
            event.set()
        try:
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(deadline - loop.time(), POLL_SECONDS)):
                        await event.wait()
                event.clear()
                with suppress(StoreError):  # the job is accepted, so a 503 would get it sent twice
                    job = await self.get(tenant, job.id)
                if job.ended or loop.time() >= deadline or self._closed:
                    return job
        finally:
            self._events[full_id].discard(event)
            if not self._events[full_id]:
                del self._events[full_id]

    async def result_of(
        self, tenant: str, job: JobObject, request: Request, key: str | None
    ) -> ChatCompletion:
        """A caller who hangs up cancels the job, unless a key lets them come back for it."""
        ended = asyncio.create_task(self.until_ended(tenant, job))
        hang_up = asyncio.ensure_future(request.receive())  # all that can follow the body
        try:
            await asyncio.wait([ended, hang_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            ended.cancel()
            hang_up.cancel()
        if ended.done():
            job = ended.result()
        if not job.ended:
            if not key:
                await run_in_threadpool(self._jobs.cancel, tenant, job.id)
            raise JobError("api_stopping", "the API is stopping; send the request again")
        if job.result:
            return job.result
        if job.error:
            raise JobError.of(job.error)
        raise JobError("job_cancelled", "the job was cancelled")

    def _wake(self, full_id: str) -> None:
        self._lately_ended.append(full_id)
        for event in self._events.get(full_id, ()):
            event.set()
