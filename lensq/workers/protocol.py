"""Every message between the supervisor and its children.

A child first gets what to load. After that, messages travel in lists, so that one wake-up serves
many rows.

| Child        | Is sent             | Replies                                      |
|--------------|---------------------|----------------------------------------------|
| Engine       | `ModelChoice`       | `LocalCheckpoint`, and later `Loaded`        |
|              | `EngineCommand`s    | `EngineEvent`s, after each step              |
| Preprocessor | `LocalCheckpoint`   | `Ready`                                      |
|              | `PreprocessTask`s   | One `PreprocessReply` for each, in order     |

Either child may reply `LoadFailed` while it loads. A preprocessor is sandboxed, so its replies are
JSON, tagged by `kind`.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from lensq.engine.request import (
    Delta,
    Failure,
    FormatHint,
    ImageDetail,
    Prompt,
    Request,
    RequestOutput,
    Sampling,
)
from lensq.infra.sandbox import Payload
from lensq.media.document import MAX_PAGES
from lensq.media.source import ImageSource

# Plain tuples, which are pickled several times faster than a `ChatRequest`.
type Part = str | tuple[ImageSource, ImageDetail, int | None]  # a text, or an image and max_pixels
type Turn = tuple[Literal["system", "user", "assistant"], list[Part], str | None]  # and reasoning


@dataclass(frozen=True)
class LocalCheckpoint:
    """Where the engine has put the model's small files, since a sandbox cannot download them."""

    name: str
    folder: str
    max_pixels: int | None


@dataclass(frozen=True)
class LoadFailed:
    message: str  # for the operator
    kind: Literal["load_failed"] = "load_failed"


@dataclass(frozen=True)
class Ready:
    kind: Literal["ready"] = "ready"


@dataclass(frozen=True)
class BuildPrompt:
    turns: list[Turn]
    tenant: str
    hint: FormatHint
    template_kwargs: dict[str, Any]


@dataclass(frozen=True)
class PromptBuilt:
    prompt: Payload  # see packed_prompt.py
    kind: Literal["prompt"] = "prompt"


@dataclass(frozen=True)
class CountPages:
    document: Path


@dataclass(frozen=True)
class PagesCounted:
    count: Annotated[int, Field(ge=1, le=MAX_PAGES)] | None  # None for a single picture
    kind: Literal["pages"] = "pages"


@dataclass(frozen=True)
class Refused:
    """The row fails with this error."""

    code: Annotated[str, Field(pattern="^[a-z0-9_]{1,64}$")]
    message: str
    kind: Literal["refused"] = "refused"


@dataclass(frozen=True)
class AddRequest:
    """The engine's `Request` with its prompt packed, and its schema and prediction as text."""

    id: str
    prompt: Payload
    sampling: Sampling
    tenant: str = ""
    bulk: bool = False
    labels: tuple[str, ...] = ()
    stream: bool = False
    prediction: str = ""
    schema: bytes | None = None  # JSON

    def with_prompt(self, prompt: Prompt, prediction: tuple[int, ...] = ()) -> Request:
        fields: dict[str, Any] = vars(self) | {"prompt": prompt, "prediction": prediction}
        del fields["schema"]
        return Request(**fields)


@dataclass(frozen=True)
class CancelRequest:
    id: str


@dataclass(frozen=True)
class EngineStats:
    """Sent about once a second. All but `kv_used` count since the last."""

    engine_busy_seconds: float
    engine_idle_seconds: float
    preemptions: int
    kv_used: float


type PreprocessTask = BuildPrompt | CountPages
type PreprocessReply = PromptBuilt | PagesCounted | Refused | Ready | LoadFailed
type EngineCommand = AddRequest | CancelRequest
type EngineEvent = Delta | RequestOutput | Failure | EngineStats

PREPROCESS_REPLIES = TypeAdapter[list[PreprocessReply]](
    list[Annotated[PreprocessReply, Field(discriminator="kind")]]
)
