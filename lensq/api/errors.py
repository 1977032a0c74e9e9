"""Every error in OpenAI's shape."""

import logging

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from lensq.infra.store.base import BusyError, StoreError
from lensq.protocol.errors import ErrorBody, JobError, describe

log = logging.getLogger(__name__)
_RETRY = {429: "10", 503: "2"}  # with the seconds to wait first


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(JobError)
    async def refused(_: Request, error: JobError) -> JSONResponse:
        response = _body(error.status, error)
        # OpenAI's SDK would retry any 409 or 5xx.
        response.headers["x-should-retry"] = str(response.status_code in _RETRY).lower()
        return response

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> JSONResponse:
        return await refused(request, describe(error.errors()[0]))

    @app.exception_handler(HTTPException)
    async def no_route(_: Request, error: HTTPException) -> JSONResponse:
        response = _body(error.status_code, JobError("invalid_route", error.detail))
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(BusyError)
    async def busy(_: Request, error: BusyError) -> JSONResponse:
        return _body(429, JobError("busy", f"{error}; try again shortly"))

    @app.exception_handler(StoreError)
    async def unavailable(_: Request, error: StoreError) -> JSONResponse:
        log.warning("%s", error)
        return _body(
            503, JobError("store_unavailable", "the store is unavailable; try again shortly")
        )

    @app.exception_handler(Exception)
    async def crashed(_: Request, error: Exception) -> JSONResponse:
        return _body(500, JobError("internal_error", "lensq failed; its log has the cause"))


def _body(status: int, error: JobError) -> JSONResponse:
    headers = {"Retry-After": _RETRY[status]} if status in _RETRY else {}
    return JSONResponse(ErrorBody.of(error, status).model_dump(), status, headers)
