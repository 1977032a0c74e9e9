"""Results as JSON Lines."""

import json
from collections.abc import Iterator
from typing import IO

from lensq.data.sinks.base import FileSink
from lensq.protocol.answer_line import AnswerLine

FIRST_FIELDS = ["input", "text", "error", "finish_reason"]


class JsonlSink(FileSink):
    def write(self, line: AnswerLine) -> None:
        self._file.write(f"{line.dumps()}\n".encode())
        self._file.flush()

    @staticmethod
    def answered_in(file: IO[bytes]) -> Iterator[str]:
        for text in (data.decode("utf-8-sig") for data in file):
            if not text.endswith("\n") and text.startswith('{"input": '):  # a kill cut it short
                return
            line = json.loads(text)
            if not isinstance(line, dict) or list(line)[: len(FIRST_FIELDS)] != FIRST_FIELDS:
                raise ValueError("a line is not a result")
            if not line["error"]:
                yield line["input"]
