"""What the store holds for a job, and how callers see it.

`open/<full id>` is a `JobHeader` on one line, then the request. It exists until the job ends.
`results/<full id>` is an `JobFinalRecord`. It is written once, and replaced only by a tombstone.
"""

import re
from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel, Field

from lensq.infra.store.base import Store
from lensq.protocol.chat import ChatRequest, Metadata
from lensq.protocol.completion import ChatCompletion, absent
from lensq.protocol.errors import Problem

OPEN, RESULTS = "open", "results"
JOB_ID = re.compile(r"job_[0-9a-f]{32}")
ANY_ID = re.compile(r"(job|batch)_[0-9a-f]{32}")
HEADER_BYTES = 128 * 1024  # enough for the largest metadata and URLs, fully escaped


def full_id_of(tenant: str, job_id: str) -> str:
    return f"{tenant}/{job_id}"


def full_ids_in(
    store: Store, folder: str, ids: re.Pattern[str], after: str = ""
) -> Iterator[tuple[str, float]]:
    """With the time that each was written. Whatever else lies in the folder is not ours."""
    for entry in store.list(folder, after):
        *above, tenant, name = entry.key.split("/")
        if folder in ("/".join(above), "/".join([*above, tenant])) and ids.fullmatch(name):
            yield full_id_of(tenant, name), entry.modified


class JobHeader(BaseModel):
    """All of a job but its request, which may be large."""

    format: Literal[1] = 1
    id: str
    tenant: str
    model: str
    created_at: int
    deadline: float
    digest: str  # of the request, to tell a retry from another job under the same key
    metadata: Metadata = {}
    webhook_url: str | None = Field(default=None, exclude_if=absent)

    @property
    def full_id(self) -> str:
        return full_id_of(self.tenant, self.id)


class JobFinalRecord(BaseModel):
    header: JobHeader
    status: Literal["completed", "failed", "cancelled", "expired", "deleted"]
    result: ChatCompletion | None = None
    error: Problem | None = None


def write_open(header: JobHeader, request: bytes) -> bytes:
    return header.model_dump_json().encode() + b"\n" + request


def read_header(record: bytes) -> JobHeader:
    return JobHeader.model_validate_json(record[: record.index(b"\n")])


def read_request(record: bytes) -> ChatRequest:
    return ChatRequest.model_validate_json(record[record.index(b"\n") + 1 :])
