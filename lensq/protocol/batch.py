"""A batch as callers see it: OpenAI's object, with more."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from lensq.protocol.chat import Metadata, WebhookUrl
from lensq.protocol.errors import Problem
from lensq.protocol.job import Webhook
from lensq.protocol.recipe import Recipe, S3Url

BatchStatus = Literal[
    "validating", "in_progress", "cancelling", "completed", "failed", "cancelled", "expired"
]
OutputKind = Literal["output", "errors"]  # a batch's two files
OUTPUT_KINDS: tuple[OutputKind, ...] = ("output", "errors")
NEXT_HEADER = "Lensq-Next"  # the cursor for rows that finish later


class RequestCounts(BaseModel):
    total: int = 0
    completed: int = 0
    failed: int = 0
    cut_off: int = 0


class BatchUsage(BaseModel):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens_details: dict[str, int] = {"reasoning_tokens": 0}


class BatchErrors(BaseModel):
    object: Literal["list"] = "list"
    data: list[Problem]


class Skipped(BaseModel):
    count: int
    example: str | None


class BatchObject(BaseModel):
    id: str
    object: Literal["batch"] = "batch"
    endpoint: Literal["/v1/chat/completions"] = "/v1/chat/completions"
    status: BatchStatus
    model: str | None = None
    input_file_id: str  # OpenAI's SDK needs a string, so it is empty beside an `input_url`
    input_url: str | None
    retry_of: str | None
    output_url: str | None
    output_file_id: str | None = None
    error_file_id: str | None = None
    completion_window: str
    metadata: Metadata
    request_counts: RequestCounts = RequestCounts()
    usage: BatchUsage | None = None
    rows_per_second: float | None = None
    seconds_left: int | None = None
    workers: int | None = None  # that serve its model, while it runs
    skipped: Skipped | None = None
    errors: BatchErrors | None = None
    webhook: Webhook | None = None
    created_at: int
    expires_at: int
    in_progress_at: int | None = None
    cancelling_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    cancelled_at: int | None = None
    expired_at: int | None = None

    @property
    def ended(self) -> bool:
        return self.status not in ("validating", "in_progress", "cancelling")


DEFAULT_WINDOW = "7d"
HOUR = 3600
UNITS = {"s": 1, "m": 60, "h": HOUR, "d": 24 * HOUR}
LONGEST = 30 * UNITS["d"]

KeepSeconds = Annotated[int, Field(ge=HOUR, le=LONGEST)]


class Expiry(BaseModel):
    model_config = ConfigDict(extra="forbid")

    anchor: Literal["created_at"] = "created_at"
    seconds: KeepSeconds


class CreateBatchRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    input_file_id: str | None = Field(default=None, max_length=100)
    input_url: S3Url | None = None
    recipe: Recipe | None = None
    endpoint: Literal["/v1/chat/completions"] = "/v1/chat/completions"
    completion_window: str = Field(default=DEFAULT_WINDOW, pattern="^[1-9][0-9]{0,6}[smhd]$")
    metadata: Metadata | None = None
    webhook_url: WebhookUrl = None
    output_expires_after: Expiry | None = None

    @field_validator("completion_window")
    @classmethod
    def _is_not_too_long(cls, window: str) -> str:
        if seconds_in(window) > LONGEST:
            raise ValueError("it may be 30d at most")
        return window

    @model_validator(mode="after")
    def _parameters_agree(self) -> Self:
        if (self.input_file_id is None) == (self.input_url is None):
            raise ValueError("a batch needs either input_file_id or input_url")
        if self.recipe and len({self.webhook_url, self.recipe.webhook_url} - {None}) > 1:
            raise ValueError("the batch and its recipe differ in webhook_url; send one of them")
        return self


def seconds_in(window: str) -> int:
    return int(window[:-1]) * UNITS[window[-1]]
