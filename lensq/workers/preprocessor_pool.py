"""The supervisor's side of the preprocessors, which decode untrusted images in sandboxes."""

import asyncio
import time
from collections import deque
from functools import partial
from pathlib import Path
from typing import NoReturn

from lensq.infra.ipc import ChildLostError
from lensq.infra.sandbox import Payload, Sandbox
from lensq.protocol.errors import JobError
from lensq.workers.child import DEFAULT_ENV, Pending, blame, expect, supervise
from lensq.workers.protocol import (
    PREPROCESS_REPLIES,
    BuildPrompt,
    CountPages,
    LocalCheckpoint,
    PagesCounted,
    PreprocessReply,
    PreprocessTask,
    PromptBuilt,
    Ready,
    Refused,
)

LOAD_SECONDS, TASK_SECONDS = 600, 120
MEMORY_BYTES = 16 * 2**30  # 210 million pixels need 9.4 GiB as a floating-point JPEG XL
GROUP_SECONDS, MOST_IN_GROUP = 0.004, 32  # very quick tasks go to a child together

type _Preprocessor = Sandbox[list[PreprocessReply]]
type _Pending = Pending[PreprocessTask, PreprocessReply]


class PreprocessorPool:
    def __init__(self, checkpoint: asyncio.Future[LocalCheckpoint]) -> None:
        self.ready = asyncio.Event()
        self._checkpoint = checkpoint
        self._waiting, self._arrived = deque[_Pending](), asyncio.Event()
        self._group_size = 1

    async def build_prompt(self, task: BuildPrompt) -> Payload:
        """Return the packed prompt. Raises `JobError`."""
        return (await self._ask(task, PromptBuilt)).prompt

    async def count_pages(self, document: Path) -> int | None:
        """Return None for a single picture. Raises `JobError`."""
        return (await self._ask(CountPages(document), PagesCounted)).count

    async def keep_one_running(self) -> NoReturn:
        """Raises `WorkerError` if a preprocessor cannot start."""
        start = partial(
            Sandbox, replies=PREPROCESS_REPLIES, memory_bytes=MEMORY_BYTES, default_env=DEFAULT_ENV
        )
        module = "lensq.workers.preprocess.main"
        await supervise("a preprocessor", module, start, self._load, self._serve)

    async def _ask[Reply](self, task: PreprocessTask, kind: type[Reply]) -> Reply:
        pending: _Pending = Pending(task)
        self._queue([pending])
        if isinstance(reply := await pending.result, kind):
            return reply
        if isinstance(reply, Refused):
            raise JobError.of(reply)
        raise JobError("invalid_image", "the image decoder sent a malformed reply on this job")

    def _queue(self, tasks: list[_Pending]) -> None:
        self._waiting += tasks
        self._arrived.set()

    async def _load(self, child: _Preprocessor) -> None:
        expect(Ready, await child.ask(await asyncio.shield(self._checkpoint), LOAD_SECONDS))
        self.ready.set()

    async def _serve(self, child: _Preprocessor) -> None:
        while True:
            while not self._waiting:
                self._arrived.clear()
                await self._arrived.wait()
            if child.process.exit_code() is not None:
                raise ChildLostError("ended while it was idle")
            await self._run_group(child, self._next_group())

    def _next_group(self) -> list[_Pending]:
        group = [self._waiting.popleft()]
        while len(group) < self._group_size and self._waiting:
            if group[0].suspect or self._waiting[0].suspect:
                break
            group.append(self._waiting.popleft())
        return [pending for pending in group if not pending.result.cancelled()]

    async def _run_group(self, child: _Preprocessor, group: list[_Pending]) -> None:
        if not group:
            return
        started = time.monotonic()
        try:
            replies = await child.ask([pending.task for pending in group], TASK_SECONDS)
            if len(replies) != len(group):
                raise ChildLostError("sent a malformed reply")
        except ChildLostError as error:
            failure = Refused("invalid_image", f"the image decoder {error} on this job")
            self._queue(blame(group, failure))
            raise
        for pending, reply in zip(group, replies, strict=True):
            pending.settle(reply)
        fit = int(GROUP_SECONDS * len(group) / max(time.monotonic() - started, 1e-6))
        self._group_size = min(fit + 1, MOST_IN_GROUP)
