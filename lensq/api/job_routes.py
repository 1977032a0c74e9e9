"""`/v1/jobs`."""

from itertools import islice
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel

from lensq.api.inputs import AllJobs, Body, Caller, IdempotencyKey, Waiter, WaitSeconds
from lensq.jobs.records import JOB_ID, Job

router = APIRouter(prefix="/v1/jobs")


class JobList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Job]
    first_id: str | None
    last_id: str | None
    has_more: bool


class Deleted(BaseModel):
    id: str
    object: Literal["job"] = "job"
    deleted: bool = True


@router.post("")
async def submit(
    jobs: AllJobs,
    waiting: Waiter,
    tenant: Caller,
    body: Body,
    wait: WaitSeconds,
    response: Response,
    key: IdempotencyKey = None,
) -> Job:
    job = await run_in_threadpool(jobs.submit, tenant, body, key)
    job = await waiting.until_ended(tenant, job, wait)
    response.status_code = 200 if job.ended else 202
    return job


@router.get("")
def list_jobs(
    jobs: AllJobs,
    tenant: Caller,
    after: Annotated[str | None, Query(pattern=f"^{JOB_ID.pattern}$")] = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> JobList:
    found = list(islice(jobs.list(tenant, after or ""), limit + 1))
    page = found[:limit]
    first, last = (page[0].id, page[-1].id) if page else (None, None)
    return JobList(data=page, first_id=first, last_id=last, has_more=len(found) > limit)


@router.get("/{job_id}")
async def get(
    jobs: AllJobs, waiting: Waiter, tenant: Caller, job_id: str, wait: WaitSeconds
) -> Job:
    job = await run_in_threadpool(jobs.get, tenant, job_id)
    return await waiting.until_ended(tenant, job, wait)


@router.post("/{job_id}/cancel")
def cancel(jobs: AllJobs, tenant: Caller, job_id: str) -> Job:
    return jobs.cancel(tenant, job_id)


@router.delete("/{job_id}")
def delete(jobs: AllJobs, tenant: Caller, job_id: str) -> Deleted:
    jobs.delete(tenant, job_id)
    return Deleted(id=job_id)
