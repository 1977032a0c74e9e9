"""What the store holds for a batch.

`batches/open/<full id>` is a `BatchHeader` on one line, then a `BatchInputSpec`, until it ends.
`batches/ended/<full id>` is an `BatchFinalRecord`. All else is under `batches/work/<full id>/`.
"""

import re
from typing import Literal, Self

from pydantic import BaseModel

from lensq.infra.redis.task_queue import Task
from lensq.infra.redis.work_queue import Lane
from lensq.infra.store.base import Store
from lensq.protocol.batch import OutputKind
from lensq.protocol.chat import Metadata
from lensq.protocol.errors import Problem
from lensq.protocol.recipe import Recipe
from lensq.service.records import HEADER_BYTES, full_id_of

OPEN, ENDED, WORK = "batches/open", "batches/ended", "batches/work"
BATCH_ID = re.compile(r"batch_[0-9a-f]{32}")
PLAN_NAME = re.compile(r"[0-9a-f]{8}")


class Watch(BaseModel):
    """The `lensq.json` that a batch came from."""

    url: str
    version: str
    digest: str  # of what it asks and where the answers go


class OutputFolder(BaseModel):
    """The answer for `<inputs><name>` goes to `<folder><name>.json`."""

    inputs: str
    folder: str
    whole: str | None = None  # the name of a .jsonl, whose rows stay together
    stamp: str = ""  # that file's, if it lies in a watched folder
    watch: Watch | None = None


class BatchHeader(BaseModel):
    format: Literal[1] = 1
    id: str
    tenant: str
    created_at: int
    deadline: float
    completion_window: str
    keep_seconds: float  # of its two files
    input_file_id: str | None = None
    input_url: str | None = None
    retry_of: str | None = None
    metadata: Metadata = {}
    webhook_url: str | None = None
    output: OutputFolder | None = None

    @property
    def full_id(self) -> str:
        return full_id_of(self.tenant, self.id)

    @property
    def watch(self) -> Watch | None:
        return self.output.watch if self.output else None

    @property
    def lane(self) -> Lane:
        return "watched" if self.watch else "batches"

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


class BatchFinalRecord(BaseModel):
    header: BatchHeader
    status: Literal["completed", "failed", "cancelled", "expired", "deleted"]
    at: float
    entry: LedgerEntry | None = None
    stop: StopRequest | None = None


class BatchRecords:
    """One batch's keys."""

    def __init__(self, store: Store, full_id: str) -> None:
        self.store, self.full_id, self.folder = store, full_id, f"{WORK}/{full_id}"
        self.open_key, self.ended_key = f"{OPEN}/{full_id}", f"{ENDED}/{full_id}"

    def task(self, kind: Literal["plan", "advance"]) -> Task:
        return Task(kind, self.full_id, lane=self.full_id)

    def open(self, header: BatchHeader, source: BatchInputSpec) -> None:
        record = f"{header.model_dump_json()}\n{source.model_dump_json()}"
        self.store.create(self.open_key, record.encode())

    def state(self) -> BatchHeader | BatchFinalRecord | None:
        """The open record is read first: it goes only after the final record is there."""
        record = self.store.get(self.open_key, first=HEADER_BYTES)
        if (final := self.final()) or record is None:
            return final
        return BatchHeader.model_validate_json(record.partition(b"\n")[0])

    def source(self) -> BatchInputSpec | None:
        record = self.store.get(self.open_key)
        return (
            None
            if record is None
            else BatchInputSpec.model_validate_json(record.partition(b"\n")[2])
        )

    def final(self) -> BatchFinalRecord | None:
        return self._read(self.ended_key, BatchFinalRecord)

    def end(self, final: BatchFinalRecord) -> None:
        """The first writer wins, but for a tombstone."""
        write = self.store.put if final.status == "deleted" else self.store.create
        write(self.ended_key, final.model_dump_json().encode())

    def stop(self) -> StopRequest | None:
        return self._read(f"{self.folder}/stop", StopRequest)

    def ask_to_stop(self, stop: StopRequest) -> None:
        self.store.create(f"{self.folder}/stop", stop.model_dump_json().encode())

    def entry(self, number: int) -> LedgerEntry | None:
        return self._read(f"{self.folder}/ledger/{number}", LedgerEntry)

    def add_entry(self, entry: LedgerEntry) -> bool:
        key = f"{self.folder}/ledger/{entry.number}"
        return self.store.create(key, entry.model_dump_json().encode())

    def progress(self) -> LedgerEntry | None:
        return self._read(f"{self.folder}/progress", LedgerEntry)

    def show_progress(self, entry: LedgerEntry) -> None:
        self.store.put(f"{self.folder}/progress", entry.model_dump_json().encode())

    def clear_plans(self, but: str | None = None) -> None:
        """Delete the chunks of every attempt at planning, finished or not, except the one named."""
        keys = (x.key.removeprefix(f"{self.folder}/") for x in self.store.list(self.folder))
        for name in {key.partition("/")[0] for key in keys} - {but}:
            if name and PLAN_NAME.fullmatch(name):
                self.store.clear(f"{self.folder}/{name}")

    def _read[R: BaseModel](self, key: str, kind: type[R]) -> R | None:
        record = self.store.get(key)
        return None if record is None else kind.model_validate_json(record)
