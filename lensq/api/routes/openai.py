"""The routes that OpenAI's SDK calls."""

from typing import Literal

from fastapi import APIRouter, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from lensq.api.dependencies import AppJobs, AppServices, Body, Caller, IdempotencyKey
from lensq.api.streaming import EventWriter, Feed, stream
from lensq.protocol.completion import ChatCompletion
from lensq.service.records import full_id_of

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
    request: Request, jobs: AppJobs, tenant: Caller, body: Body, key: IdempotencyKey = None
) -> ChatCompletion | StreamingResponse:
    """A job, awaited or streamed."""
    job = await jobs.submit(tenant, body, key)
    result = jobs.result_of(tenant, job, request, key)
    if not body.stream:
        return await result
    feed = Feed(jobs.subscriber, full_id_of(tenant, job.id), result)
    return await stream(feed, EventWriter(job, body))


@router.get("/models")
async def list_models(services: AppServices, _: Caller) -> ModelList:
    return ModelList(data=[Model(id=model) for model in services.settings.models])


@router.get("/models/{name:path}")
async def get_model(services: AppServices, _: Caller, name: str) -> Model:
    return Model(id=services.served(name))
