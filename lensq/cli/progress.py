"""How far work is, on standard error: a bar in a terminal, and now and then a line in a log."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from lensq.protocol.answer_line import AnswerLine
from lensq.run.work import Observer

LINE_SECONDS = 10
LOW_COVERAGE, MANY_ROWS = 0.5, 0.2  # of the model's probability; of the rows that have labels
WHY_CUT_OFF: dict[str | None, str] = {
    "max_tokens": "at the limit on tokens; raise --max-tokens, or a row's own max_tokens",
    "repetition": "because the model was in a loop; try --repetition-penalty 1.1 or another prompt",
    "context": (
        "because the model's context or the KV cache was full, so --max-tokens would not help; "
        "try --detail low, --max-pixels or a larger LENSQ_KV_CACHE_BYTES"
    ),
}

console = Console(stderr=True, highlight=False, markup=False, emoji=False)


def say(text: str) -> None:
    console.print(text, soft_wrap=True)


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class StatusLine:
    """`describe` returns the number done, the total, and the text to show."""

    def __init__(self, describe: Callable[[], tuple[int, int, str]], quiet: bool = False) -> None:
        self._describe, self._quiet, self._said = describe, quiet, time.monotonic()
        self._live = Live(
            console=console, get_renderable=self._bar, transient=True, redirect_stdout=False
        )

    def __enter__(self) -> Self:
        self._said = time.monotonic()
        if console.is_terminal and not self._quiet:
            self._live.start(refresh=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def update(self) -> None:
        now = time.monotonic()
        if now - self._said >= LINE_SECONDS and not (console.is_terminal or self._quiet):
            self._said = now
            say(self._describe()[2])

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Take the bar off the screen while something else is written there."""
        if was_shown := self._live.is_started:
            self._live.stop()
        yield
        if was_shown:
            self._live.start(refresh=True)

    def _bar(self) -> Table:
        done, total, words = self._describe()
        bar = Table.grid(padding=(0, 1))
        bar.add_row(ProgressBar(total or None, done, width=20), words)
        return bar


class Progress(Observer):
    """Counts a run's lines, shows how far it is, and sums it up."""

    def __init__(self, shares_screen: bool = False, quiet: bool = False) -> None:
        """With `shares_screen`, the lines go to standard output, which may be the terminal."""
        self.done = self.failed = self._total = self._resumed = 0
        self._prompt_tokens = self._answer_tokens = self._labelled = self._low_coverage = 0
        self._fingerprints, self._unit = set[str](), "files"
        self._cut_off = Counter[str | None]()  # by length_reason
        self._started = self._counted = time.monotonic()
        self._first_error: AnswerLine | None = None
        self._status = StatusLine(self._describe, quiet)
        self._hides_bar = shares_screen and sys.stdout.isatty()

    def notify(self, message: str) -> None:
        say(message)

    @contextmanager
    def answering(self) -> Iterator[None]:
        self.start_clock()
        try:
            with self._status:
                yield
        finally:
            rest = "" if self.done == self._total else "; run the same command again to resume"
            say(f"{self._counts()} in {duration(time.monotonic() - self._started)}{rest}")
            if (line := self._first_error) and line.error:
                name = f"line {line.line}" if line.input is None else repr(line.input)
                say(f"The first to fail was {name}: {line.error.message}")
            self.warn()

    def writing(self) -> AbstractContextManager[object]:
        return self._status.hidden() if self._hides_bar else nullcontext()

    def warn(self) -> None:
        """Say what makes the answers doubtful, if anything does."""
        for reason, rows in self._cut_off.most_common():
            if reason in WHY_CUT_OFF:
                say(f"{rows:,} cut off {WHY_CUT_OFF[reason]}")
        if self._low_coverage and self._low_coverage / self._labelled >= MANY_ROWS:
            say(
                f"label_coverage is below {LOW_COVERAGE} on {self._low_coverage:,} of "
                f"{self._labelled:,} rows: the labels may not fit the question or the pictures"
            )
        if len(self._fingerprints) > 1:
            say(
                "The server's workers changed during the run or differ from each other, so the "
                f"answers mix {len(self._fingerprints)} models, dtypes or quantizations. "
                "Once they all agree, run it again with --overwrite"
            )

    def start_clock(self) -> None:
        """The clock restarts only before the first answer, so that the rate excludes waiting."""
        if not self.rate():
            self._started = self._counted = time.monotonic()

    def expect(self, rows: int) -> None:
        self._total += rows

    def count(self, line: AnswerLine, resumed: bool) -> None:
        if line.page or line.line:
            self._unit = "rows"
        if line.usage:
            self._prompt_tokens += line.usage.prompt_tokens
            self._answer_tokens += line.usage.completion_tokens
        if line.error:
            self.failed += 1
            self._first_error = self._first_error or line
        self.done += 1
        if line.length_reason or line.finish_reason == "length":
            self._cut_off[line.length_reason] += 1
        if line.label_coverage is not None:
            self._labelled += 1
            self._low_coverage += line.label_coverage < LOW_COVERAGE
        if line.system_fingerprint:
            self._fingerprints.add(line.system_fingerprint)
        self._resumed += resumed
        self._counted = time.monotonic()
        self._status.update()

    def rate(self) -> float:
        """Counts only the rows that the model answered, since the others take no time."""
        answered = self.done - self._resumed - self.failed
        return answered / (self._counted - self._started) if answered else 0

    def estimate(self, tried: int, total: int) -> str:
        """Scale a sample up. `tried` and `total` count inputs, which may have many pages each."""
        scale, answered = total / tried, self.done - self.failed
        if not answered:
            return "No estimate: nothing in the sample was answered"
        parts = [f"{_rough(self.done * scale)} rows"] if self.done > tried else []
        parts += [f"{_rough(self._prompt_tokens * scale)} prompt tokens"]
        parts += [f"{_rough(self._answer_tokens * scale)} answer tokens"]
        parts += [f"{_rough(self.failed * scale)} failed"] if self.failed else []
        if rate := self.rate():
            needed = f"about {duration(answered * scale / rate)}, besides loading the model"
        else:
            needed = "unknown, since an earlier run had answered these; try a larger --sample"
        return (
            f"All {total:,}, going by these {tried:,}: about {', '.join(parts)}\nTime: {needed}\n"
            "Run it without --sample for the whole; these answers will be used again"
        )

    def _describe(self) -> tuple[int, int, str]:
        if rate := self.rate():
            left = (self._total - self.done) / rate - (time.monotonic() - self._counted)
            clock = f"{duration(max(0, left))} left"
        else:
            clock = f"{duration(time.monotonic() - self._started)} so far"
        return self.done, self._total, f"{self._counts()}, {clock}"

    def _counts(self) -> str:
        parts = [f"{self.done:,}/{self._total:,} {self._unit}"]
        parts += [f"{self._resumed:,} from an earlier run"] if self._resumed else []
        parts += [f"{self.failed:,} failed"] if self.failed else []
        parts += [f"{self._cut_off.total():,} cut off"] if self._cut_off else []
        parts += [f"{rate:.3g} {self._unit}/s"] if (rate := self.rate()) else []
        return ", ".join(parts)


def _rough(number: float) -> str:
    return f"{round(float(f'{number:.2g}')):,}"
