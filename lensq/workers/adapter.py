"""Between wire types and engine types: a `ChatRequest` going in, and its answer coming out."""

import itertools
import time
from functools import lru_cache

from lensq.engine.request import Delta, FormatHint, Logprob, RequestOutput, Sampling
from lensq.infra.sandbox import Payload
from lensq.media.source import ImageSource
from lensq.protocol.chat import ChatRequest
from lensq.protocol.completion import (
    AssistantMessage,
    ChatCompletion,
    Choice,
    CompletionDetails,
    Logprobs,
    PromptDetails,
    StreamDelta,
    TokenLogprob,
    TopLogprob,
    Usage,
)
from lensq.protocol.format_hint import hint_for, with_hint
from lensq.workers.protocol import AddRequest, BuildPrompt, Turn

_request_ids = map(str, itertools.count())
_sampling = lru_cache(64)(Sampling)  # rows with equal settings share one, which is pickled once


def prompt_task_of(request: ChatRequest, images: list[ImageSource], tenant: str) -> BuildPrompt:
    sources = iter(images)
    turns: list[Turn] = [
        (
            "system" if message.role == "developer" else message.role,
            [
                part.text
                if part.type == "text"
                else (next(sources), part.image_url.detail, part.max_pixels or request.max_pixels)
                for part in message.content
            ],
            message.reasoning_content,
        )
        for message in request.messages
    ]
    hint, question = hint_for(request), ""
    if hint.text:
        # Templates differ in what they put between two texts, so the hint joins the last one.
        parts = next((x for x in reversed(turns) if x[0] == "user"), turns[-1])[1]
        question = str(parts.pop()) if isinstance(parts[-1], str) else ""
        parts.append(with_hint(question, hint.text))
    told = FormatHint(question.strip(), hint.text, hint.letters, hint.small)
    return BuildPrompt(turns, tenant, told, request.chat_template_kwargs or {})


def engine_request_of(
    request: ChatRequest, prompt: Payload, tenant: str, bulk: bool, stream: bool
) -> AddRequest:
    return AddRequest(
        id=next(_request_ids),
        prompt=prompt,
        sampling=sampling_of(request),
        tenant=tenant,
        bulk=bulk,
        labels=tuple(request.labels or ()),
        stream=stream,
        prediction=request.prediction.text if request.prediction else "",
        schema=request.schema_text(),
    )


def sampling_of(request: ChatRequest) -> Sampling:
    # With no temperature, decoding is greedy unless another parameter only makes sense in sampling.
    top_k = request.top_k and max(request.top_k, 0)
    samples = bool(request.top_p not in (None, 1) or top_k or request.min_p or request.n > 1)
    bias = request.logit_bias or {}
    return _sampling(
        max_tokens=request.max_completion_tokens or request.max_tokens,
        temperature=float(samples) if request.temperature is None else request.temperature,
        top_p=request.top_p,
        seed=request.seed,
        stop=tuple(request.stop),
        top_logprobs=request.top_logprobs if request.logprobs else None,
        ignore_eos=request.ignore_eos,
        n=request.n,
        top_k=top_k,
        min_p=request.min_p,
        frequency_penalty=request.frequency_penalty,
        presence_penalty=request.presence_penalty,
        repetition_penalty=request.repetition_penalty,
        logit_bias=tuple((int(token), amount) for token, amount in bias.items()),
        stop_on_repetition=request.stop_on_repetition,
        skip_special_tokens=bool(request.skip_special_tokens),
    )


def completion_of(
    answer: RequestOutput, request: ChatRequest, job_id: str, model: str, fingerprint: str
) -> ChatCompletion:
    answers = (answer, *answer.others)
    prompt, made = len(answer.prompt_token_ids), sum(len(x.token_ids) for x in answers)
    usage = Usage(
        prompt_tokens=prompt,
        completion_tokens=made,
        total_tokens=prompt + made,
        prompt_tokens_details=PromptDetails(cached_tokens=answer.cached_tokens),
    )
    if request.prediction:
        counts = [x.prediction_tokens for x in answers if x.prediction_tokens]
        usage.completion_tokens_details = CompletionDetails(
            accepted_prediction_tokens=sum(accepted for accepted, _ in counts),
            rejected_prediction_tokens=sum(rejected for _, rejected in counts),
        )
    return ChatCompletion(
        id=job_id,
        created=int(time.time()),
        model=model,
        choices=[_choice(index, x, request) for index, x in enumerate(answers)],
        usage=usage,
        system_fingerprint=fingerprint,
        prompt_token_ids=answer.prompt_token_ids if request.return_token_ids else None,
    )


def stream_delta_of(delta: Delta, attempt: str, fingerprint: str) -> StreamDelta:
    return StreamDelta(
        attempt=attempt,
        serial=delta.serial,
        index=delta.index,
        text=delta.text,
        logprobs=_entries(delta.logprobs),
        reasoning=delta.reasoning,
        system_fingerprint=fingerprint,
    )


def _choice(index: int, answer: RequestOutput, request: ChatRequest) -> Choice:
    entries = _entries(answer.logprobs or [])
    return Choice(
        index=index,
        message=AssistantMessage(content=answer.text, reasoning_content=answer.reasoning),
        finish_reason=answer.finish_reason,
        logprobs=Logprobs(content=entries) if entries else None,
        token_ids=answer.token_ids if request.return_token_ids else None,
        length_reason=answer.length_reason,
        labels=answer.labels,
        label_coverage=answer.label_coverage,
    )


def _entries(tokens: list[Logprob]) -> list[TokenLogprob]:
    return [
        TokenLogprob(
            **_entry(token).model_dump(), top_logprobs=[_entry(other) for other in token.top]
        )
        for token in tokens
    ]


def _entry(token: Logprob) -> TopLogprob:
    text = token.token.decode(errors="replace")
    return TopLogprob(token=text, logprob=token.logprob, bytes=list(token.token))
