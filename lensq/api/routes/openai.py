"""The routes that OpenAI's SDK calls."""

import asyncio
from typing import Literal

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from lensq.api.dependencies import AppServices, Body, Caller, IdempotencyKey, Waiter
from lensq.api.streaming import EventWriter, Feed, stream
from lensq.api.waiting import Waiting
from lensq.protocol.completion import ChatCompletion
from lensq.protocol.errors import JobError
from lensq.protocol.job import JobObject
from lensq.service.jobs import JobService
from lensq.service.records import full_id_of
from lensq.service.services import Services

router = APIRouter(prefix="/v1")


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "lensq"


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


@router.post("/chat/completions", response_model=ChatCompletion)
async def complete(
    request: Request,
    services: AppServices,
    waiting: Waiter,
    tenant: Caller,
    body: Body,
    key: IdempotencyKey = None,
) -> ChatCompletion | StreamingResponse:
    """A job, awaited or streamed."""
    job = await run_in_threadpool(JobService(services).submit, tenant, body, key)
    body.messages.clear()  # the store has its images, and the wait may be long
    result = _result_of(job, request, services, waiting, tenant, key)
    if not body.stream:
        return await result
    feed = Feed(waiting.subscriber, full_id_of(tenant, job.id), result)
    return await stream(feed, EventWriter(job, body))


async def _result_of(
    job: JobObject,
    request: Request,
    services: Services,
    waiting: Waiting,
    tenant: str,
    key: str | None,
) -> ChatCompletion:
    """A caller who hangs up cancels the job, unless a key lets them come back for it."""
    ended = asyncio.create_task(waiting.until_ended(tenant, job))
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
            await run_in_threadpool(JobService(services).cancel, tenant, job.id)
        raise JobError("api_stopping", "the API is stopping; send the request again")
    if job.result:
        return job.result
    if job.error:
        raise JobError.of(job.error)
    raise JobError("job_cancelled", "the job was cancelled")


@router.get("/models")
async def list_models(services: AppServices, _: Caller) -> ModelList:
    return ModelList(data=[Model(id=model) for model in services.settings.models])


@router.get("/models/{name:path}")
async def get_model(services: AppServices, _: Caller, name: str) -> Model:
    return Model(id=services.served(name))
