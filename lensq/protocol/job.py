"""A job as callers see it."""

from typing import Literal

from pydantic import BaseModel, Field

from lensq.protocol.chat import Metadata
from lensq.protocol.completion import ChatCompletion, absent
from lensq.protocol.errors import Problem

JobStatus = Literal["queued", "running", "completed", "failed", "cancelled", "expired"]


class WebhookAttempt(BaseModel):
    at: int
    status_code: int | None = None
    error: str | None = None


class Webhook(BaseModel):
    url: str
    status: Literal["pending", "delivered", "failed"]
    attempts: list[WebhookAttempt] = []
    next_attempt_at: int | None = None


class JobObject(BaseModel):
    id: str
    object: Literal["job"] = "job"
    status: JobStatus
    created_at: int
    model: str
    metadata: Metadata
    result: ChatCompletion | None = None
    error: Problem | None = None
    webhook: Webhook | None = Field(default=None, exclude_if=absent)

    @property
    def ended(self) -> bool:
        return self.status not in ("queued", "running")
