"""How far work is, on standard error: a bar in a terminal, and now and then a line in a log."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import IO, Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from lensq.protocol.answer_line import AnswerLine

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


def say_skipped(count: int, example: str | None) -> None:
    say(f"Skipped {count:,} hidden, system or deleted files or folders, such as {example}")


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class StatusLine:
    """`standing` gives what is done, the total, and words for both."""

    def __init__(self, standing: Callable[[], tuple[int, int, str]], quiet: bool = False) -> None:
        self._standing, self._quiet, self._said = standing, quiet, time.monotonic()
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
            say(self._standing()[2])

    @contextmanager
    def hidden(self, file: IO[bytes]) -> Iterator[None]:
        """Take the bar away while `file` is written, if they share the screen."""
        if shared := self._live.is_started and file.isatty():
            self._live.stop()
        yield
        if shared:
            self._live.start(refresh=True)

    def _bar(self) -> Table:
        done, total, words = self._standing()
        bar = Table.grid(padding=(0, 1))
        bar.add_row(ProgressBar(total or None, done, width=20), words)
        return bar


class Progress:
    """Counts a run's lines."""

    def __init__(self, total: int, quiet: bool = False) -> None:
        self.done = self.failed = self.prompt_tokens = self.answer_tokens = 0
        self.fingerprints = set[str]()
        self._total, self._resumed, self._unit = total, 0, "files"
        self._cut_off = Counter[str | None]()  # by length_reason
        self._labelled = self._low_coverage = 0
        self._started = self._counted = time.monotonic()
        self._first_error: AnswerLine | None = None
        self.status = StatusLine(self._standing, quiet)

    def __enter__(self) -> Self:
        self.start_clock()
        self.status.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self.status.__exit__()
        rest = "" if self.done == self._total else "; run the same command again to resume"
        say(f"{self._counts()} in {duration(time.monotonic() - self._started)}{rest}")
        if (line := self._first_error) and line.error:
            name = f"line {line.line}" if line.input is None else repr(line.input)
            say(f"The first to fail was {name}: {line.error.message}")
        self.warn()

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
        if len(self.fingerprints) > 1:
            say(
                "The server's workers changed during the run or differ from each other, so the "
                f"answers mix {len(self.fingerprints)} models, dtypes or quantizations. "
                "Once they all agree, run it again with --overwrite"
            )

    def start_clock(self) -> None:
        """Until the first answer it may be started anew, so that waiting is no part of the rate."""
        if not self.rate():
            self._started = self._counted = time.monotonic()

    def expect(self, rows: int) -> None:
        self._total += rows

    def count(self, line: AnswerLine, resumed: bool) -> None:
        if line.page or line.line:
            self._unit = "rows"
        if line.usage:
            self.prompt_tokens += line.usage.prompt_tokens
            self.answer_tokens += line.usage.completion_tokens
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
            self.fingerprints.add(line.system_fingerprint)
        self._resumed += resumed
        self._counted = time.monotonic()
        self.status.update()

    def rate(self) -> float:
        """Of rows that the model answered; the others take no time."""
        answered = self.done - self._resumed - self.failed
        return answered / (self._counted - self._started) if answered else 0

    def _standing(self) -> tuple[int, int, str]:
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
