"""`/v1/jobs`."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from lensq.api.dependencies import AppJobs, AppServices, Body, Caller, IdempotencyKey, WaitSeconds
from lensq.api.listing import Deleted, ListPage
from lensq.protocol.errors import JobError
from lensq.protocol.job import JobObject
from lensq.service.jobs import JOB_ID, JobService

router = APIRouter(prefix="/v1/jobs")


@router.post("")
async def submit(
    jobs: AppJobs,
    tenant: Caller,
    body: Body,
    wait: WaitSeconds,
    response: Response,
    key: IdempotencyKey = None,
) -> JobObject:
    if body.stream:
        raise JobError("unsupported_parameter", "only /v1/chat/completions can stream", "stream")
    job = await jobs.submit(tenant, body, key)
    job = await jobs.until_ended(tenant, job, wait)
    response.status_code = 200 if job.ended else 202
    return job


@router.get("")
def list_jobs(
    services: AppServices,
    tenant: Caller,
    after: Annotated[str | None, Query(pattern=f"^{JOB_ID.pattern}$")] = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> ListPage[JobObject]:
    return ListPage[JobObject].of(JobService(services).list(tenant, after or ""), limit)


@router.get("/{job_id}")
async def get(jobs: AppJobs, tenant: Caller, job_id: str, wait: WaitSeconds) -> JobObject:
    return await jobs.until_ended(tenant, await jobs.get(tenant, job_id), wait)


@router.post("/{job_id}/cancel")
def cancel(services: AppServices, tenant: Caller, job_id: str) -> JobObject:
    return JobService(services).cancel(tenant, job_id)


@router.post("/{job_id}/webhook")
def send_webhook_again(services: AppServices, tenant: Caller, job_id: str) -> JobObject:
    return JobService(services).notify_again(tenant, job_id)


@router.delete("/{job_id}")
def delete(services: AppServices, tenant: Caller, job_id: str) -> Deleted:
    JobService(services).delete(tenant, job_id)
    return Deleted(id=job_id, object="job")
