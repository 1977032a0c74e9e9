"""The supervisor's side of the engine process.

It holds each request, with its packed prompt, until the request ends. If the engine dies, the
requests that it had are sent to the next engine one at a time.
"""

import asyncio
import itertools
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

import psutil

from lensq.engine.request import Delta, Failure, RequestError, RequestOutput
from lensq.infra.ipc import MAX_SHARED, Child, ChildLostError, ChildSilentError
from lensq.workers.child import DEFAULT_ENV, Pending, WorkerError, blame, expect, supervise
from lensq.workers.health import EngineHealth, WorkerHealth
from lensq.workers.model_choice import Loaded, ModelChoice
from lensq.workers.protocol import (
    AddRequest,
    CancelRequest,
    EngineCommand,
    EngineEvent,
    EngineStats,
    LocalCheckpoint,
)

FROZEN_SECONDS = 30  # of silence with no use of the processor either
FROZEN_TURNS = 10  # that make up that time, so that a pause of the whole machine counts as one
STEP_SECONDS = 300
RELOAD_SECONDS = 300  # beyond twice the time of the first load
CPU_SLOWNESS = 24  # a few cores can need most of an hour for one large image

type _Pending = Pending[AddRequest, RequestOutput | RequestError]


class EngineClient:
    def __init__(self, choice: ModelChoice, health: WorkerHealth | None = None) -> None:
        self._health, self._state, self._choice = health or WorkerHealth(), EngineHealth(), choice
        self._health.engines.append(self._state)
        self.checkpoint, self.loaded = asyncio.Future[LocalCheckpoint](), asyncio.Future[Loaded]()
        self._child: Child | None = None
        self._reload_seconds: float | None = None
        self._unsent: dict[str, _Pending] = {}  # suspects first
        self._sent: dict[str, _Pending] = {}
        self._listeners: dict[str, Callable[[Delta], None] | None] = {}
        self._commands: list[EngineCommand] = []  # sent together, once the loop's turn is over

    @property
    def rows(self) -> int:
        return len(self._listeners)

    @property
    def is_working(self) -> bool:
        """False while it restarts, and then while it runs the last engine's requests one by one."""
        first = next(iter((self._sent or self._unsent).values()), None)
        return self._child is not None and not (first and first.suspect)

    async def answer(
        self, request: AddRequest, listener: Callable[[Delta], None] | None = None
    ) -> RequestOutput | RequestError:
        """Cancelling the caller cancels the request. After a restart, deltas begin anew."""
        pending: _Pending = Pending(request)
        self._unsent[request.id], self._listeners[request.id] = pending, listener
        self._send_requests()
        try:
            return await pending.result
        finally:
            del self._listeners[request.id]
            self._unsent.pop(request.id, None)
            if self._sent.pop(request.id, None):
                self._send(CancelRequest(request.id))
            self._send_requests()

    async def keep_running(self) -> NoReturn:
        """Raises `WorkerError` if the engine cannot start as the same model."""
        start = partial(Child, env=DEFAULT_ENV | os.environ)
        module, name = "lensq.workers.engine_process.main", "the engine"
        if len(self._choice.worker_devices) > 1:
            name += f" on {self._choice.device}"
        await supervise(name, module, start, self._load, self._serve)

    async def _load(self, child: Child) -> None:
        """The first load has no deadline, since it may download the model."""
        self._state.loading_since = started = time.monotonic()
        child.send(self._choice)
        checkpoint = expect(LocalCheckpoint, await child.receive(self._reload_seconds))
        if not self.checkpoint.done():
            self.checkpoint.set_result(checkpoint)
        loaded = expect(Loaded, await child.receive(self._reload_seconds))
        if not self.loaded.done():
            self._reload_seconds = RELOAD_SECONDS + 2 * (time.monotonic() - started)
            self.loaded.set_result(loaded)
        elif loaded.fingerprint != self.loaded.result().fingerprint:
            raise WorkerError(f"{self._choice.model} changed while in use; start again")
        self._state.stuck, self._state.loading_since = False, None
        self._state.fallbacks = loaded.fallbacks

    async def _serve(self, child: Child) -> None:
        seconds = STEP_SECONDS * (CPU_SLOWNESS if self.loaded.result().device == "cpu" else 1)
        self._child = child
        try:
            self._send_requests()
            while True:
                for event in await _next_step(child, seconds):
                    self._handle(event)
        except ChildLostError as error:
            self._state.stuck |= isinstance(error, ChildSilentError)
            message = f"the engine {error} on this job, twice, with no other job running"
            suspects = blame(self._sent.values(), RequestError("engine_error", message))
            self._unsent, self._sent = {x.task.id: x for x in suspects} | self._unsent, {}
            raise
        finally:
            self._child, self._commands = None, []

    def _send_requests(self) -> None:
        while self._child and self._unsent:
            pending = next(iter(self._unsent.values()))
            if self._sent and (pending.suspect or next(iter(self._sent.values())).suspect):
                return
            self._sent[pending.task.id] = self._unsent.pop(pending.task.id)
            self._send(pending.task)

    def _send(self, command: EngineCommand) -> None:
        if not self._commands:
            asyncio.get_running_loop().call_soon(self._flush)
        self._commands.append(command)

    def _flush(self) -> None:
        commands, self._commands = self._commands, []
        if self._child:
            for batch in itertools.batched(commands, MAX_SHARED, strict=False):
                self._child.send(batch)

    def _handle(self, event: EngineEvent) -> None:
        match event:
            case EngineStats():
                self._health.add_stats(self._state, event)
            case Delta() if listener := self._listeners.get(event.id):
                listener(event)
            case Failure() if pending := self._sent.pop(event.id, None):
                pending.settle(event.error)
            case RequestOutput() if pending := self._sent.pop(event.id, None):
                pending.settle(event)
                self._health.count(event)


async def _next_step(child: Child, seconds: float) -> list[EngineEvent]:
    """A deadlock uses no CPU time, so it shows long before the deadline of a slow step."""
    turn, cpu_seconds = min(FROZEN_SECONDS / FROZEN_TURNS, seconds), list[float]()
    for _ in range(math.ceil(seconds / turn)):
        with suppress(ChildSilentError):
            events: list[EngineEvent] = await child.receive(turn)
            return events
        cpu_seconds.append(sum(psutil.Process(child.process.pid).cpu_times()[:2]))
        if len(cpu_seconds) > FROZEN_TURNS and cpu_seconds[-1] - cpu_seconds.pop(0) < turn / 10:
            raise ChildSilentError(f"froze for {FROZEN_SECONDS:g} seconds")
    raise ChildSilentError(f"did not answer in {seconds:g} seconds")
