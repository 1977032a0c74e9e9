"""Logs, as text or as JSON. They name jobs, and never quote them."""

import json
import logging
import re
import traceback
from datetime import UTC, datetime
from typing import Any

# The text of any other error may quote a prompt, as those of pydantic and of a failed lookup do.
_QUOTES_NO_JOB = (OSError, MemoryError, RuntimeError, ImportError)
_FULL_ID = re.compile(r"(?P<tenant>[\w.-]+)/(?P<job>(?:job|batch)_[0-9a-f]{32})")


class _Text(logging.Formatter):
    def formatException(self, info: Any) -> str:
        kind, error, frames = info
        said = f": {error}" if isinstance(error, _QUOTES_NO_JOB) else ""
        return f"{''.join(traceback.format_tb(frames))}{kind.__name__}{said}"


class _Json(_Text):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "message": (message := record.getMessage()),
        }
        if full_id := _FULL_ID.search(message):
            line |= full_id.groupdict()
        if record.exc_info:
            line["error"] = self.formatException(record.exc_info)
        return json.dumps(line)


def start_logging(form: str) -> None:
    """JSON is for machines, so it also has a line for each job that ends."""
    handler, is_json = logging.StreamHandler(), form == "json"
    text = _Text("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")
    handler.setFormatter(_Json() if is_json else text)
    logging.basicConfig(handlers=[handler])
    logging.getLogger("lensq").setLevel(logging.DEBUG if is_json else logging.INFO)
    logging.getLogger("urllib3").setLevel(logging.ERROR)  # its warnings quote signed URLs
