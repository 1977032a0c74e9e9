"""The child that runs the engine. It takes requests and ids to cancel, and sends their news."""

import queue
import threading
import time
from contextlib import suppress
from pathlib import Path

import torch

from lensq.engine.checkpoint import SMALL_FILES, Checkpoint
from lensq.engine.core.scheduler import Scheduler
from lensq.engine.engine import Engine
from lensq.engine.request import Failure, Request, RequestError, RequestOutput, TokenMask
from lensq.grammar.masks import Grammars
from lensq.infra.processes import usable_cores
from lensq.protocol.errors import JobError
from lensq.workers.child import Parent
from lensq.workers.engine_process.fingerprint import digest_of_files, system_fingerprint
from lensq.workers.health import EngineStats
from lensq.workers.model_choice import Loaded, ModelChoice
from lensq.workers.schema_request import SchemaRequest

PULSE_SECONDS = 1
IDLE_SECONDS = 5  # an idle engine reports this often, so that silence always means trouble
COMPILER_STACK_BYTES = 64 * 2**20  # more than a preprocessor has, so what compiled there does here

Inbox = queue.SimpleQueue[tuple[Request, TokenMask | None] | Failure | str]
Uncompiled = queue.SimpleQueue[SchemaRequest | str]


def main() -> None:
    parent = Parent()
    choice: ModelChoice = parent.receive()
    torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
    with parent.loading(choice.model):
        checkpoint = Checkpoint(*choice.source)
        engine = Engine(checkpoint, choice.options)
        files = digest_of_files(_files_of(checkpoint))
    device, precision = str(engine.runtime.device), engine.runtime.precision
    fingerprint = system_fingerprint(files, precision, choice.max_pixels)
    parent.greet(Loaded(device, precision, fingerprint, engine.runtime.step_sequences))
    inbox, uncompiled, grammars = Inbox(), Uncompiled(), Grammars(engine.vocabulary)
    threading.Thread(target=_receive, args=(parent, inbox, uncompiled), daemon=True).start()
    threading.stack_size(COMPILER_STACK_BYTES)
    threading.Thread(target=_compile, args=(grammars, inbox, uncompiled), daemon=True).start()
    meter = _Meter(engine.scheduler)
    while True:
        refused, started = _take_orders(engine, inbox), time.monotonic()
        outcomes = refused or engine.step()
        parent.send([*engine.take_deltas(), *outcomes, *meter.pulse_after(started)])


def _files_of(checkpoint: Checkpoint) -> list[Path]:
    small = (path for pattern in SMALL_FILES for path in checkpoint.folder.glob(pattern))
    return [x for x in small if x.is_file() and x.name[0] != "."] + checkpoint.weight_files()


class _Meter:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._since = scheduler, time.monotonic()
        self._busy, self._preemptions = 0.0, 0

    def pulse_after(self, step_started: float) -> list[EngineStats]:
        now, scheduler = time.monotonic(), self._scheduler
        self._busy += now - step_started
        if now - self._since < PULSE_SECONDS:
            return []
        idle, used = now - self._since - self._busy, 1 - scheduler.pool.free / scheduler.pool.size
        pulse = EngineStats(self._busy, idle, scheduler.preemptions - self._preemptions, used)
        self._since, self._busy, self._preemptions = now, 0, scheduler.preemptions
        return [pulse]


def _receive(parent: Parent, inbox: Inbox, uncompiled: Uncompiled) -> None:
    """A cancellation goes both ways, so that it cannot overtake its request."""
    while True:
        order = parent.receive()
        if isinstance(order, SchemaRequest | str):
            uncompiled.put(order)
        if not isinstance(order, SchemaRequest):
            inbox.put(order if isinstance(order, str) else (order, None))


def _compile(grammars: Grammars, inbox: Inbox, uncompiled: Uncompiled) -> None:
    """A preprocessor has compiled each schema within a deadline, so none of them can hang here."""
    while True:
        order = uncompiled.get()
        inbox.put(order if isinstance(order, str) else _with_mask(grammars, order))


def _with_mask(grammars: Grammars, request: SchemaRequest) -> tuple[Request, TokenMask] | Failure:
    try:
        return request, grammars.mask(request.schema, request.tenant)
    except (JobError, RequestError) as error:
        return Failure(request.id, error.code, error.message)
    except Exception as error:
        message = f"compiling the schema failed: {type(error).__name__}: {error}"
        return Failure(request.id, "engine_error", message)


def _take_orders(engine: Engine, inbox: Inbox) -> list[RequestOutput | Failure]:
    refused: list[RequestOutput | Failure] = []
    with suppress(queue.Empty):
        while True:
            order = inbox.get(block=not (engine.busy or refused), timeout=IDLE_SECONDS)
            if isinstance(order, str):
                engine.cancel(order)
            elif isinstance(order, Failure):
                refused.append(order)
            else:
                try:
                    engine.add(*order)
                except RequestError as error:
                    refused.append(Failure(order[0].id, error.code, error.message))
    return refused


if __name__ == "__main__":
    main()
