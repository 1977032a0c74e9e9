"""Keep a worker's child process running, and find the row to blame when one dies."""

import asyncio
import gc
import logging
import os
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NoReturn

from lensq.engine.request import ModelError
from lensq.infra.ipc import Child, ChildLostError, Parent
from lensq.infra.processes import python_module
from lensq.workers.protocol import LoadFailed

log = logging.getLogger(__name__)

START_TRIES = 2  # whatever killed one child may also kill the next while it loads
STRIKES = 2
DEFAULT_ENV = {
    # An idle OpenMP thread soon yields its core, which another thread may be waiting for.
    "GOMP_SPINCOUNT": "1500",
    # Pillow keeps this many blocks of 16 MiB, so it need not fault in memory for each photo.
    "PILLOW_BLOCKS_MAX": "8",
}


class WorkerError(Exception):
    """The worker cannot go on. The message is meant for the operator."""


@dataclass
class Pending[Task, Result]:
    """A task that a child has not answered yet."""

    task: Task
    result: asyncio.Future[Result] = field(default_factory=asyncio.Future)
    suspect: bool = False  # a child died while it had this task, so the task now runs alone
    strikes: int = 0  # children that died with no other task

    def settle(self, result: Result) -> None:
        if not self.result.done():
            self.result.set_result(result)


def blame[Task, Result](
    running: Collection[Pending[Task, Result]], failure: Result
) -> list[Pending[Task, Result]]:
    """A child died while it ran these tasks. Return those that must run again, each alone.

    A task that has killed `STRIKES` children alone ends with `failure` instead.
    """
    for pending in running:
        pending.suspect = True
        pending.strikes += len(running) == 1
        if pending.strikes == STRIKES:
            pending.settle(failure)
    return [pending for pending in running if not pending.result.done()]


def command_for(module: str) -> list[str]:
    return python_module("lensq.workers.child_main", module)


async def supervise[C: Child](
    name: str,
    module: str,
    start: Callable[[list[str]], C],
    load: Callable[[C], Awaitable[None]],
    serve: Callable[[C], Awaitable[None]],
) -> NoReturn:
    """Run `module`, and again whenever it is lost. Raises `WorkerError` if it cannot load."""
    failed_starts = 0
    while True:
        child, failed_starts = start(command_for(module)), failed_starts + 1
        try:
            await load(child)
            failed_starts = 0
            await serve(child)
        except ChildLostError as error:
            if failed_starts == START_TRIES:
                raise WorkerError(f"{name} {error} while it started") from error
            log.warning("%s %s; starting another", name, error)
        finally:
            child.stop()


def expect[Reply](kind: type[Reply], replies: Sequence[object]) -> Reply:
    """The one reply of a child that is loading."""
    match replies:
        case [LoadFailed(message)]:
            raise WorkerError(message)
        case [reply] if isinstance(reply, kind):
            return reply
    raise ChildLostError("sent a malformed reply")


@contextmanager
def loading(parent: Parent, model: str) -> Iterator[None]:
    """For the child: an error in this block is reported to the supervisor, and ends the process."""
    try:
        yield
    except Exception as error:
        cause = f"{model} could not be loaded: {type(error).__name__}: {error}"
        parent.send([LoadFailed(str(error) if isinstance(error, ModelError) else cause)])
        os._exit(1)
    gc.freeze()
    gc.enable()  # child_main.py turned it off
