"""The interfaces between the driver, its executors and its caller."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from lensq.data.sources.files import Input
from lensq.infra.store.base import Store
from lensq.protocol.answer_line import AnswerLine
from lensq.protocol.recipe import Recipe
from lensq.protocol.row import BatchRow

if TYPE_CHECKING:
    from lensq.run.results import Results


class RunError(Exception):
    """The run cannot start as it was asked for. The message says what to change."""


class Observer:
    """Hears how a run goes. This one ignores everything. Calls may come from any thread."""

    def notify(self, message: str) -> None:
        """A sentence for the user."""

    def answering(self) -> AbstractContextManager[object]:
        """Entered once the model is ready, and left when the run ends for any reason."""
        return nullcontext()

    def start_clock(self) -> None:
        """The time so far was spent waiting for a worker."""

    def expect(self, rows: int) -> None:
        """There are this many more rows than were known."""

    def writing(self) -> AbstractContextManager[object]:
        """Entered while a line is written to the output."""
        return nullcontext()

    def count(self, line: AnswerLine, resumed: bool) -> None:
        """A line was written. If `resumed`, it came from the answer cache."""


@dataclass(frozen=True)
class Work:
    """What the driver gives an executor to answer."""

    recipe: Recipe
    files: list[Input]
    rows: Iterable[BatchRow]  # of a table that the driver has read
    unlisted: list[str]  # the inputs that the executor lists itself
    title: str
    store: Store  # the data folder


class Executor(Protocol):
    """Has rows answered, on this machine or by a server. The caller closes it."""

    def lists(self, name: str) -> bool:
        """Whether it finds this input's rows itself, so that the driver must not."""

    def check(self, recipe: Recipe) -> str:
        """Refuse what can be refused without the model, and return the model's full name."""

    def start(self, observer: Observer) -> str:
        """Wait until the model is ready, and return its `system_fingerprint`."""

    def answer(self, work: Work, results: Results) -> None:
        """Give `results` an outcome for every row or page, or have it resume one."""

    def close(self) -> None: ...


def describe_skipped(count: int, example: str | None) -> str:
    return f"Skipped {count:,} hidden, system or deleted files or folders, such as {example}"
