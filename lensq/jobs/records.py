"""What the store holds for a job, and how callers see it.

`open/<ticket>` is a `Header` on one line, then the request. It exists while the job is unfinished.
`results/<ticket>` is an `Ending`. It is written once, and replaced only by a tombstone.
"""

import re
from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel

from lensq.infra.store import Store
from lensq.jobs.completion import ChatCompletion
from lensq.jobs.errors import Problem
from lensq.jobs.request import ChatRequest, Metadata

OPEN, RESULTS = "open", "results"
JOB_ID = re.compile(r"job_[0-9a-f]{32}")
HEADER_BYTES = 64 * 1024  # enough for the largest metadata, fully escaped

Status = Literal["queued", "running", "completed", "failed", "cancelled", "expired"]


def ticket_of(tenant: str, job_id: str) -> str:
    return f"{tenant}/{job_id}"


def tickets_in(store: Store, folder: str, after: str = "") -> Iterator[tuple[str, float]]:
    """With the time that each was written. Whatever else lies in the folder is not ours."""
    for entry in store.list(folder, after):
        ticket = entry.key.partition("/")[2]
        if JOB_ID.fullmatch(ticket.partition("/")[2]):
            yield ticket, entry.modified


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
