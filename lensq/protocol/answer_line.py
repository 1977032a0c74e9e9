"""What `lensq run` and a recipe's output folder hold for one input, or one page of it."""

import json
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import from_json

from lensq.protocol.completion import ChatCompletion, Usage, absent
from lensq.protocol.errors import Problem

Outcome = ChatCompletion | Problem
UNFINISHED_JSON = "unfinished_json"
_CUT_OFF: dict[str | None, str] = {
    "max_tokens": "the answer reached max_tokens before its JSON closed; raise max_tokens",
    "context": "the context had no room left before the JSON closed; send fewer or smaller images",
    "repetition": "the model kept repeating itself, and never closed its JSON",
}
_REASONS = {message: reason for reason, message in _CUT_OFF.items()}


class AnswerLine(BaseModel):
    model_config = ConfigDict(serialize_by_alias=True)

    input: str | None  # None for a row so broken that it has no name
    text: str | None = None
    error: Problem | None = None
    finish_reason: str | None = None
    page: int | None = Field(default=None, exclude_if=absent)
    line: int | None = Field(default=None, exclude_if=absent)
    json_: Any = Field(default=None, serialization_alias="json", exclude_if=absent)
    labels: dict[str, float] | None = Field(default=None, exclude_if=absent)
    label_coverage: float | None = Field(default=None, exclude_if=absent)
    reasoning_content: str | None = Field(default=None, exclude_if=absent)
    length_reason: str | None = Field(default=None, exclude_if=absent)
    system_fingerprint: str | None = Field(default=None, exclude_if=absent)
    response: ChatCompletion | None = Field(default=None, exclude_if=absent)
    pages: list[AnswerLine] | None = Field(default=None, exclude_if=absent)
    usage: Usage | None = Field(default=None, exclude=True)
    version: str | None = Field(default=None, exclude=True)  # of the S3 object that was answered

    @classmethod
    def of(
        cls,
        name: str | None,
        page: int | None,
        outcome: Outcome,
        is_json: bool,
        line: int | None = None,
    ) -> Self:
        """A table's row gives its `line`, and then also holds the whole completion."""
        if isinstance(outcome, Problem):
            reason = _REASONS.get(outcome.message)
            return cls(input=name, page=page, line=line, error=outcome, length_reason=reason)
        choice = outcome.choices[0]
        return cls(
            input=name,
            page=page,
            line=line,
            response=None if line is None else outcome,
            text=choice.message.content,
            finish_reason=choice.finish_reason,
            json_=json.loads(choice.message.content) if is_json else None,
            labels=choice.labels,
            label_coverage=choice.label_coverage,
            reasoning_content=choice.message.reasoning_content,
            length_reason=choice.length_reason,
            usage=outcome.usage,
            system_fingerprint=outcome.system_fingerprint,
        )

    @classmethod
    def of_document(cls, pages: list[AnswerLine]) -> AnswerLine:
        """One page stands for itself. Several give their texts joined, or the first error."""
        if len(pages) == 1:
            return pages[0]
        whole = cls(input=pages[0].input, pages=sorted(pages, key=lambda line: line.page or 0))
        assert whole.pages
        whole.error = next((line.error for line in whole.pages if line.error), None)
        whole.length_reason = next((x.length_reason for x in whole.pages if x.length_reason), None)
        if not whole.error:
            whole.text = "\n\n".join(line.text or "" for line in whole.pages)
            cut_off = any(line.finish_reason == "length" for line in pages)
            whole.finish_reason = "length" if cut_off else "stop"
        return whole

    def dumps(self) -> str:
        """In ASCII, so that no reader takes a character of the text for the end of a line."""
        return json.dumps(self.model_dump())


def require_whole_json(completion: ChatCompletion) -> Outcome:
    """Nobody reads a million answers, so one that a program could not read is an error."""
    for choice in completion.choices:
        if choice.finish_reason == "length":
            return Problem(code=UNFINISHED_JSON, message=_CUT_OFF[choice.length_reason])
        try:
            json.dumps(from_json(choice.message.content), allow_nan=False)
        except ValueError as error:
            return Problem(
                code=UNFINISHED_JSON, message=f"programs could not read the JSON: {error}"
            )
    return completion
