"""What the driver gives an executor, and the interfaces of an executor and of the caller."""

import hashlib
import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from lensq.data.grants import is_s3
from lensq.data.sinks.base import ResultSink
from lensq.protocol.answer_line import AnswerLine, Outcome
from lensq.protocol.batch import Skipped
from lensq.protocol.completion import ChatCompletion
from lensq.protocol.recipe import Recipe
from lensq.protocol.row import BatchRow
from lensq.run.answer_cache import AnswerCache

Input = str | BatchRow  # a file's path or s3:// URL, or a table's row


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
    """What an executor is to answer, and where its outcomes go. Several threads may call it."""

    recipe: Recipe
    inputs: Iterable[Input]  # that the driver has listed
    unlisted: list[str]  # the names that the executor lists itself
    title: str
    cache: AnswerCache
    sink: ResultSink
    observer: Observer
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def resume(self, given: Input, key: str) -> bool:
        """If the cache has the row's answer, or all its pages' answers, write them and say so."""
        if (cached := self.cache.get(key)) is None:
            return False
        if cached.result:
            self.write(given, None, cached.result, resumed=True)
            return True
        if len(answers := self.cache.get_pages(key, cached.pages)) < cached.pages:
            return False
        self._resume_pages(given, answers, cached.pages)
        return True

    def resume_document(self, given: Input, key: str, pages: int) -> list[int]:
        """Write the pages that the cache has, and return the numbers of the others."""
        self.cache.put_page_count(key, pages)
        self._resume_pages(given, answers := self.cache.get_pages(key, pages), pages)
        return [page for page in range(1, pages + 1) if page not in answers]

    def expect(self, rows: int) -> None:
        with self._lock:
            self.observer.expect(rows)

    def write(
        self, given: Input, page: int | None, outcome: Outcome, resumed: bool = False
    ) -> None:
        if isinstance(given, str):
            line = AnswerLine.of(given, page, outcome, self.recipe.wants_json)
        else:
            is_json = (given.body or self.recipe).wants_json
            line = AnswerLine.of(given.custom_id, page, outcome, is_json, given.line)
        self.write_line(line, resumed)

    def write_line(self, line: AnswerLine, resumed: bool = False) -> None:
        with self._lock:
            with self.observer.writing():
                self.sink.write(line)
            self.observer.count(line, resumed)

    def _resume_pages(self, given: Input, answers: dict[int, ChatCompletion], pages: int) -> None:
        self.expect(pages - 1)  # the document was counted as one row
        for page, answer in answers.items():
            self.write(given, page, answer, resumed=True)


class Executor(Protocol):
    """Has rows answered, on this machine or by a server. The caller closes it."""

    def lists(self, name: str) -> bool:
        """Whether it finds this input's rows itself, so that the driver must not."""

    def check(self, recipe: Recipe) -> str:
        """Refuse what can be refused without the model, and return the model's full name."""

    def start(self, observer: Observer) -> str:
        """Wait until the model is ready, and return its `system_fingerprint`."""

    def answer(self, work: Work) -> None:
        """Give `work` an outcome for every row or page, or have it resume one."""

    def close(self) -> None: ...


def identity_of(name: str) -> str:
    """Tells a rerun whether an input is the same: an s3:// URL, or a local table's digest."""
    if is_s3(name):
        return name
    with Path(name).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def describe_skipped(skipped: Skipped) -> str:
    kinds = "hidden, system or deleted files or folders"
    return f"Skipped {skipped.count:,} {kinds}, such as {skipped.example}"
