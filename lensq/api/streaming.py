"""A job's answer as OpenAI's server-sent events.

The committed result is the truth. Deltas from the worker run ahead of it for as long as they come
from one attempt with no gap, and the result then supplies the rest.
"""

import asyncio
import json
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Iterator
from typing import Any

from fastapi.responses import StreamingResponse
from pydantic import ValidationError

from lensq.infra.redis.subscriber import Subscriber
from lensq.infra.redis.token_stream import token_channel
from lensq.protocol.chat import ChatRequest
from lensq.protocol.completion import ChatCompletion, Choice, StreamDelta, TokenLogprob
from lensq.protocol.errors import ErrorBody, JobError
from lensq.protocol.job import JobObject

KEEP_ALIVE_SECONDS = 10
HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

Update = StreamDelta | ChatCompletion


class EventWriter:
    """Writes the events of one stream, and remembers what they have said."""

    def __init__(self, job: JobObject, request: ChatRequest) -> None:
        self._head: dict[str, Any] = {
            "id": job.id,
            "object": "chat.completion.chunk",
            "created": job.created_at,
            "model": job.model,
        }
        if request.stream_options and request.stream_options.include_usage:
            self._head["usage"] = None
        self._choices = request.n
        self._texts = defaultdict[int, list[str]](list)
        self._reasoning = defaultdict[int, list[str]](list)
        self._tokens = defaultdict[int, list[list[int]]](list)

    def opening(self, fingerprint: str | None) -> str:
        self._head["system_fingerprint"] = fingerprint
        role = {"role": "assistant", "content": ""}
        return "".join(self._chunk(index, role) for index in range(self._choices))

    def delta(self, index: int, reasoning: str, text: str, logprobs: list[TokenLogprob]) -> str:
        self._reasoning[index].append(reasoning)
        self._texts[index].append(text)
        self._tokens[index] += [entry.bytes for entry in logprobs]
        entries = {"content": [entry.model_dump() for entry in logprobs]} if logprobs else None
        delta = {"reasoning_content": reasoning} if reasoning else {}
        if text or not reasoning:  # clients take any `content` for the end of the reasoning
            delta["content"] = text
        return self._chunk(index, delta, logprobs=entries)

    def closing(self, outcome: ChatCompletion) -> Iterator[str]:
        rests = [self._rest(choice) for choice in outcome.choices]
        self._head["system_fingerprint"] = outcome.system_fingerprint  # another worker's, perhaps
        whole = outcome.model_dump(include={"prompt_token_ids"})
        for choice, rest in zip(outcome.choices, rests, strict=True):
            if any(rest):
                yield self.delta(choice.index, *rest)
            fields = choice.model_dump(exclude={"index", "message", "logprobs"})
            yield self._chunk(choice.index, {}, whole, **fields)
        if "usage" in self._head:
            yield _event(self._head | {"choices": [], "usage": outcome.usage.model_dump()})
        yield "data: [DONE]\n\n"

    def _rest(self, choice: Choice) -> tuple[str, str, list[TokenLogprob]]:
        """What no delta has said. Raises `JobError` unless the choice begins with what they did."""
        reasoning, text = choice.message.reasoning_content or "", choice.message.content
        entries = choice.logprobs.content if choice.logprobs else []
        reasoned, said = "".join(self._reasoning[choice.index]), "".join(self._texts[choice.index])
        tokens = self._tokens[choice.index]
        spelled = [entry.bytes for entry in entries[: len(tokens)]]
        if not (reasoning.startswith(reasoned) and text.startswith(said) and spelled == tokens):
            message = "the job was restarted and gave another answer; send the request again"
            raise JobError("stream_interrupted", message)
        return reasoning[len(reasoned) :], text[len(said) :], entries[len(tokens) :]

    def _chunk(
        self, index: int, delta: dict[str, str], extras: dict[str, Any] | None = None, **fields: Any
    ) -> str:
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None} | fields
        return _event(self._head | {"choices": [choice]} | (extras or {}))


class Feed:
    """The deltas of one attempt up to its first gap, and then the job's outcome."""

    def __init__(
        self, subscriber: Subscriber, full_id: str, result: Awaitable[ChatCompletion]
    ) -> None:
        self._updates = asyncio.Queue[Update | Exception]()
        self._attempt: str | None = None
        self._serial: int | None = 0  # of the delta that is due; None after a gap
        # It outlives the response, so that `result` can cancel the job after a hang-up.
        self._task = asyncio.create_task(self._follow(subscriber, full_id, result))

    async def next(self, seconds: float | None = None) -> Update | None:
        """None if nothing comes within `seconds`. Raises what `result` raised."""
        try:
            update = await asyncio.wait_for(self._updates.get(), seconds)
        except TimeoutError:
            return None
        if isinstance(update, Exception):
            raise update
        return update

    async def _follow(
        self, subscriber: Subscriber, full_id: str, result: Awaitable[ChatCompletion]
    ) -> None:
        with subscriber.listening(token_channel(full_id), self._hear):
            try:
                self._updates.put_nowait(await result)
            except Exception as error:
                self._updates.put_nowait(error)

    def _hear(self, line: str) -> None:
        try:
            delta = StreamDelta.model_validate_json(line)
        except ValidationError:  # from another version of lensq; the next delta shows the gap
            return
        self._attempt = self._attempt or delta.attempt
        if (delta.attempt, delta.serial) == (self._attempt, self._serial):
            self._serial = delta.serial + 1
            self._updates.put_nowait(delta)
        elif delta.attempt == self._attempt:
            self._serial = None


async def stream(feed: Feed, writer: EventWriter) -> StreamingResponse:
    """The response begins with the first token, so an error before that has its own status."""
    events = _events(await feed.next(), feed, writer)
    return StreamingResponse(events, media_type="text/event-stream", headers=HEADERS)


async def _events(update: Update | None, feed: Feed, writer: EventWriter) -> AsyncIterator[str]:
    assert update
    yield writer.opening(update.system_fingerprint)
    try:
        while not isinstance(update, ChatCompletion):
            if update:
                yield writer.delta(update.index, update.reasoning, update.text, update.logprobs)
            else:
                yield ": keep-alive\n\n"
            update = await feed.next(KEEP_ALIVE_SECONDS)
        yield "".join(writer.closing(update))
    except JobError as error:
        yield _event(ErrorBody.of(JobError.of(error), 500).model_dump())


def _event(body: dict[str, Any]) -> str:
    """In ASCII, since some clients end a line at U+2028."""
    return f"data: {json.dumps(body, separators=(',', ':'))}\n\n"
