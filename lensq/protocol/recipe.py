"""What to ask of every file."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from lensq.protocol.answer_forms import Labels, Schema
from lensq.protocol.chat import (
    ChatRequest,
    Detail,
    MaxPixels,
    RepetitionPenalty,
    TemplateKwargs,
    WebhookUrl,
)
from lensq.protocol.completion import absent
from lensq.protocol.errors import JobError, describe
from lensq.protocol.format_hint import schema_hint, with_hint

DEFAULT_PROMPT = "Describe this image."
RECIPE_NAME, RECIPE_ERROR_NAME = "lensq.json", "lensq.error.json"
MAX_RECIPE_BYTES = 2**20

S3Url = Annotated[str, Field(pattern=r"^s3://[^/]+", max_length=1100)]
# A recipe's JSON is hashed to recognise a repeated call, so an option not given is left out.
_IF_GIVEN = Field(exclude_if=absent)
_PASSED_ON = {
    *("max_tokens", "max_pixels", "labels", "format_hint", "skip_special_tokens"),
    *("chat_template_kwargs", "repetition_penalty"),
}


class Recipe(BaseModel):
    model_config = ConfigDict(extra="forbid", serialize_by_alias=True)

    prompt: str = Field(default=DEFAULT_PROMPT, max_length=MAX_RECIPE_BYTES)
    detail: Detail = "auto"
    max_tokens: int | None = Field(default=None, ge=1)
    max_pixels: MaxPixels = None
    schema_: Schema | None = Field(default=None, alias="schema")
    labels: Labels | None = None
    model: str | None = None
    output: S3Url | None = None
    webhook_url: WebhookUrl = None
    format_hint: Annotated[bool | None, _IF_GIVEN] = None
    skip_special_tokens: Annotated[bool | None, _IF_GIVEN] = None
    chat_template_kwargs: Annotated[TemplateKwargs | None, _IF_GIVEN] = None
    repetition_penalty: Annotated[RepetitionPenalty, _IF_GIVEN] = None

    @classmethod
    def read(cls, data: bytes) -> Self:
        """Raises `JobError`."""
        try:
            return cls.model_validate_json(json_text(data))
        except ValidationError as error:
            raise describe(error.errors(include_input=False)[0]) from error

    @field_validator("schema_", mode="before")
    @classmethod
    def _take_off_openais_wrappers(cls, given: Any) -> Any:
        """A whole `response_format` is itself a valid schema, but one that allows anything."""
        for wrapper in ("response_format", "json_schema", "schema"):
            if isinstance(given, dict) and isinstance(given.get(wrapper), dict):
                given = given[wrapper]
        return given

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        if self.labels and self.schema_ is not None:
            raise ValueError("labels cannot be combined with a schema")
        if self.labels and self.repetition_penalty not in (None, 1):
            raise ValueError("labels cannot be combined with repetition_penalty")
        return self

    @property
    def wants_json(self) -> bool:
        return self.schema_ is not None

    @property
    def question(self) -> str:
        """All that an answer depends on, besides the file and the model."""
        return self.model_dump_json(exclude_none=True, exclude={"model", "output", "webhook_url"})

    def request(self, url: str) -> ChatRequest:
        prompt, asked = self.prompt, self.model_dump(include=_PASSED_ON)
        if self.schema_ is not None:
            form = {"type": "json_schema", "json_schema": {"schema": self.schema_}}
            asked["response_format"] = form
            # A chat request lists its fields only if they are described; a recipe always does.
            if self.format_hint is not False and not (hint := schema_hint(self.schema_)).described:
                prompt = with_hint(prompt, hint.text)
        content = [
            {"type": "image_url", "image_url": {"url": url, "detail": self.detail}},
            {"type": "text", "text": prompt},
        ]
        return ChatRequest.model_validate(
            {"messages": [{"role": "user", "content": content}], **asked}
        )


def json_text(data: bytes) -> str:
    """Of a recipe or a schema. Raises `JobError`."""
    if len(data) > MAX_RECIPE_BYTES:
        raise JobError("invalid_request", f"it may have {MAX_RECIPE_BYTES // 2**20} MiB at most")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise JobError("invalid_request", "it is not UTF-8 text; save it as UTF-8") from error
