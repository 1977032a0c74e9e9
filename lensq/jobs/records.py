"""What the store holds for a job, and how callers see it.

`open/<ticket>` is a `Header` on one line, then the request. It exists while the job is unfinished.
`results/<ticket>` is an `Ending`. It is written once, and replaced only by a tombstone.
"""

from typing import Literal

from pydantic import BaseModel

from lensq.jobs.completion import ChatCompletion
from lensq.jobs.errors import Problem
from lensq.jobs.request import ChatRequest, Metadata

OPEN, RESULTS = "open", "results"
HEADER_BYTES = 64 * 1024  # enough for the largest metadata, fully escaped

Status = Literal["queued", "running", "completed", "failed", "cancelled", "expired"]


def ticket_of(tenant: str, job_id: str) -> str:
    return f"{tenant}/{job_id}"


class Header(BaseModel):
    """All of a job but its request, which may be large."""

    format: Literal[1] = 1
    id: str
    tenant: str
    model: str
    created_at: int
    deadline: float
    digest: str  # of the request, to tell a retry from another job under the same key
    metadata: Metadata = {}

    @property
    def ticket(self) -> str:
        return ticket_of(self.tenant, self.id)


class Ending(BaseModel):
    header: Header
    status: Literal["completed", "failed", "cancelled", "expired", "deleted"]
    result: ChatCompletion | None = None
    error: Problem | None = None


class Job(BaseModel):
    id: str
    object: Literal["job"] = "job"
    status: Status
    created_at: int
    model: str
    metadata: Metadata
    result: ChatCompletion | None = None
    error: Problem | None = None

    @property
    def ended(self) -> bool:
        return self.status not in ("queued", "running")


def write_open(header: Header, request: bytes) -> bytes:
    return header.model_dump_json().encode() + b"\n" + request


def read_header(record: bytes) -> Header:
    return Header.model_validate_json(record[: record.index(b"\n")])


def read_request(record: bytes) -> ChatRequest:
    return ChatRequest.model_validate_json(record[record.index(b"\n") + 1 :])
