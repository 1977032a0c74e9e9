"""Why a request was refused or a job failed."""

from typing import Protocol, Self

from pydantic import BaseModel
from pydantic_core import ErrorDetails

_STATUS = {
    "invalid_api_key": 401,
    "foreign_origin": 403,
    "image_forbidden": 403,
    "s3_forbidden": 403,
    "batch_not_found": 404,
    "file_not_found": 404,
    "job_not_found": 404,
    "row_not_found": 404,
    "model_not_found": 404,
    "batch_not_ended": 409,
    "idempotency_conflict": 409,
    "job_cancelled": 409,
    "no_failed_rows": 409,
    "webhook_not_sent": 409,
    "request_too_large": 413,
    "too_many_open": 429,
    "engine_error": 500,
    "queue_unavailable": 503,
    "api_stopping": 503,
    "job_expired": 504,
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Coded(Protocol):
    """A `Problem`, or an error of the engine."""

    @property
    def code(self) -> str: ...

    @property
    def message(self) -> str: ...


class Problem(BaseModel):
    """A `JobError` as it is stored and sent."""

    code: str
    message: str


class ErrorFields(Problem):
    type: str
    param: str | None


class ErrorBody(BaseModel):
    """OpenAI's shape."""

    error: ErrorFields

    @classmethod
    def of(cls, error: JobError, status: int | None = None) -> Self:
        status = status or error.status
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        return cls(error=ErrorFields(**dict(error.problem), type=kind, param=error.param))


class JobError(Exception):
    """The service's one error for callers. lensq does not retry the work that raised it."""

    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        super().__init__(code, message, param)
        self.code, self.message, self.param = code, message, param

    @classmethod
    def of(cls, cause: Coded) -> Self:
        return cls(cause.code, cause.message)

    def __str__(self) -> str:
        return self.message

    def at(self, place: str) -> JobError:
        """The same error, naming the part of the request that caused it."""
        return JobError(self.code, f"{place}: {self.message}", place)

    @property
    def status(self) -> int:
        return _STATUS.get(self.code, 400)

    @property
    def problem(self) -> Problem:
        return Problem(code=self.code, message=self.message)


def describe(found: ErrorDetails) -> JobError:
    """A validation error by the name of its parameter, without echoing the caller's input."""
    steps = list(found["loc"])
    if len(steps) > 4 and steps[2] == "content":
        del steps[4]  # pydantic names the kind of content part here
    param = "".join(f"[{x}]" if isinstance(x, int) else f".{x[:64]}" for x in steps).lstrip(".")
    if found["type"] == "extra_forbidden":
        return JobError("unsupported_parameter", f"lensq does not support {param}", param)
    message = found["msg"].removeprefix("Value error, ")[:300]
    return JobError("invalid_request", f"{param}: {message}" if param else message, param or None)
