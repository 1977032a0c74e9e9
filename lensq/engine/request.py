"""What goes into the engine and what comes out: plain data, with no torch."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Protocol, Self

import numpy as np
import numpy.typing as npt
from PIL import Image

DEFAULT_MAX_TOKENS = 8192
THINK_OPEN, THINK_CLOSE = "<think>", "</think>"

ImageDetail = Literal["low", "auto", "high"]
FinishReason = Literal["stop", "length"]
LengthReason = Literal["max_tokens", "context", "repetition"]
# Where a prompt ends: inside a thinking model's reasoning, or where the model may begin some.
Thinking = Literal["begun", "optional"]
Pixels = npt.NDArray[np.uint8]


class RequestError(ValueError):
    """This request cannot be served, now or on a retry. The message is meant for the caller."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class ModelError(ValueError):
    """The model cannot be loaded as asked. The message is meant for the operator."""


@dataclass(frozen=True)
class ImagePart:
    """An 8-bit RGB image, and how closely to look at it."""

    image: Image.Image
    detail: ImageDetail = "auto"
    max_pixels: int | None = None  # after resizing; only for families that keep an image's size


@dataclass(frozen=True)
class ImageFile:
    """The pictures in one file. They are not read if a file with the same key was, lately."""

    key: bytes  # of the tenant, the file's bytes and every option of its pictures
    pictures: Iterable[ImagePart]


@dataclass(frozen=True)
class Message:
    """One turn. `parts` is read once and in order, so a generator can decode images one by one."""

    role: Literal["system", "user", "assistant"]
    parts: Iterable[str | ImagePart | ImageFile]
    reasoning: str | None = None  # that came with an earlier answer


@dataclass(frozen=True)
class FormatHint:
    """The last user message ends with `question` and, on a new line, `text`."""

    question: str = ""
    text: str = ""
    letters: str = ""
    # For a small model's prompt and then its voters: text before and after `question`, and letters.
    small: tuple[tuple[str, str, str], ...] = ()


@dataclass(frozen=True)
class ImageSpan:
    """A run of prompt positions that the encoder fills from `pixels` and from nothing else.

    An image has one span, or one for each tile where its family encodes tiles independently.
    """

    start: int
    length: int
    pixels: Pixels  # [height, width, 3], after every resize
    digest: bytes  # of the pixels and their shape, so it covers every preprocessing option
    columns: int | None = None  # of its grid of tokens, where positions follow that grid

    @property
    def end(self) -> int:
        return self.start + self.length


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    spans: tuple[ImageSpan, ...] = ()
    # Each token's place on RoPE's axes, [tokens, 3]. None where that is its index on all three.
    positions: npt.NDArray[np.int32] | None = None
    thinking: Thinking | None = None
    letters: str = ""  # one for each label, if the prompt lists them as multiple choice
    voters: tuple["Prompt", ...] = ()  # other wordings, which then decide between the labels


@dataclass(frozen=True)
class Sampling:
    """How to choose tokens and when to stop. A temperature of 0 is greedy.

    Where `top_p`, `top_k`, `min_p` or `repetition_penalty` is None, the checkpoint's value applies.
    """

    max_tokens: int | None = None  # None: DEFAULT_MAX_TOKENS, or what room the prompt leaves
    temperature: float = 0.0
    top_p: float | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()
    top_logprobs: int | None = None  # None: no logprobs; 0: only the chosen token's
    ignore_eos: bool = False
    n: int = 1  # choices
    top_k: int | None = None  # 0: every token
    min_p: float | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: tuple[tuple[int, float], ...] = ()
    stop_on_repetition: bool = True
    skip_special_tokens: bool = False

    @property
    def shifts(self) -> bool:
        """Whether a penalty or a bias changes the logits."""
        added = self.frequency_penalty or self.presence_penalty or self.logit_bias
        return bool(added) or self.repetition_penalty not in (None, 1)


class TokenMask(Protocol):
    """Holds one answer to a grammar. A `RequestError` from any method fails that request alone."""

    def allowed(self) -> bytes:
        """One bit for each of the model's tokens, lowest first. Set if it may come next."""

    def take(self, token_id: int) -> bool:
        """Move past an allowed token. True if nothing can follow it."""

    def ahead(self, drafts: list[int]) -> list[bytes]:
        """`allowed` after each of the drafts, up to one that is barred or would be last."""

    def forced(self) -> list[int]:
        """The next tokens, for as long as `allowed` would leave only one."""

    def copy(self) -> Self: ...


@dataclass(frozen=True)
class Request:
    id: str
    prompt: Prompt
    sampling: Sampling = Sampling()
    tenant: str = ""  # requests of different tenants share no cache entry
    bulk: bool = False  # others may go ahead of it
    labels: tuple[str, ...] = ()  # if any, the answer is the likeliest of them
    stream: bool = False  # deltas run ahead of its answer
    prediction: tuple[int, ...] = ()  # a guess at the answer, which can only make it come sooner


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the model, before any mask, penalty or temperature."""

    token_id: int
    token: bytes  # may be part of a UTF-8 character
    logprob: float
    top: tuple["Logprob", ...] = ()


@dataclass(frozen=True)
class RequestOutput:
    id: str
    text: str  # without the stop string or the end token
    finish_reason: FinishReason
    prompt_token_ids: list[int]
    token_ids: list[int]  # every token made, the end token included
    cached_tokens: int
    logprobs: list[Logprob] | None  # one for each of `token_ids`
    length_reason: LengthReason | None = None
    reasoning: str | None = None
    labels: dict[str, float] | None = None  # each one's probability among them
    label_coverage: float | None = None  # the share of all probability that they hold together
    prediction_tokens: tuple[int, int] | None = None  # those that the answer followed, and the rest
    others: tuple["RequestOutput", ...] = ()  # the choices after this first one


@dataclass(frozen=True)
class Delta:
    """What one choice of a streamed request has gained. Joined, the texts are the answer's."""

    id: str
    serial: int  # counts the request's deltas from 0
    index: int
    text: str
    logprobs: list[Logprob]
    reasoning: str = ""


@dataclass(frozen=True)
class Failure:
    """A request that was accepted and then failed with nothing else in its step."""

    id: str
    error: RequestError
