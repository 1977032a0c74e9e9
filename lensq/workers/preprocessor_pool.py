"""A pool of preprocessor children. A job that brings one down twice fails; no other job notices."""

import asyncio
import logging
import time
from collections import deque
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from lensq.media.source import ImageSource
from lensq.protocol.answer_forms import SCHEMA_SECONDS
from lensq.protocol.chat import ChatRequest
from lensq.protocol.errors import JobError
from lensq.workers.child import Child, ChildLostError, start_child
from lensq.workers.model_choice import ModelChoice
from lensq.workers.row import Turn, label_list_of, turns_of

log = logging.getLogger(__name__)

PREPARE_SECONDS = 120
VERDICT_SECONDS = 120  # a compiler can also be slow because the machine is
STRIKES = 2
GROUP_SECONDS, MOST_IN_GROUP = 0.004, 32  # errands that are very quick go to a child together

# A prompt to build, a document whose pages to count, or a schema to compile.
PreprocessTask = tuple[list[Turn], str, str, dict[str, Any]] | Path | bytes


@dataclass
class _Pending:
    task: PreprocessTask
    outcome: asyncio.Future[Any]
    alone: bool
    strikes: int = 0


class PreprocessorPool:
    def __init__(self, choice: ModelChoice) -> None:
        self.ready = asyncio.Event()
        self._choice = choice
        self._orders, self._ordered = deque[_Pending](), asyncio.Event()
        self._group_size = 1
        # So a batch with a schema that never compiles pays for the deadline once.
        self._verdict_on = lru_cache(maxsize=64)(lambda schema, _: self._order(schema))

    async def prepare(
        self, request: ChatRequest, images: list[ImageSource], tenant: str = ""
    ) -> bytes | JobError:
        """The prompt, pickled, since only the engine has a use for it.

        A schema is tried here first, since a preprocessor can be killed at no cost to other jobs.
        """
        if schema := request.schema_text():
            verdict = self._verdict_on(schema, time.monotonic() // VERDICT_SECONDS)
            refusal: JobError | None = await asyncio.shield(verdict)
            if refusal:
                return JobError(refusal.code, refusal.message)
        turns, template_kwargs = turns_of(request, images), request.chat_template_kwargs or {}
        task = turns, tenant, label_list_of(request), template_kwargs
        prompt: bytes | JobError = await self._order(task)
        return prompt

    async def count_pages(self, document: Path) -> int | JobError | None:
        """As `images.count_pages`, with its error returned."""
        pages: int | JobError | None = await self._order(document)
        return pages

    async def keep_one_running(self) -> None:
        """Never returns. Raises `WorkerError` if a preprocessor cannot start."""
        while True:
            async with start_child("lensq.workers.preprocess.main", self._choice) as (child, _):
                self.ready.set()
                try:
                    while True:
                        await self._carry_out(child, await self._next_group())
                except ChildLostError as error:
                    log.warning("a preparer %s; starting another", error)

    def _order(self, task: PreprocessTask) -> asyncio.Future[Any]:
        outcome = asyncio.get_running_loop().create_future()
        self._queue([_Pending(task, outcome, alone=isinstance(task, bytes))])
        return outcome

    def _queue(self, orders: list[_Pending]) -> None:
        self._orders += orders
        self._ordered.set()

    async def _next_group(self) -> list[_Pending]:
        while not self._orders:
            self._ordered.clear()
            await self._ordered.wait()
        group = [self._orders.popleft()]
        while len(group) < self._group_size and self._orders:
            if group[0].alone or self._orders[0].alone:
                break
            group.append(self._orders.popleft())
        return [order for order in group if not order.outcome.cancelled()]

    async def _carry_out(self, child: Child, group: list[_Pending]) -> None:
        if not group:
            return
        if child.gone:
            self._queue(group)
            raise ChildLostError("ended while it was idle")
        child.send([order.task for order in group])
        started, compiles = time.monotonic(), isinstance(group[0].task, bytes)
        try:
            outcomes = await child.receive(SCHEMA_SECONDS if compiles else PREPARE_SECONDS)
        except ChildLostError as error:
            self._blame(group, error)
            raise
        for order, outcome in zip(group, outcomes, strict=True):
            _settle(order, outcome)
        fit = int(GROUP_SECONDS * len(group) / max(time.monotonic() - started, 1e-6))
        self._group_size = min(fit + 1, MOST_IN_GROUP)

    def _blame(self, group: list[_Pending], error: ChildLostError) -> None:
        for order in group:
            order.alone, order.strikes = True, order.strikes + (len(group) == 1)
            if order.strikes < STRIKES:
                self._queue([order])
            elif isinstance(order.task, bytes):
                message = f"the schema is too complex: its compiler {error}"
                _settle(order, JobError("invalid_schema", message))
            else:
                _settle(order, JobError("invalid_image", f"the image decoder {error} on this job"))


def _settle(order: _Pending, outcome: object) -> None:
    if not order.outcome.cancelled():
        order.outcome.set_result(outcome)
