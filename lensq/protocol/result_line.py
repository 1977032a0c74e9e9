"""The lines of a batch's output file and error file, as OpenAI writes them."""

import hashlib
import operator

from pydantic import BaseModel, Field

from lensq.protocol.answer_line import AnswerLine, Outcome
from lensq.protocol.completion import ChatCompletion, absent
from lensq.protocol.errors import ErrorBody, JobError, Problem
from lensq.protocol.recipe import Recipe
from lensq.protocol.row import BatchRow

CANCELLED, EXPIRED = "batch_cancelled", "batch_expired"
# Causes that no single request could have had, so that there is no response to show.
_NO_RESPONSE = {CANCELLED, EXPIRED, "invalid_json_line", "duplicate_custom_id"}


class Response(BaseModel):
    status_code: int
    request_id: str
    body: ChatCompletion | ErrorBody


class ResultLine(BaseModel):
    id: str
    custom_id: str | None
    response: Response | None = None
    error: Problem | None = None
    line: int
    chunk: int  # with `line`, it finds the row
    page: int | None = Field(default=None, exclude_if=absent)
    input: str | None = Field(default=None, exclude_if=absent)  # `custom_id` less the page
    is_json: bool = Field(default=False, exclude_if=operator.not_)  # its answer follows a schema

    @property
    def name(self) -> str | None:
        return self.input or self.custom_id

    def as_answer(self, with_line: bool = False) -> AnswerLine:
        """A row with no name always gives its line, since only that says which row it is."""
        line = self.line if with_line or self.name is None else None
        return AnswerLine.of(self.name, self.page, self.outcome, self.is_json, line)

    @property
    def outcome(self) -> Outcome:
        if not self.response:
            assert self.error
            return self.error
        if isinstance(body := self.response.body, ErrorBody):
            return JobError.of(body.error).problem
        return body


def row_id(full_id: str, line: int, page: int | None) -> str:
    return f"batch_req_{hashlib.sha256(f'{full_id} {line} {page}'.encode()).hexdigest()[:32]}"


def write_line(
    full_id: str,
    chunk: int,
    row: BatchRow,
    recipe: Recipe | None,
    page: int | None,
    outcome: Outcome,
) -> bytes:
    result = ResultLine(
        id=row_id(full_id, row.line, page), custom_id=row.custom_id, line=row.line, chunk=chunk
    )
    if page:
        result.custom_id, result.input = f"{row.custom_id}#page={page}", row.custom_id
        result.page = page
    if isinstance(outcome, ChatCompletion):
        result.response = Response(status_code=200, request_id=result.id, body=outcome)
        result.is_json = row.body.wants_json if row.body else bool(recipe and recipe.wants_json)
    elif outcome.code in _NO_RESPONSE:
        result.error = outcome
    else:
        body = ErrorBody.of(error := JobError.of(outcome))
        result.response = Response(status_code=error.status, request_id=result.id, body=body)
    # In ASCII, so that no reader takes a character of the text for the end of a line.
    return result.model_dump_json(ensure_ascii=True).encode() + b"\n"
