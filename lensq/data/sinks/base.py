"""The interface that every destination for results implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import IO, ClassVar, Protocol

from lensq.data.sinks.columns import Columns
from lensq.protocol.answer_line import AnswerLine


class ResultSink(Protocol):
    def write(self, line: AnswerLine) -> None:
        """Lines come in any order, from one thread at a time."""


class FileSink(ABC):
    """A sink that writes one file, and can read it back to protect it from being replaced."""

    needs_columns: ClassVar[bool] = False  # whether all must be known before the first line

    def __init__(self, file: IO[bytes], columns: Columns) -> None:
        self._file, self._columns = file, columns

    @abstractmethod
    def write(self, line: AnswerLine) -> None: ...

    def close(self) -> None:
        """Write whatever is still buffered. The file stays open."""
        self._file.flush()

    @staticmethod
    @abstractmethod
    def answered_in(file: IO[bytes]) -> Iterator[str]:
        """The input of each row that has an answer. Raises `ValueError` for a foreign file."""

    @staticmethod
    def stored_name(name: str) -> str:
        """An input's name as `answered_in` gives it back."""
        return name
