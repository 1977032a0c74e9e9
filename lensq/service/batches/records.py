"""What the store holds for a batch.

Its header and its final record are in `BatchRecords`. All else is under `batches/work/<full id>/`.
"""

import re
from typing import Literal, Self

from pydantic import BaseModel, Field

from lensq.data.sinks.s3_folder import OutputFolder
from lensq.infra.redis.task_queue import Task
from lensq.infra.store.base import Store
from lensq.protocol.batch import OutputKind
from lensq.protocol.chat import Metadata
from lensq.protocol.errors import Problem
from lensq.protocol.recipe import Recipe
from lensq.service.records import FinalRecord, Header, RecordStore, read_record

WORK = "batches/work"
BATCH_ID = re.compile(r"batch_[0-9a-f]{32}")
PLAN_NAME = re.compile(r"[0-9a-f]{8}")


class BatchHeader(Header):
    created_at: int
    deadline: float
    completion_window: str
    keep_seconds: float  # of its two files
    input_file_id: str | None = None
    input_url: str | None = None
    retry_of: str | None = None
    metadata: Metadata = Field(default_factory=dict)
    webhook_url: str | None = None
    output: OutputFolder | None = None

    def file_id(self, output_kind: OutputKind) -> str:
        return f"file-{self.id.removeprefix('batch_')}-{output_kind}"


class BatchInputSpec(BaseModel):
    """What only planning needs."""

    recipe: Recipe | None = None
    keys: list[str] | None = None  # of a burst of uploads, in place of all under `input_url`


class Manifest(BaseModel):
    name: str  # of its folder; each try at planning has its own
    model: str
    at: float
    rows: int = 0
    chunks: int = 0
    refused: int = 0  # this many chunks, the first, hold rows that need no worker
    skipped: int = 0
    skipped_example: str | None = None
    error: Problem | None = None  # why the input could not be read; then it has no rows


class Tally(BaseModel):
    completed: int = 0
    failed: int = 0
    cut_off: int = 0
    not_run: int = 0
    more_pages: int = 0  # rows that documents added to the plan's
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0

    def __add__(self, other: Self) -> Self:
        return type(self)(**{name: count + getattr(other, name) for name, count in self})

    @property
    def done(self) -> int:
        return self.completed + self.failed


class LedgerEntry(BaseModel):
    """`ledger/<number>`: how far the batch is, and what was added since the entry before.

    It is create-only, so all agree on which results count and in what order. `progress` is a copy
    of the last entry whose rows can be read.
    """

    format: Literal[1] = 1
    number: int = 0
    plan: Manifest
    issued: int = 0  # chunks from this one on have not been touched
    running: dict[int, int] = {}  # chunks in the queue, with the number of their segments counted
    tally: Tally = Tally()
    parts: dict[OutputKind, int] = {"output": 0, "errors": 0}
    sizes: dict[OutputKind, int] = {"output": 0, "errors": 0}
    marks: list[tuple[float, int]] = []  # recent times, and the rows answered by each
    notes: list[Problem] = []
    counted: list[tuple[int, int]] = []  # chunks, and a segment of each
    closed: list[tuple[int, int]] = []  # chunks ended without a worker, and their segments

    @property
    def is_last(self) -> bool:
        return self.issued == self.plan.chunks and not self.running

    def rate(self, now: float) -> float:
        """Rows a second, lately."""
        (since, before), (_, done) = self.marks[0], self.marks[-1]
        return (done - before) / max(now - since, 1e-3)


class StopRequest(BaseModel):
    """`stop` is written once, when a batch is cancelled or found overdue."""

    format: Literal[1] = 1
    status: Literal["cancelled", "expired"]
    at: float


class BatchFinalRecord(FinalRecord):
    header: BatchHeader
    at: float
    entry: LedgerEntry | None = None
    stop: StopRequest | None = None


class BatchRecords(RecordStore[BatchHeader, BatchFinalRecord]):
    """The body of an open record is a `BatchInputSpec`."""

    noun, ids, open_folder, ended_folder = "batch", BATCH_ID, "batches/open", "batches/ended"
    header_type, final_type = BatchHeader, BatchFinalRecord


def batch_task(kind: Literal["plan", "advance"], full_id: str) -> Task:
    return Task(kind, full_id, concurrency_key=full_id)


class Ledger:
    """One batch's folder under `batches/work`: its ledger entries, stop request and plans."""

    def __init__(self, store: Store, full_id: str) -> None:
        self._store, self.folder = store, f"{WORK}/{full_id}"

    def stop(self) -> StopRequest | None:
        return read_record(self._store, f"{self.folder}/stop", StopRequest)

    def ask_to_stop(self, stop: StopRequest) -> None:
        self._store.create(f"{self.folder}/stop", stop.model_dump_json().encode())

    def entry(self, number: int) -> LedgerEntry | None:
        return read_record(self._store, f"{self.folder}/ledger/{number}", LedgerEntry)

    def add_entry(self, entry: LedgerEntry) -> bool:
        key = f"{self.folder}/ledger/{entry.number}"
        return self._store.create(key, entry.model_dump_json().encode())

    def progress(self) -> LedgerEntry | None:
        return read_record(self._store, f"{self.folder}/progress", LedgerEntry)

    def show_progress(self, entry: LedgerEntry) -> None:
        self._store.put(f"{self.folder}/progress", entry.model_dump_json().encode())

    def clear_plans(self, but: str | None = None) -> None:
        """Delete the chunks of every attempt at planning, finished or not, except the one named."""
        keys = (x.key.removeprefix(f"{self.folder}/") for x in self._store.list(self.folder))
        for name in {key.partition("/")[0] for key in keys} - {but}:
            if name and PLAN_NAME.fullmatch(name):
                self._store.clear(f"{self.folder}/{name}")
