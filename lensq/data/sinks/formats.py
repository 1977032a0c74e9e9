"""The output file formats, chosen by the suffix of the file's name."""

from collections.abc import Iterator
from pathlib import PurePath
from typing import IO, ClassVar, Protocol

from lensq.data.sinks.base import ResultSink
from lensq.data.sinks.columns import Columns
from lensq.data.sinks.csv import CsvSink
from lensq.data.sinks.jsonl import JsonlSink


class FileSink(ResultSink, Protocol):
    """A sink that writes one file, and can read it back to protect it from being replaced."""

    needs_columns: ClassVar[bool]  # whether all columns must be known before the first line

    def __init__(self, file: IO[bytes], columns: Columns) -> None: ...

    @staticmethod
    def answered_in(file: IO[bytes]) -> Iterator[str]:
        """The input of each row that has an answer. Raises `ValueError` for a foreign file."""

    @staticmethod
    def stored_name(name: str) -> str:
        """An input's name as `answered_in` gives it back."""


SINKS: dict[str, type[FileSink]] = {
    "": JsonlSink,  # such as /dev/stdout
    ".jsonl": JsonlSink,
    ".ndjson": JsonlSink,
    ".csv": CsvSink,
}


def sink_for(name: str | PurePath) -> type[FileSink]:
    """Raises `ValueError` if no format has this name's suffix."""
    if (suffix := PurePath(name).suffix).lower() not in SINKS:
        raise ValueError(f"lensq does not write {suffix}; name a .jsonl or a .csv")
    return SINKS[suffix.lower()]
