"""An output file, and the checks that stop a run from writing over other results."""

import fcntl
import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Self

from lensq.data.sinks.base import FileSink
from lensq.data.sinks.columns import Columns
from lensq.data.sinks.formats import sink_for
from lensq.protocol.answer_line import AnswerLine
from lensq.run.work import RunError

CHOICES = "name another output, or add --overwrite"


class OutputFile:
    """A `ResultSink` while it is open.

    A hidden note beside it holds a digest of the question, and its answers' fingerprints.
    """

    def __init__(
        self, path: Path, question: str, overwrite: bool, notify: Callable[[str], None]
    ) -> None:
        """`question` is all that must be equal for two runs to be the same, but for the model."""
        self.path, self.format = path, sink_for(path)
        self._digest = hashlib.sha256(ascii(question).encode()).hexdigest()
        self._overwrite, self._notify = overwrite, notify
        self._fingerprints = set[str]()

    def check(self, inputs: list[str] | None) -> None:
        """It may be replaced if all its answers will come again. `inputs` is None if not known."""
        path = self.path
        if path.is_dir() or not path.parent.is_dir():
            raise RunError(f"cannot write {path}: name a file in a folder that exists")
        if not (answered := set(self._answered())) or self._overwrite:
            return
        if self._read_note()[:1] != [self._digest]:
            raise RunError(
                f"{path} has answers to another prompt, model or run, "
                f"or from another version of lensq; {CHOICES}"
            )
        if inputs is not None and (lost := answered - set(map(self.format.stored_name, inputs))):
            raise RunError(f"{path} has an answer for {min(lost)}, not in this run; {CHOICES}")

    @contextmanager
    def open(self, columns: Columns, fingerprint: str | None = None) -> Iterator[Self]:
        """Lock the file. It is refused if it has answers with another `fingerprint`."""

        def replace() -> FileSink:
            file = stack.enter_context(self.path.open("wb"))
            self._write_note({fingerprint} if fingerprint else set())
            return stack.enter_context(closing(self.format(file, columns)))

        with self.path.open("a") as lock, ExitStack() as stack:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RunError(f"another run is writing {self.path}") from None
            is_other_model = fingerprint and self._read_note()[1:] != [fingerprint]
            if is_other_model and not self._overwrite and [*islice(self._answered(), 1)]:
                raise RunError(
                    f"{self.path} has answers from another model, dtype, quantization "
                    f"or version of lensq; {CHOICES}"
                )
            if self._has_content():
                self._notify(f"Replacing the earlier lines of {self.path}")
            self._sink = cache(replace)
            yield self
            self._sink()  # a run that ends with no lines still replaces the file

    def write(self, line: AnswerLine) -> None:
        """Replaces the file at the first line, so a run that fails sooner leaves it as it was."""
        sink = self._sink()
        if line.system_fingerprint and line.system_fingerprint not in self._fingerprints:
            self._fingerprints.add(line.system_fingerprint)
            self._write_note(self._fingerprints)
        sink.write(line)

    def _answered(self) -> Iterator[str]:
        if not self._has_content():
            return
        try:
            with self.path.open("rb") as file:
                yield from self.format.answered_in(file)
        except ValueError:  # `lensq run -o *.csv` must not write over a user's table
            message = f"{self.path} is not an earlier output; remove it or name another"
            raise RunError(message) from None

    def _has_content(self) -> bool:
        return self.path.is_file() and self.path.stat().st_size > 0

    def _read_note(self) -> list[str]:
        return note.read_text().split() if (note := note_path(self.path)).is_file() else []

    def _write_note(self, fingerprints: set[str]) -> None:
        if self.path.is_file() and not self.path.is_relative_to("/dev"):
            note_path(self.path).write_text(" ".join([self._digest, *sorted(fingerprints)]))


def note_path(output: Path) -> Path:
    return output.parent / f".{output.name}.lensq"
