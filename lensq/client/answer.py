"""What the model said of one image, or of one page."""

from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import BaseModel

from lensq.protocol.answer_line import AnswerLine
from lensq.protocol.completion import ChatCompletion
from lensq.protocol.errors import Problem

SchemaLike = dict[str, Any] | type[BaseModel]


@dataclass(frozen=True)
class Answer:
    """A failed row has an `error` in place of a `text`."""

    input: str | None
    page: int | None
    text: str | None
    error: Problem | None
    finish_reason: str | None
    json: Any
    labels: dict[str, float] | None
    response: ChatCompletion | None = field(repr=False)
    schema: SchemaLike | None = field(repr=False)
    label_coverage: float | None = None
    reasoning_content: str | None = None
    length_reason: str | None = None
    system_fingerprint: str | None = None

    @classmethod
    def of(cls, line: AnswerLine, outcome: object, schema: SchemaLike | None) -> Self:
        shared = {name: x for name, x in line if name in cls.__dataclass_fields__}
        shared["response"] = outcome if isinstance(outcome, ChatCompletion) else None
        return cls(**shared, json=line.json_, schema=schema)

    @property
    def parsed(self) -> Any:
        """An instance of the pydantic model that was the schema; None for a failed row."""
        if not isinstance(self.schema, type):
            raise TypeError("`parsed` needs a pydantic model as the schema; use `json`")
        return None if self.text is None else self.schema.model_validate_json(self.text)
