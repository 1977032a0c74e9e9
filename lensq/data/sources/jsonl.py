"""The rows of a JSON Lines file."""

import io
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from lensq.data.sources.base import OpenFile
from lensq.protocol.batch import Skipped
from lensq.protocol.chat import ChatRequest
from lensq.protocol.errors import JobError, describe
from lensq.protocol.json_limits import check_values
from lensq.protocol.row import BatchRow

MAX_ROW_CHARACTERS = 64 * 2**20
MAX_ROWS = 50_000_000
_NOT_UTF8 = "the line is not UTF-8 text; save the file as UTF-8"


class _Named(BaseModel):
    custom_id: str = Field(min_length=1, max_length=4096)


class _Line(_Named):
    model_config = ConfigDict(extra="forbid")

    method: Literal["POST", "post"] = "POST"
    url: Literal["/v1/chat/completions"] = "/v1/chat/completions"
    body: ChatRequest | None = None
    image_url: str | None = None

    @model_validator(mode="after")
    def _asks_one_thing(self) -> Self:
        if (self.body is None) == (self.image_url is None):
            raise ValueError("a row needs either body or image_url")
        if self.body and (self.body.stream or self.body.webhook_url):
            raise ValueError("a row of a batch can have neither stream nor webhook_url")
        return self


class JsonlSource:
    def __init__(self, open_file: OpenFile, has_recipe: bool) -> None:
        self.skipped = Skipped(count=0, example=None)
        self._open, self._has_recipe = open_file, has_recipe

    def rows(self) -> Iterator[BatchRow]:
        with self._open() as file:
            yield from read_rows(file, self._has_recipe)


def read_rows(file: IO[bytes], has_recipe: bool) -> Iterator[BatchRow]:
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
            row = _row(number, line, has_recipe)
            if number == 1 and row.problem and row.problem.message == _NOT_UTF8:
                raise JobError("invalid_encoding", "the file is not UTF-8 text; save it as UTF-8")
            yield row


def _row(number: int, line: str, has_recipe: bool) -> BatchRow:
    try:
        check_values(line)
        given = _Line.model_validate_json(line)
    except JobError as error:
        return BatchRow(line=number).refused(error)
    except ValidationError as error:
        row, refusal = BatchRow(line=number), _explain(line, error.errors(include_input=False)[0])
        with suppress(ValidationError):
            row.custom_id = _Named.model_validate_json(line).custom_id
        return row.refused(refusal)
    row = BatchRow(line=number, custom_id=given.custom_id, body=given.body)
    if given.image_url is not None:
        if not has_recipe:
            return row.refused(
                JobError("invalid_request", "a row with an image_url needs a recipe")
            )
        row.image_url = given.image_url
    return row


def _explain(line: str, found: Any) -> JobError:
    if found["type"] == "string_unicode" or "\0" in line:
        return JobError("invalid_json_line", _NOT_UTF8)
    if not found["loc"] and found["type"] != "value_error":
        cause = found["msg"].replace(" at line 1 column", " at column")
        return JobError("invalid_json_line", f"each line must be one whole JSON object: {cause}")
    if found["loc"][:1] == ("body",) and len(found["loc"]) > 1:
        found["loc"] = found["loc"][1:]
    return describe(found)
