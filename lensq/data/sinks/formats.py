"""The output file formats, chosen by the suffix of the file's name."""

from pathlib import PurePath

from lensq.data.sinks.base import FileSink
from lensq.data.sinks.csv import CsvSink
from lensq.data.sinks.jsonl import JsonlSink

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
