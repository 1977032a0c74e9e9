"""Results as CSV that is safe to open: no answer or file name becomes a spreadsheet formula."""

import codecs
import csv
import io
import json
from collections.abc import Iterator
from typing import IO

from lensq.data.sinks.base import FileSink
from lensq.data.sinks.columns import Columns, object_in
from lensq.protocol.answer_line import AnswerLine

ENCODING = "utf-8-sig"  # Excel reads UTF-8 only after a byte order mark
FIRST, OUTCOME = ["input", "page"], ["text", "finish_reason", "error"]
LAST = ["length_reason", "reasoning_content", "label_coverage"]  # the third only with labels
FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


class CsvSink(FileSink):
    needs_columns = True

    def __init__(self, file: IO[bytes], columns: Columns) -> None:
        super().__init__(file, columns)
        self._writer = csv.writer(codecs.getwriter(ENCODING)(file, "backslashreplace"))
        self._last = LAST if columns.labels else LAST[:-1]
        own = FIRST + OUTCOME + self._last
        names = [f"json.{x}" if x in own else x for x in columns.fields]
        names += [f"labels.{x}" for x in columns.labels]
        self._writer.writerow(map(_cell, FIRST + names + OUTCOME + self._last))

    def write(self, line: AnswerLine) -> None:
        error = line.error and f"{line.error.code}: {line.error.message}"
        fields = [*map(object_in(line).get, self._columns.fields)]
        fields += map((line.labels or {}).get, self._columns.labels)
        row = [line.input, line.page, *fields, line.text, line.finish_reason, error]
        self._writer.writerow(map(_cell, row + [getattr(line, name) for name in self._last]))
        self._file.flush()

    @staticmethod
    def answered_in(file: IO[bytes]) -> Iterator[str]:
        csv.field_size_limit(2**30)
        try:
            with io.TextIOWrapper(file, ENCODING, newline="") as text:
                rows = csv.reader(text)
                error = (names := next(rows, [])).index("error")
                own = names[: len(FIRST)] + names[error + 1 - len(OUTCOME) :]
                if own not in [FIRST + OUTCOME + last for last in ([], LAST[:-1], LAST)]:
                    raise ValueError("the columns are not those of results")
                yield from (row[0] for row in rows if len(row) == len(names) and not row[error])
        except csv.Error as error:
            raise ValueError from error

    @staticmethod
    def stored_name(name: str) -> str:
        return _cell(name).encode(errors="backslashreplace").decode()


def _cell(value: object) -> str:
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    is_formula = value.lstrip().startswith(FORMULA_STARTS) or value.startswith(("\t", "\r"))
    return f"'{value}" if is_formula else value
