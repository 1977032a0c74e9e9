"""A job's result: OpenAI's `chat.completion`."""

from typing import Literal

from pydantic import BaseModel, Field


def absent(value: object) -> bool:
    return value is None


class TopLogprob(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class Logprobs(BaseModel):
    content: list[TokenLogprob]


class AssistantMessage(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str
    reasoning_content: str | None = Field(default=None, exclude_if=absent)


class Choice(BaseModel):
    index: int = 0
    message: AssistantMessage
    finish_reason: Literal["stop", "length"]
    logprobs: Logprobs | None = None
    token_ids: list[int] | None = Field(default=None, exclude_if=absent)
    length_reason: Literal["max_tokens", "context", "repetition"] | None = Field(
        default=None, exclude_if=absent
    )
    labels: dict[str, float] | None = Field(default=None, exclude_if=absent)  # they sum to 1
    label_coverage: float | None = Field(default=None, exclude_if=absent)


class PromptDetails(BaseModel):
    cached_tokens: int


class CompletionDetails(BaseModel):
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails | None = Field(default=None, exclude_if=absent)


class ChatCompletion(BaseModel):
    id: str
    object: Literal["chat.completion"] = "chat.completion"
    created: int
    model: str
    choices: list[Choice]
    usage: Usage
    system_fingerprint: str | None = Field(default=None, exclude_if=absent)
    prompt_token_ids: list[int] | None = Field(default=None, exclude_if=absent)


class StreamDelta(BaseModel):
    """Part of a streamed answer, on its way from a worker to the API. It is never stored."""

    attempt: str
    serial: int  # from 0 in each attempt
    index: int  # of the choice
    text: str
    logprobs: list[TokenLogprob]
    reasoning: str = ""
    system_fingerprint: str | None = None  # a stream's first chunks come before its result
