"""Where a run's lines go, and the care taken not to write over other results."""

import fcntl
import hashlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO

from lensq.cli.config import CommandError
from lensq.cli.progress import Progress, say
from lensq.data.sinks.columns import Columns
from lensq.data.sinks.formats import FileSink, sink_for
from lensq.protocol.answer_line import AnswerLine

CHOICES = "name another output, or add --overwrite"


class Lines:
    """The file is opened for the first line, so a run that gives none replaces nothing."""

    def __init__(
        self,
        open_file: Callable[[], tuple[IO[bytes], FileSink]],
        progress: Progress,
        on_new_fingerprint: Callable[[set[str]], None] = lambda _: None,
    ) -> None:
        self._open_file = open_file
        self._on_new_fingerprint = on_new_fingerprint
        self._progress, self._lock = progress, threading.Lock()
        self._opened: tuple[IO[bytes], FileSink] | None = None

    def begin(self) -> tuple[IO[bytes], FileSink]:
        if self._opened is None:
            self._opened = self._open_file()
        return self._opened

    def expect(self, rows: int) -> None:
        with self._lock:
            self._progress.expect(rows)

    def write(self, line: AnswerLine, resumed: bool) -> None:
        with self._lock:
            file, sink = self.begin()
            seen = self._progress.fingerprints
            if line.system_fingerprint and line.system_fingerprint not in seen:
                self._on_new_fingerprint({*seen, line.system_fingerprint})
            with self._progress.status.hidden(file):
                sink.write(line)
                file.flush()
            self._progress.count(line, resumed)


@dataclass(frozen=True)
class Output:
    """A hidden file beside it holds a digest of the question, and its answers' fingerprints."""

    path: Path | None  # None is standard output
    question: str  # all that must be the same for a run to count as the same, but for the model
    overwrite: bool

    @staticmethod
    def own_paths(path: Path) -> list[Path]:
        return [path, _note_of(path)]

    def check(self, inputs: list[str] | None) -> None:
        """It may be replaced if all its answers will come again. `inputs` is None if not known."""
        if (path := self.path) is None:
            return
        if path.is_dir() or not path.parent.is_dir():
            raise CommandError(f"cannot write {path}: name a file in a folder that exists")
        if (answered := set(self._answered(path))) and not self.overwrite:
            if _read_note(path)[:1] != [self._digest]:
                raise CommandError(
                    f"{path} has answers to another prompt, model or run, "
                    f"or from another version of lensq; {CHOICES}"
                )
            if inputs is not None and (lost := answered - set(map(self.sink.stored_name, inputs))):
                raise CommandError(
                    f"{path} has an answer for {min(lost)}, not in this run; {CHOICES}"
                )

    @contextmanager
    def open(
        self, progress: Progress, columns: Columns, fingerprint: str | None = None
    ) -> Iterator[Lines]:
        """Once the model is known: answers that have another `fingerprint` will not come again."""
        if (path := self.path) is None:
            yield Lines(
                lambda: (sys.stdout.buffer, self.sink(sys.stdout.buffer, columns)), progress
            )
            return

        def note(fingerprints: set[str]) -> None:
            if path.is_file() and not path.is_relative_to("/dev"):
                _note_of(path).write_text(" ".join([self._digest, *sorted(fingerprints)]))

        def replace() -> tuple[IO[bytes], FileSink]:
            file = stack.enter_context(path.open("wb"))
            note({fingerprint} if fingerprint else set())
            stack.callback((sink := self.sink(file, columns)).close)
            return file, sink

        with path.open("a") as lock, ExitStack() as stack:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CommandError(f"another run is writing {path}") from None
            is_other_model = fingerprint and _read_note(path)[1:] != [fingerprint]
            if is_other_model and not self.overwrite and [*islice(self._answered(path), 1)]:
                raise CommandError(
                    f"{path} has answers from another model, dtype, quantization "
                    f"or version of lensq; {CHOICES}"
                )
            if _has_content(path):
                say(f"Replacing the earlier lines of {path}")
            yield (lines := Lines(replace, progress, note))
            lines.begin()

    def _answered(self, path: Path) -> Iterator[str]:
        if not _has_content(path):
            return
        try:
            with path.open("rb") as file:
                yield from self.sink.answered_in(file)
        except ValueError:  # `lensq run -o *.csv` must not write over a user's table
            raise CommandError(
                f"{path} is not an earlier output; remove it or name another"
            ) from None

    @property
    def sink(self) -> type[FileSink]:
        return sink_for(self.path or "")

    @property
    def _digest(self) -> str:
        return hashlib.sha256(ascii(self.question).encode()).hexdigest()


def _note_of(path: Path) -> Path:
    return path.parent / f".{path.name}.lensq"


def _read_note(path: Path) -> list[str]:
    return _note_of(path).read_text().split() if _note_of(path).is_file() else []


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0
