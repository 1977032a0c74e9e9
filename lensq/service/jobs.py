"""Single jobs. The order of writes is: open, enqueue; then end, dequeue, webhook, close.

A process may die between any two. Recovery then finds whatever is still open, and the create-only
final record makes every repeat harmless.
"""

import hashlib
import logging
import re
import secrets
import time
from collections.abc import Iterator

from pydantic import Field

from lensq.infra.redis.client import redis_may_fail
from lensq.protocol.chat import ChatRequest, Metadata
from lensq.protocol.completion import ChatCompletion, absent
from lensq.protocol.errors import JobError, Problem
from lensq.protocol.job import JobObject, JobStatus
from lensq.service.records import FinalRecord, Header, RecordStore, is_tombstone
from lensq.service.services import Services

log = logging.getLogger(__name__)

JOB_ID = re.compile(r"job_[0-9a-f]{32}")
EXPIRED = Problem(code="job_expired", message="no worker finished the job before its deadline")
# Stored digests leave these values out, so a retry that names one must hash as if it did not.
_NOT_HASHED = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}


class JobHeader(Header):
    """All of a job but its request, which may be large."""

    model: str
    created_at: int
    deadline: float
    digest: str  # of the request, to tell a retry from another job under the same key
    metadata: Metadata = Field(default_factory=dict)
    webhook_url: str | None = Field(default=None, exclude_if=absent)


class JobFinalRecord(FinalRecord):
    header: JobHeader
    result: ChatCompletion | None = None
    error: Problem | None = None


class JobRecords(RecordStore[JobHeader, JobFinalRecord]):
    """The body of an open record is the job's request."""

    noun, ids, open_folder, ended_folder = "job", JOB_ID, "open", "results"
    header_type, final_type = JobHeader, JobFinalRecord


class JobService:
    """Methods raise `JobError` for the caller's mistakes and `StoreError` for the store's."""

    def __init__(self, services: Services) -> None:
        self._services, self._records = services, JobRecords(services.store, self._expire)

    def submit(
        self, tenant: str, request: ChatRequest, idempotency_key: str | None = None
    ) -> JobObject:
        model = self._services.served(request.model)
        self._services.fetcher(tenant).check(request)
        self._services.webhooks.check(tenant, request.webhook_url)
        metadata = dict(sorted(request.metadata.items()))
        canonical = request.model_copy(update={"metadata": metadata})
        hashed = body = canonical.model_dump_json(exclude_defaults=True).encode()
        if left_out := {name for name, x in _NOT_HASHED.items() if getattr(request, name) == x}:
            hashed = canonical.model_dump_json(exclude_defaults=True, exclude=left_out).encode()
        seed = f"{tenant}/{idempotency_key or secrets.token_hex(16)}"
        now = time.time()
        header = JobHeader(
            id=f"job_{hashlib.sha256(seed.encode()).hexdigest()[:32]}",
            tenant=tenant,
            model=model,
            created_at=int(now),
            deadline=now + self._services.settings.deadline_seconds,
            digest=hashlib.sha256(hashed).hexdigest(),
            metadata=metadata,
            webhook_url=request.webhook_url,
        )
        if not (idempotency_key and self._records.state(header.full_id)):
            self._require_room(tenant)
            self._records.open(header, body)
        if idempotency_key:
            return self._resolve_retry(header)
        self._enqueue(header)
        return self._view(header, "queued")

    def get(self, tenant: str, job_id: str) -> JobObject:
        return self._view_of(self._records.find(tenant, job_id))

    def list(self, tenant: str, after: str = "") -> Iterator[JobObject]:
        return self._records.list(tenant, after, self._view_of)

    def cancel(self, tenant: str, job_id: str) -> JobObject:
        """A job that has ended stays as it is."""
        if isinstance(found := self._records.find(tenant, job_id), JobHeader):
            self._end(JobFinalRecord(header=found, status="cancelled"))
        return self.get(tenant, job_id)

    def notify_again(self, tenant: str, job_id: str) -> JobObject:
        self._services.webhooks.send_again(_header_of(self._records.find(tenant, job_id)).full_id)
        return self.get(tenant, job_id)

    def delete(self, tenant: str, job_id: str) -> None:
        """Remove the request and the result. A tombstone keeps a late worker from writing one."""
        header = _header_of(self._records.find(tenant, job_id))
        bare = header.model_copy(update={"metadata": {}, "webhook_url": None})
        tombstone = JobFinalRecord(header=bare, status="deleted")
        self._records.tombstone(tombstone)
        self._close(header.full_id, tombstone)

    def start(self, full_id: str) -> tuple[JobHeader, ChatRequest] | None:
        """What a worker needs for a claimed full id. None if the job has ended."""
        found, body = self._records.load(full_id)
        if isinstance(found, JobHeader):
            return found, ChatRequest.model_validate_json(body)
        self._close(full_id, found)
        return None

    def commit(self, header: JobHeader, outcome: ChatCompletion | Problem) -> None:
        if self._expire(header):
            return
        if isinstance(outcome, Problem):
            self._end(JobFinalRecord(header=header, status="failed", error=outcome))
        else:
            self._end(JobFinalRecord(header=header, status="completed", result=outcome))

    def resume(self, full_id: str) -> None:
        """Carry an open job on from wherever a kill cut it off."""
        found = self._records.state(full_id)
        if isinstance(found, JobHeader):
            self._services.queue.add(found.model, full_id)
        else:
            self._close(full_id, found)

    def _require_room(self, tenant: str) -> None:
        counts, most = self._services.open_jobs, self._services.settings.max_open_jobs
        if counts.get(tenant, 0) >= most:
            with redis_may_fail():
                counts[tenant] = self._services.queue.open_jobs(tenant)
            if counts[tenant] >= most:
                message = f"a tenant may have {most:,} unfinished jobs; wait, or send a batch"
                raise JobError("too_many_open", message)

    def _resolve_retry(self, header: JobHeader) -> JobObject:
        """The job that holds this idempotency key, whoever wrote it."""
        found = self._records.state(header.full_id) or header
        if is_tombstone(found):
            raise JobError("idempotency_conflict", "the job with this Idempotency-Key was deleted")
        if _header_of(found).digest != header.digest:
            raise JobError("idempotency_conflict", "this Idempotency-Key has another request")
        if isinstance(found, JobHeader):
            self._enqueue(found)
        return self._view_of(found)

    def _expire(self, header: JobHeader) -> bool:
        if late := time.time() > header.deadline:
            self._end(JobFinalRecord(header=header, status="expired", error=EXPIRED))
        return late

    def _end(self, final: JobFinalRecord) -> None:
        """The first writer wins."""
        full_id = final.header.full_id
        won = self._records.end(final)
        log.debug("%s %s", full_id, final.status if won else "had ended already")
        self._close(full_id, final if won else self._records.final(full_id))

    def _enqueue(self, header: JobHeader) -> None:
        with redis_may_fail():
            count = self._services.queue.add(header.model, header.full_id)
            self._services.open_jobs[header.tenant] = count

    def _close(self, full_id: str, final: JobFinalRecord | None) -> None:
        with redis_may_fail():
            self._services.queue.remove(full_id)
        if final and final.status == "deleted":
            self._services.webhooks.forget(full_id)
        elif final and final.header.webhook_url:
            self._services.webhooks.start(full_id, final.header.webhook_url, f"job.{final.status}")
        self._records.close(full_id)

    def _view_of(self, found: JobHeader | JobFinalRecord) -> JobObject:
        if isinstance(found, JobFinalRecord):
            assert found.status != "deleted"
            return self._view(found.header, found.status, found)
        with redis_may_fail():
            if self._services.queue.is_claimed(found.full_id):
                return self._view(found, "running")
        return self._view(found, "queued")

    def _view(
        self, header: JobHeader, status: JobStatus, final: JobFinalRecord | None = None
    ) -> JobObject:
        return JobObject(
            **header.model_dump(include={"id", "created_at", "model", "metadata"}),
            status=status,
            result=final.result if final else None,
            error=final.error if final else None,
            webhook=self._services.webhooks.view(
                header.full_id, header.webhook_url, final is not None
            ),
        )


def _header_of(found: JobHeader | JobFinalRecord) -> JobHeader:
    return found if isinstance(found, JobHeader) else found.header
