"""A single job that this worker holds."""

from functools import partial

from lensq.infra.redis.token_stream import publisher_for
from lensq.protocol.completion import ChatCompletion
from lensq.protocol.errors import Problem
from lensq.service.jobs import JobService
from lensq.service.services import Services
from lensq.workers.answering import StreamedRow
from lensq.workers.row import Row


class ClaimedJob:
    def __init__(self, services: Services, full_id: str) -> None:
        self._services, self._full_id = services, full_id

    def fetch(self) -> Row | None:
        if (started := JobService(self._services).start(self._full_id)) is None:
            return None
        self._header, request = started
        job_id, tenant = self._header.id, self._header.tenant
        row = Row.of(job_id, tenant, request, self._services.fetcher(tenant).fetch(request))
        if not request.stream:
            return row
        publish = partial(publisher_for(str(self._services.settings.redis_url)).send, self._full_id)
        return StreamedRow(job_id, tenant, request, row.images, publish=publish)

    def commit(self, outcome: ChatCompletion | Problem) -> None:
        JobService(self._services).commit(self._header, outcome)
