"""What the store holds for a batch.

`batches/open/<ticket>` is a `Header` on one line, then a `Source`, while the batch is unfinished.
`batches/ended/<ticket>` is an `Ending`. All else is under `batches/work/<ticket>/`.
"""

import re
from typing import Literal, Self, TypeVar

from pydantic import BaseModel

from lensq.infra.agenda import Task
from lensq.infra.queue import Lane
from lensq.infra.store import Store
from lensq.jobs.bulk.view import Half
from lensq.jobs.errors import Problem
from lensq.jobs.recipe import Recipe
from lensq.jobs.records import HEADER_BYTES, ticket_of
from lensq.jobs.request import Metadata

OPEN, ENDED, WORK = "batches/open", "batches/ended", "batches/work"
BATCH_ID = re.compile(r"batch_[0-9a-f]{32}")
PLAN_NAME = re.compile(r"[0-9a-f]{8}")

R = TypeVar("R", bound=BaseModel)


class Watch(BaseModel):
    """The `lensq.json` that a batch came from."""

    url: str
    version: str
    digest: str  # of what it asks and where the answers go


class Output(BaseModel):
    """The answer for `<inputs><name>` goes to `<folder><name>.json`."""

    inputs: str
    folder: str
    whole: str | None = None  # the name of a .jsonl, whose rows stay together
    stamp: str = ""  # that file's, if it lies in a watched folder
    watch: Watch | None = None


class Header(BaseModel):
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
    output: Output | None = None

    @property
    def ticket(self) -> str:
        return ticket_of(self.tenant, self.id)

    @property
    def watch(self) -> Watch | None:
        return self.output.watch if self.output else None

    @property
    def lane(self) -> Lane:
        return "watched" if self.watch else "batches"

    def file_id(self, half: Half) -> str:
        return f"file-{self.id.removeprefix('batch_')}-{half}"


class Source(BaseModel):
    """What only planning needs."""

    recipe: Recipe | None = None
    keys: list[str] | None = None  # of a burst of uploads, in place of all under `input_url`


class Plan(BaseModel):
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


class Entry(BaseModel):
    """`ledger/<number>`: how far the batch is, and what was added since the entry before.

    It is create-only, so all agree on which results count and in what order. `progress` is a copy
    of the last entry whose rows can be read.
    """

    format: Literal[1] = 1
    number: int = 0
    plan: Plan
    issued: int = 0  # chunks from this one on have not been touched
    running: dict[int, int] = {}  # chunks in the queue, with the number of their pieces counted
    tally: Tally = Tally()
    parts: dict[Half, int] = {"output": 0, "errors": 0}
    sizes: dict[Half, int] = {"output": 0, "errors": 0}
    marks: list[tuple[float, int]] = []  # recent times, and the rows answered by each
    notes: list[Problem] = []
    counted: list[tuple[int, int]] = []  # chunks, and a piece of each
    closed: list[tuple[int, int]] = []  # chunks ended without a worker, and their pieces

    @property
    def is_last(self) -> bool:
        return self.issued == self.plan.chunks and not self.running

    def rate(self, now: float) -> float:
        """Rows a second, lately."""
        (since, before), (_, done) = self.marks[0], self.marks[-1]
        return (done - before) / max(now - since, 1e-3)


class Stop(BaseModel):
    """`stop` is written once, when a batch is cancelled or found overdue."""

    format: Literal[1] = 1
    status: Literal["cancelled", "expired"]
    at: float


class Ending(BaseModel):
    header: Header
    status: Literal["completed", "failed", "cancelled", "expired", "deleted"]
    at: float
    entry: Entry | None = None
    stop: Stop | None = None


class Records:
    """One batch's keys."""

    def __init__(self, store: Store, ticket: str) -> None:
        self.store, self.ticket, self.folder = store, ticket, f"{WORK}/{ticket}"
        self.open_key, self.ended_key = f"{OPEN}/{ticket}", f"{ENDED}/{ticket}"

    def task(self, kind: Literal["plan", "advance"]) -> Task:
        return Task(kind, self.ticket, lane=self.ticket)

    def open(self, header: Header, source: Source) -> None:
        record = f"{header.model_dump_json()}\n{source.model_dump_json()}"
        self.store.create(self.open_key, record.encode())

    def state(self) -> Header | Ending | None:
        """The open record is read first: it goes only after the ending is there."""
        record = self.store.get(self.open_key, first=HEADER_BYTES)
        if (ending := self.ending()) or record is None:
            return ending
        return Header.model_validate_json(record.partition(b"\n")[0])

    def source(self) -> Source | None:
        record = self.store.get(self.open_key)
        return None if record is None else Source.model_validate_json(record.partition(b"\n")[2])

    def ending(self) -> Ending | None:
        return self._read(self.ended_key, Ending)

    def end(self, ending: Ending) -> None:
        """The first writer wins, but for a tombstone."""
        write = self.store.put if ending.status == "deleted" else self.store.create
        write(self.ended_key, ending.model_dump_json().encode())

    def stop(self) -> Stop | None:
        return self._read(f"{self.folder}/stop", Stop)

    def ask_to_stop(self, stop: Stop) -> None:
        self.store.create(f"{self.folder}/stop", stop.model_dump_json().encode())

    def entry(self, number: int) -> Entry | None:
        return self._read(f"{self.folder}/ledger/{number}", Entry)

    def add_entry(self, entry: Entry) -> bool:
        key = f"{self.folder}/ledger/{entry.number}"
        return self.store.create(key, entry.model_dump_json().encode())

    def progress(self) -> Entry | None:
        return self._read(f"{self.folder}/progress", Entry)

    def show_progress(self, entry: Entry) -> None:
        self.store.put(f"{self.folder}/progress", entry.model_dump_json().encode())

    def clear_plans(self, but: str | None = None) -> None:
        """Delete the chunks of every attempt at planning, finished or not, except the one named."""
        keys = (x.key.removeprefix(f"{self.folder}/") for x in self.store.list(self.folder))
        for name in {key.partition("/")[0] for key in keys} - {but}:
            if name and PLAN_NAME.fullmatch(name):
                self.store.clear(f"{self.folder}/{name}")

    def _read(self, key: str, kind: type[R]) -> R | None:
        record = self.store.get(key)
        return None if record is None else kind.model_validate_json(record)
