"""The rows of a JSON Lines file."""

import io
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from lensq.protocol.errors import JobError, describe
from lensq.protocol.json_limits import check_values
from lensq.protocol.row import BatchRow, InputRow, NamedRow

MAX_ROW_CHARACTERS = 64 * 2**20
_NOT_UTF8 = "the line is not UTF-8 text; save the file as UTF-8"


def read_jsonl(file: IO[bytes]) -> Iterator[BatchRow]:
    """One for each line that is not blank. Only CR and LF end a line.

    Raises `JobError` if the first line is not UTF-8, since then the line ends are in doubt too.
    """
    text, number = io.TextIOWrapper(file, "utf-8", errors="surrogateescape"), 0
    while line := text.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
            while line and not line.endswith("\n"):
                line = text.readline(2**20)
            message = f"a row may have {MAX_ROW_CHARACTERS // 2**20} MiB at most"
            yield BatchRow(line=number).refused(JobError("request_too_large", message))
        elif line := line.strip("\ufeff \t\n"):  # files that were joined have a mark at each start
            row = _row(number, line)
            if number == 1 and row.problem and row.problem.message == _NOT_UTF8:
                raise JobError("invalid_encoding", "the file is not UTF-8 text; save it as UTF-8")
            yield row


def _row(number: int, line: str) -> BatchRow:
    try:
        check_values(line)
        return InputRow.model_validate_json(line).numbered(number)
    except JobError as error:
        return BatchRow(line=number).refused(error)
    except ValidationError as error:
        row, refusal = BatchRow(line=number), _explain(line, error.errors(include_input=False)[0])
        with suppress(ValidationError):
            row.custom_id = NamedRow.model_validate_json(line).custom_id
        return row.refused(refusal)


def _explain(line: str, found: ErrorDetails) -> JobError:
    if found["type"] == "string_unicode" or "\0" in line:
        return JobError("invalid_json_line", _NOT_UTF8)
    if not found["loc"] and found["type"] != "value_error":
        cause = found["msg"].replace(" at line 1 column", " at column")
        return JobError("invalid_json_line", f"each line must be one whole JSON object: {cause}")
    if found["loc"][:1] == ("body",) and len(found["loc"]) > 1:
        found["loc"] = found["loc"][1:]
    return describe(found)
