"""What routes take from a request. The caller is known before any of the body is read."""

import re
from collections.abc import AsyncGenerator
from typing import Annotated

from fastapi import Depends, Header, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect

from lensq.api.waiting import AsyncJobs
from lensq.protocol.batch import CreateBatchRequest
from lensq.protocol.chat import ChatRequest
from lensq.protocol.errors import JobError, describe
from lensq.protocol.json_limits import check_values
from lensq.protocol.recipe import MAX_RECIPE_BYTES
from lensq.service.batches.idempotency import Call
from lensq.service.services import Services

MAX_BODY_BYTES = 64 * 2**20
QUICK_BYTES = 2**18  # parsing less takes no longer than handing it to a thread
MAX_WAIT_SECONDS = 600
_WAIT = re.compile(r'(?:^|,)\s*wait\s*=\s*"?([0-9]{1,9})', re.IGNORECASE)

IdempotencyKey = Annotated[str | None, Header(alias="Idempotency-Key", max_length=1024)]


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


async def _jobs(request: Request) -> AsyncJobs:
    jobs: AsyncJobs = request.app.state.jobs
    return jobs


async def _tenant(request: Request) -> str:
    return str(request.app.state.access.tenant(request))


async def body_within(request: Request, most: int) -> AsyncGenerator[bytes]:
    declared, seen = int(request.headers.get("content-length", 0)), 0
    try:
        async for part in request.stream():
            seen += len(part)
            if max(declared, seen) > most:
                message = f"this request may have {most // 2**20:,} MiB at most"
                raise JobError("request_too_large", message)
            yield part
    except ClientDisconnect as error:
        raise JobError("invalid_request", "the request was cut off") from error


async def _parsed[M: BaseModel](request: Request, kind: type[M], most: int) -> M:
    body = b"".join([part async for part in body_within(request, most)])
    check_values(body)
    try:
        if len(body) < QUICK_BYTES:
            return kind.model_validate_json(body)
        return await run_in_threadpool(kind.model_validate_json, body)
    except ValidationError as error:
        raise describe(error.errors(include_input=False)[0]) from error


async def _chat_request(request: Request, _: Caller) -> ChatRequest:
    return await _parsed(request, ChatRequest, MAX_BODY_BYTES)


async def _batch_request(request: Request, _: Caller) -> CreateBatchRequest:
    return await _parsed(request, CreateBatchRequest, 2 * MAX_RECIPE_BYTES)


async def _call(
    key: IdempotencyKey = None,
    retries: Annotated[str, Header(alias="X-Stainless-Retry-Count")] = "0",
) -> Call:
    return Call(key, is_retry=retries != "0")


async def _wait_seconds(prefer: Annotated[str, Header()] = "") -> int:
    found = _WAIT.search(prefer)
    return min(int(found[1]), MAX_WAIT_SECONDS) if found else 0


AppServices = Annotated[Services, Depends(_services)]
AppJobs = Annotated[AsyncJobs, Depends(_jobs)]
Caller = Annotated[str, Depends(_tenant)]
Body = Annotated[ChatRequest, Depends(_chat_request)]
WaitSeconds = Annotated[int, Depends(_wait_seconds)]
BatchRequestBody = Annotated[CreateBatchRequest, Depends(_batch_request)]
ThisCall = Annotated[Call, Depends(_call)]
