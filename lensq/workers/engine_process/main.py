"""The engine process. One thread receives commands, one compiles schemas, and one runs steps."""

import os
import queue
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch

from lensq.engine.checkpoint import SMALL_FILES, Checkpoint
from lensq.engine.core.scheduler import Scheduler
from lensq.engine.engine import Engine
from lensq.engine.executor.runtime_config import find_device
from lensq.engine.inputs.vocabulary import Vocabulary
from lensq.engine.request import Failure, Request, RequestError, TokenMask
from lensq.grammar.masks import Grammars
from lensq.infra.ipc import Parent
from lensq.infra.processes import usable_cores
from lensq.workers.child import loading
from lensq.workers.engine_process.fingerprint import digest_of_files, system_fingerprint
from lensq.workers.model_choice import Loaded, ModelChoice
from lensq.workers.packed_prompt import unpack_prompt
from lensq.workers.protocol import CancelRequest, EngineCommand, EngineStats, LocalCheckpoint

STATS_SECONDS = 1
IDLE_SECONDS = 5  # an idle engine reports this often, so that silence always means trouble
COMPILER_STACK_BYTES = 64 * 2**20  # more than a schema trial has, so what compiled there does here


def main() -> None:
    parent = Parent()
    choice: ModelChoice = parent.receive()
    devices = choice.worker_devices or [choice.device]
    torch.set_num_threads(min(torch.get_num_threads(), usable_cores()) // len(devices) or 1)
    with loading(parent, choice.model):
        for name in devices:  # so that no engine downloads a model that another cannot run
            find_device(name)
        checkpoint = Checkpoint(*choice.source)
        parent.send([LocalCheckpoint(checkpoint.name, str(checkpoint.folder), choice.max_pixels)])
        # A folder is hashed while it loads. The hub's weights come only once the model is accepted.
        is_folder = Path(choice.model).is_dir()
        hashing = ThreadPoolExecutor(1).submit(_digest_of, checkpoint) if is_folder else None
        engine = Engine(checkpoint, choice)
        files = hashing.result() if hashing else _digest_of(checkpoint)
    runtime = engine.runtime
    device, precision = str(runtime.device), runtime.precision
    fingerprint = system_fingerprint(files, precision, choice.max_pixels)
    parent.send([Loaded(device, precision, fingerprint, runtime.step_sequences, runtime.fallbacks)])
    inbox, meter = _Inbox(parent, engine.vocabulary), _Meter(engine.scheduler)
    while True:
        refused, started = inbox.deliver_to(engine), time.monotonic()
        outcomes = refused or engine.step()
        parent.send([*engine.take_deltas(), *outcomes, *meter.stats_after(started)])


def _digest_of(checkpoint: Checkpoint) -> str:
    small = (path for pattern in SMALL_FILES for path in checkpoint.folder.glob(pattern))
    visible = [x for x in small if x.is_file() and x.name[0] != "."]
    return digest_of_files(visible + checkpoint.weight_files())


type _Ready = tuple[Request, TokenMask | None] | CancelRequest | Failure


def _exit_after(failure: threading.ExceptHookArgs) -> None:
    """Without either thread, the engine would look healthy and answer nothing."""
    traceback.print_exception(failure.exc_value)
    os._exit(1)


class _Inbox:
    """Unpacks prompts, and compiles schemas and predictions, on threads that no step waits for."""

    def __init__(self, parent: Parent, vocabulary: Vocabulary) -> None:
        self._parent, self._vocabulary, self._grammars = parent, vocabulary, Grammars(vocabulary)
        self._ready = queue.SimpleQueue[_Ready]()
        self._uncompiled = queue.SimpleQueue[EngineCommand]()
        threading.excepthook = _exit_after
        threading.Thread(target=self._keep_receiving, daemon=True).start()
        threading.stack_size(COMPILER_STACK_BYTES)
        threading.Thread(target=self._keep_compiling, daemon=True).start()

    def deliver_to(self, engine: Engine) -> list[Failure]:
        """Hand over all that is ready, and return what was refused. An idle engine waits here."""
        refused: list[Failure] = []
        with suppress(queue.Empty):
            while True:
                match self._ready.get(block=not (engine.busy or refused), timeout=IDLE_SECONDS):
                    case CancelRequest(request_id):
                        engine.cancel(request_id)
                    case Failure() as failure:
                        refused.append(failure)
                    case request, mask:
                        try:
                            engine.add(request, mask)
                        except RequestError as error:
                            refused.append(Failure(request.id, error))
        return refused

    def _keep_receiving(self) -> None:
        while True:
            self._route(self._parent.receive())

    def _route(self, commands: list[EngineCommand]) -> None:
        """A cancel goes into both queues, since its request may be in either."""
        for command in commands:
            if isinstance(command, CancelRequest) or command.schema or command.prediction:
                self._uncompiled.put(command)
            if isinstance(command, CancelRequest) or not (command.schema or command.prediction):
                self._ready.put(self._prepare(command))

    def _keep_compiling(self) -> None:
        """Each schema has passed a trial with a time limit, so none can hang this thread."""
        while True:
            self._ready.put(self._prepare(self._uncompiled.get()))

    def _prepare(self, command: EngineCommand) -> _Ready:
        if isinstance(command, CancelRequest):
            return command
        try:
            prompt = unpack_prompt(command.prompt, self._vocabulary.size)
            mask = self._grammars.mask(command.schema, command.tenant) if command.schema else None
        except RequestError as error:
            return Failure(command.id, error)
        if not command.prediction:
            return command.with_prompt(prompt), mask
        return command.with_prompt(
            prompt, self._vocabulary.predicted_tokens(command.prediction)
        ), mask


class _Meter:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._since = scheduler, time.monotonic()
        self._busy, self._preemptions = 0.0, 0

    def stats_after(self, step_started: float) -> list[EngineStats]:
        now, scheduler = time.monotonic(), self._scheduler
        self._busy += now - step_started
        if now - self._since < STATS_SECONDS:
            return []
        idle, used = now - self._since - self._busy, scheduler.cache.usage
        stats = EngineStats(self._busy, idle, scheduler.preemptions - self._preemptions, used)
        self._since, self._busy, self._preemptions = now, 0, scheduler.preemptions
        return [stats]


if __name__ == "__main__":
    main()
