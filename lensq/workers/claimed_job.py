"""A single job that this worker holds, as a `WorkItem`."""

from dataclasses import replace
from functools import partial

from lensq.infra.redis.token_stream import publisher_for
from lensq.infra.store.base import StoreError
from lensq.protocol.answer_line import Outcome
from lensq.service.jobs import JobHeader, JobService
from lensq.service.services import Services
from lensq.workers.pipeline import Pipeline, Row


class ClaimedJob:
    def __init__(self, services: Services, full_id: str, pipeline: Pipeline) -> None:
        self._services, self._full_id, self._pipeline = services, full_id, pipeline
        self._header: JobHeader | None = None

    async def fetch(self) -> Row | None:
        return await self._pipeline.fetch(self._fetch, bulk=False)

    async def commit(self, outcome: Outcome, page: int | None) -> None:
        if self._header is None:  # a worker of a later release may be able to read it
            raise StoreError("the job's record could not be read")
        await self._pipeline.write(
            partial(JobService(self._services).commit, self._header, outcome)
        )

    def _fetch(self) -> Row | None:
        if (started := JobService(self._services).start(self._full_id)) is None:
            return None
        self._header, request = started
        job_id, tenant = self._header.id, self._header.tenant
        row = Row(job_id, tenant, request, [*self._services.fetcher(tenant).fetch(request)])
        if not request.stream:
            return row
        publisher = publisher_for(str(self._services.settings.redis_url))
        return replace(row, publish=partial(publisher.send, self._full_id))
