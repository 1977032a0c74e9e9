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

Update = StreamDelta | ChatCompletion | Exception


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

    def closing(self, outcome: ChatCompletion | Exception) -> Iterator[str]:
        if isinstance(outcome, Exception):
            yield _error(outcome)
            return
        if not all(map(self._extends, outcome.choices)):
            message = "the job was restarted and gave another answer; send the request again"
            yield _error(JobError("stream_interrupted", message))
            return
        self._head["system_fingerprint"] = outcome.system_fingerprint  # another worker's, perhaps
        whole = outcome.model_dump(include={"prompt_token_ids"})
        for choice in outcome.choices:
            if any(rest := self._rest(choice)):
                yield self.delta(choice.index, *rest)
            fields = choice.model_dump(exclude={"index", "message", "logprobs"})
            yield self._chunk(choice.index, {}, whole, **fields)
        if "usage" in self._head:
            yield _event(self._head | {"choices": [], "usage": outcome.usage.model_dump()})
        yield "data: [DONE]\n\n"

    def _extends(self, choice: Choice) -> bool:
        text, tokens = "".join(self._texts[choice.index]), self._tokens[choice.index]
        spelled = [entry.bytes for entry in _entries(choice)[: len(tokens)]]
        reasoning = "".join(self._reasoning[choice.index])
        return (
            (choice.message.reasoning_content or "").startswith(reasoning)
            and choice.message.content.startswith(text)
            and spelled == tokens
        )

    def _rest(self, choice: Choice) -> tuple[str, str, list[TokenLogprob]]:
        reasoned = sum(map(len, self._reasoning[choice.index]))
        reasoning = (choice.message.reasoning_content or "")[reasoned:]
        characters, tokens = sum(map(len, self._texts[choice.index])), self._tokens[choice.index]
        return reasoning, choice.message.content[characters:], _entries(choice)[len(tokens) :]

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
        self.updates = asyncio.Queue[Update]()
        self._attempt: str | None = None
        self._serial: int | None = 0  # of the delta that is due; None after a gap
        # It outlives the response, so that `result` can cancel the job after a hang-up.
        self._task = asyncio.create_task(self._follow(subscriber, full_id, result))

    async def _follow(
        self, subscriber: Subscriber, full_id: str, result: Awaitable[ChatCompletion]
    ) -> None:
        with subscriber.listening(token_channel(full_id), self._hear):
            try:
                self.updates.put_nowait(await result)
            except Exception as error:
                self.updates.put_nowait(error)

    def _hear(self, line: str) -> None:
        try:
            delta = StreamDelta.model_validate_json(line)
        except ValidationError:  # from another version of lensq; the next delta shows the gap
            return
        self._attempt = self._attempt or delta.attempt
        if (delta.attempt, delta.serial) == (self._attempt, self._serial):
            self._serial = delta.serial + 1
            self.updates.put_nowait(delta)
        elif delta.attempt == self._attempt:
            self._serial = None


async def stream(feed: Feed, writer: EventWriter) -> StreamingResponse:
    """The response begins with the first token, so an error before that has its own status."""
    first = await feed.updates.get()
    if isinstance(first, Exception):
        raise first
    events = _events(first, feed, writer)
    return StreamingResponse(events, media_type="text/event-stream", headers=HEADERS)


async def _events(
    first: StreamDelta | ChatCompletion, feed: Feed, writer: EventWriter
) -> AsyncIterator[str]:
    yield writer.opening(first.system_fingerprint)
    update: Update | None = first
    while not isinstance(update, ChatCompletion | Exception):
        if update:
            yield writer.delta(update.index, update.reasoning, update.text, update.logprobs)
        else:
            yield ": keep-alive\n\n"
        try:
            async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                update = await feed.updates.get()
        except TimeoutError:
            update = None
    yield "".join(writer.closing(update))


def _entries(choice: Choice) -> list[TokenLogprob]:
    return choice.logprobs.content if choice.logprobs else []


def _error(error: Exception) -> str:
    if not isinstance(error, JobError):
        raise error
    return _event(ErrorBody.of(JobError.of(error), 500).model_dump())


def _event(body: dict[str, Any]) -> str:
    """In ASCII, since some clients end a line at U+2028."""
    return f"data: {json.dumps(body, separators=(',', ':'))}\n\n"
