"""The worker's side of the engine child.

When the child dies, the requests it was on run again one at a time. One that kills it twice alone
fails.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil

from lensq.engine.request import Delta, Failure, Request, RequestOutput
from lensq.workers.child import Child, ChildLostError, ChildSilentError, WorkerError, start_child
from lensq.workers.health import EngineStats, WorkerHealth
from lensq.workers.model_choice import Loaded, ModelChoice
from lensq.workers.preprocessor_pool import STRIKES

log = logging.getLogger(__name__)

FROZEN_SECONDS = 30  # of silence with no use of the processor either
STEP_SECONDS = 300
CPU_SLOWNESS = 24  # a few cores can need most of an hour for one large image


@dataclass
class _Order:
    request: Request
    outcome: asyncio.Future[RequestOutput | Failure]
    listener: Callable[[Delta], None] | None
    suspect: bool = False
    strikes: int = 0


class EngineClient:
    def __init__(self, choice: ModelChoice, health: WorkerHealth | None = None) -> None:
        self.health, self._heard = health or WorkerHealth(), 0
        self.loaded: asyncio.Future[Loaded] = asyncio.get_running_loop().create_future()
        self._choice = choice
        self._child: Child | None = None
        self._unsent: dict[str, _Order] = {}  # suspects first
        self._sent: dict[str, _Order] = {}

    async def answer(
        self, request: Request, listener: Callable[[Delta], None] | None = None
    ) -> RequestOutput | Failure:
        """Cancelling the caller cancels the request. After a restart, deltas begin anew."""
        order = _Order(request, asyncio.get_running_loop().create_future(), listener)
        self._unsent[request.id] = order
        self._send()
        try:
            return await order.outcome
        finally:
            self._unsent.pop(request.id, None)
            if self._sent.pop(request.id, None) and self._child:
                self._child.send(request.id)
            self._send()

    async def keep_running(self) -> None:
        """Never returns. Raises `WorkerError` if the engine cannot start as the same model."""
        while True:
            self.health.loading_since = time.monotonic()
            async with start_child("lensq.workers.engine_process.main", self._choice) as (
                child,
                loaded,
            ):
                if not self.loaded.done():
                    self.loaded.set_result(loaded)
                elif loaded.fingerprint != self.loaded.result().fingerprint:
                    raise WorkerError(f"{self._choice.model} changed while in use; start again")
                self._child, self.health.stuck, self.health.loading_since = child, False, None
                patience = STEP_SECONDS * (CPU_SLOWNESS if loaded.device == "cpu" else 1)
                watching = asyncio.create_task(self._give_up_if_frozen(child))
                try:
                    self._send()
                    while True:
                        for news in await child.receive(patience):
                            self._hear(news)
                        self._heard += 1
                except ChildLostError as error:
                    self.health.stuck |= isinstance(error, ChildSilentError)
                    log.warning("the engine %s with %d jobs; restarting", error, len(self._sent))
                    self._suspect_all(error)
                finally:
                    self._child = None
                    watching.cancel()

    async def _give_up_if_frozen(self, child: Child) -> None:
        """A deadlock shows long before the time limit of a step that is only slow."""
        with suppress(psutil.Error):
            process, heard, used = psutil.Process(child.pid), -1, 0.0
            while (
                self._heard != heard or sum(process.cpu_times()[:2]) > used + FROZEN_SECONDS / 100
            ):
                heard, used = self._heard, sum(process.cpu_times()[:2])
                for _ in range(10):  # so that a pause of the whole machine counts for little
                    await asyncio.sleep(FROZEN_SECONDS / 10)
            self.health.stuck = True
            child.give_up(f"froze for {FROZEN_SECONDS:g} seconds")

    def _send(self) -> None:
        while self._child and self._unsent:
            order = next(iter(self._unsent.values()))
            if self._sent and (order.suspect or next(iter(self._sent.values())).suspect):
                return
            self._sent[order.request.id] = self._unsent.pop(order.request.id)
            self._child.send(order.request)

    def _hear(self, news: Delta | RequestOutput | Failure | EngineStats) -> None:
        if isinstance(news, EngineStats):
            self.health.hear(news)
        elif not isinstance(news, Delta):
            self._settle(news)
        elif (order := self._sent.get(news.id)) and order.listener:
            order.listener(news)

    def _settle(self, outcome: RequestOutput | Failure) -> None:
        order = self._sent.pop(outcome.id, None)
        if order and not order.outcome.cancelled():
            order.outcome.set_result(outcome)
            if isinstance(outcome, RequestOutput):
                self.health.count(outcome)

    def _suspect_all(self, error: ChildLostError) -> None:
        alone = len(self._sent) == 1
        for request_id, order in list(self._sent.items()):
            order.suspect = True
            order.strikes += alone
            if order.strikes == STRIKES:
                message = f"the engine {error} on this job, twice, with no other job running"
                self._settle(Failure(request_id, "engine_error", message))
        self._unsent, self._sent = self._sent | self._unsent, {}
