"""A job's answer as OpenAI's server-sent events.

The committed result is the truth. Pieces from the worker run ahead of it for as long as they come
from one attempt with no gap, and the result then supplies the rest.
"""

import asyncio
import json
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Iterator
from typing import Any

from fastapi.responses import StreamingResponse
from pydantic import ValidationError

from lensq.infra.redis.token_stream import Follower
from lensq.protocol.chat import ChatRequest
from lensq.protocol.completion import ChatCompletion, Choice, StreamDelta, TokenLogprob
from lensq.protocol.errors import JobError
from lensq.protocol.job import JobObject

KEEP_ALIVE_SECONDS = 10
HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

News = StreamDelta | ChatCompletion | Exception


class Chunks:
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
            ending = choice.model_dump(exclude={"index", "message", "logprobs"})
            yield self._chunk(choice.index, {}, whole, **ending)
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
    """The pieces of one attempt up to its first gap, and then the job's outcome."""

    def __init__(self, follower: Follower, full_id: str, result: Awaitable[ChatCompletion]) -> None:
        self.news = asyncio.Queue[News]()
        self._attempt: str | None = None
        self._serial: int | None = 0  # of the piece that is due; None after a gap
        # It outlives the response, so that `result` can cancel the job after a hang-up.
        self._task = asyncio.create_task(self._follow(follower, full_id, result))

    async def _follow(
        self, follower: Follower, full_id: str, result: Awaitable[ChatCompletion]
    ) -> None:
        with follower.following(full_id, self._hear):
            try:
                self.news.put_nowait(await result)
            except Exception as error:
                self.news.put_nowait(error)

    def _hear(self, line: str) -> None:
        try:
            piece = StreamDelta.model_validate_json(line)
        except ValidationError:  # from another version of lensq; the next piece shows the gap
            return
        self._attempt = self._attempt or piece.attempt
        if (piece.attempt, piece.serial) == (self._attempt, self._serial):
            self._serial = piece.serial + 1
            self.news.put_nowait(piece)
        elif piece.attempt == self._attempt:
            self._serial = None


async def stream(feed: Feed, chunks: Chunks) -> StreamingResponse:
    """The response begins with the first token, so an error before that has its own status."""
    first = await feed.news.get()
    if isinstance(first, Exception):
        raise first
    events = _events(first, feed, chunks)
    return StreamingResponse(events, media_type="text/event-stream", headers=HEADERS)


async def _events(
    first: StreamDelta | ChatCompletion, feed: Feed, chunks: Chunks
) -> AsyncIterator[str]:
    yield chunks.opening(first.system_fingerprint)
    news: News | None = first
    while not isinstance(news, ChatCompletion | Exception):
        if news:
            yield chunks.delta(news.index, news.reasoning, news.text, news.logprobs)
        else:
            yield ": keep-alive\n\n"
        try:
            async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                news = await feed.news.get()
        except TimeoutError:
            news = None
    yield "".join(chunks.closing(news))


def _entries(choice: Choice) -> list[TokenLogprob]:
    return choice.logprobs.content if choice.logprobs else []


def _error(error: Exception) -> str:
    if not isinstance(error, JobError):
        raise error
    fields = {"message": error.message, "type": "server_error", "param": None, "code": error.code}
    return _event({"error": fields})


def _event(body: dict[str, Any]) -> str:
    """In ASCII, since some clients end a line at U+2028."""
    return f"data: {json.dumps(body, separators=(',', ':'))}\n\n"
