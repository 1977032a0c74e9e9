"""What a job asks: an OpenAI chat request. Each parameter is honoured or refused by name."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    field_validator,
    model_validator,
)
from pydantic_core import to_json

from lensq.protocol.answer_forms import Labels, Schema

MAX_MESSAGES, MAX_PARTS, MAX_IMAGES = 2048, 2048, 1000
MAX_TEMPLATE_KWARGS_BYTES = 16 * 1024
PREDICTION_CHARACTERS = 64_000  # no more is tokenized


def _as_integer(given: Any) -> Any:
    """JSON has one kind of number, and pandas writes 40 as 40.0."""
    return int(given) if isinstance(given, float) and given.is_integer() else given


def _small(kwargs: dict[str, JsonValue]) -> dict[str, JsonValue]:
    if len(to_json(kwargs)) > MAX_TEMPLATE_KWARGS_BYTES:
        raise ValueError(f"it may have {MAX_TEMPLATE_KWARGS_BYTES // 1024} KiB at most")
    return kwargs


_WHOLE = BeforeValidator(_as_integer)

Detail = Literal["low", "auto", "high"]
MaxTokens = Annotated[int | None, Field(ge=1), _WHOLE]
MaxPixels = Annotated[int | None, Field(ge=1, le=2**31), _WHOLE]
RepetitionPenalty = Annotated[float | None, Field(ge=0.1, le=10)]
TemplateKwargs = Annotated[dict[str, JsonValue], AfterValidator(_small)]
WebhookUrl = Annotated[str | None, Field(max_length=2048)]
Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=16),
]

LogitBias = Annotated[
    dict[
        Annotated[str, Field(pattern="^(0|[1-9][0-9]{0,8})$")],
        Annotated[float, Field(ge=-100, le=100)],
    ],
    Field(max_length=1024),
]

# What clients send for features that lensq lacks, each with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "response_format": ({"type": "text"},),
    "store": (False,),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "include_obfuscation": (False,),
    "functions": ([],),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (False, True),
    "tool_calls": ([],),
    "annotations": ([],),
    "refusal": ("",),
    "reasoning_content": ("",),
    "chat_template_kwargs": ({},),
}
_OFF = {"top_p": (1,), "top_k": (0, -1), "min_p": (0,), "repetition_penalty": (1,)}
_NOT_WITH_JSON = ("stop", "ignore_eos")
_NOT_WITH_LABELS = (
    *_NOT_WITH_JSON,
    *("response_format", "n", "top_p", "top_k", "min_p", "logprobs", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)


class _Shape(BaseModel):
    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, strict=True, serialize_by_alias=True
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if None not in given.values() and _NEUTRAL.keys().isdisjoint(given):
            return given
        return {
            name: x
            for name, x in given.items()
            if x is not None and x not in _NEUTRAL.get(name, ())
        }


class TextPart(_Shape):
    type: Literal["text"]
    text: str


class ImageUrl(_Shape):
    url: str
    detail: Detail = "auto"


class ImageUrlPart(_Shape):
    type: Literal["image_url"]
    image_url: ImageUrl
    max_pixels: MaxPixels = None


class FileRef(_Shape):
    file_id: str | None = None
    file_data: str | None = None  # a data URL, or bare base64
    filename: str | None = None  # files are known by their content

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.file_id is None) == (self.file_data is None):
            raise ValueError("a file needs either file_id or file_data")
        return self


class FilePart(_Shape):
    """OpenAI's other spelling of an image or a document."""

    type: Literal["file"]
    file: FileRef

    def as_image(self) -> ImageUrlPart:
        data = self.file.file_data or ""
        url = self.file.file_id or (data if "," in data else f"data:;base64,{data}")
        return ImageUrlPart(type="image_url", image_url=ImageUrl(url=url))


class ChatMessage(_Shape):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[Annotated[TextPart | ImageUrlPart, Field(discriminator="type")]] = Field(
        min_length=1, max_length=MAX_PARTS, fail_fast=True
    )
    reasoning_content: str | None = None  # of an earlier answer; most templates leave it out
    parsed: Any = Field(default=None, exclude=True)  # the SDK's copy of `content`, after `.parse()`

    @field_validator("content", mode="before", json_schema_input_type=str | list[Any])
    @classmethod
    def _parts_are_texts_and_images(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return [{"type": "text", "text": content}] if isinstance(content, str) else content
        return [
            FilePart.model_validate(part).as_image()
            if isinstance(part, dict) and part.get("type") == "file"
            else part
            for part in content
        ]


class JsonSchema(_Shape):
    name: str | None = Field(default=None, max_length=512)
    description: str | None = Field(default=None, max_length=2**16)
    schema_: Schema = Field(alias="schema")
    strict: bool = False  # a schema is enforced either way


class ResponseFormat(_Shape):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_a_schema_if_it_says_so(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('the type "json_schema" and the field json_schema go together')
        return self


class Prediction(_Shape):
    """OpenAI's Predicted Outputs: a guess at the answer."""

    type: Literal["content"]
    content: list[TextPart] = Field(max_length=MAX_PARTS, fail_fast=True)

    @field_validator("content", mode="before", json_schema_input_type=str | list[TextPart])
    @classmethod
    def _a_string_is_one_part(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.content)[:PREDICTION_CHARACTERS]


class StreamOptions(_Shape):
    include_usage: bool = False


class ChatRequest(_Shape):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    model: str | None = None
    max_tokens: MaxTokens = None
    max_completion_tokens: MaxTokens = None
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    seed: Annotated[int | None, Field(ge=-(2**63), lt=2**64), _WHOLE] = None
    stop: list[Annotated[str, Field(min_length=1, max_length=1000)]] = Field([], max_length=16)
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20), _WHOLE] = 0
    max_pixels: MaxPixels = None
    ignore_eos: bool = False
    return_token_ids: bool = False
    metadata: Metadata = {}
    webhook_url: WebhookUrl = None
    user: str | None = Field(default=None, max_length=512)
    response_format: ResponseFormat | None = None
    labels: Labels | None = None
    n: Annotated[int, Field(ge=1, le=16), _WHOLE] = 1
    top_k: Annotated[int | None, Field(ge=-1, lt=2**31), _WHOLE] = None  # 0 and -1 turn it off
    min_p: float | None = Field(default=None, ge=0, le=1)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    repetition_penalty: RepetitionPenalty = None
    logit_bias: LogitBias | None = None
    stop_on_repetition: bool = True
    stream: bool = False
    stream_options: StreamOptions | None = None
    format_hint: bool | None = None  # on unless it is false
    skip_special_tokens: bool | None = None
    chat_template_kwargs: TemplateKwargs | None = None
    prediction: Prediction | None = None

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _one_stop_is_a_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _parameters_agree(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ; send one of them")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if len(self.images()) > MAX_IMAGES:
            raise ValueError(f"a job may have {MAX_IMAGES:,} images at most")
        if self.labels:
            self._refuse_beside("labels", _NOT_WITH_LABELS)
            if self.temperature:
                raise ValueError("labels cannot be combined with a temperature above 0")
        elif self.wants_json:
            self._refuse_beside("response_format", _NOT_WITH_JSON)
        return self

    def _refuse_beside(self, form: str, names: tuple[str, ...]) -> None:
        for name in sorted(self.model_fields_set.intersection(names)):
            default = ChatRequest.model_fields[name].default
            if getattr(self, name) not in (default, {}, *_OFF.get(name, ())):
                raise ValueError(f"{form} cannot be combined with {name}")

    @property
    def wants_json(self) -> bool:
        return self.response_format is not None and self.response_format.type != "text"

    def schema_text(self) -> bytes | None:
        """The JSON schema that the answer must meet, if any."""
        if self.response_format and self.response_format.json_schema:
            return to_json(self.response_format.json_schema.schema_)
        return b'{"type":"object"}' if self.wants_json else None

    def images(self) -> list[ImageUrl]:
        parts = (part for message in self.messages for part in message.content)
        return [part.image_url for part in parts if part.type == "image_url"]

    def place_of(self, image: int) -> str:
        """Of one of `images`."""
        return [
            place_name(turn, index)
            for turn, message in enumerate(self.messages)
            for index, part in enumerate(message.content)
            if part.type == "image_url"
        ][image]


def place_name(turn: int, index: int) -> str:
    return f"messages[{turn}].content[{index}]"
