"""Both ends of the line between the worker and one of its child processes.

The child's standard output is a socket, which carries pickles both ways, each after its length.
What the worker sends in one turn of its loop travels as one list, so the child is woken once.
"""

import asyncio
import gc
import os
import pickle
import signal
import socket
import struct
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from lensq.engine.request import ModelError
from lensq.infra.logs import start_logging
from lensq.infra.processes import Tethered, python_module

START_TRIES = 2  # whatever killed one child may well meet the next while it loads
TUNING = {
    # An engine's thread soon yields its core, which another of them may be waiting for.
    "GOMP_SPINCOUNT": "1500",
    # Pillow keeps so many blocks of 16 MiB, and so need not fault in memory for each photo.
    "PILLOW_BLOCKS_MAX": "8",
}
_LENGTH = struct.Struct("Q")


class WorkerError(Exception):
    """The worker cannot go on. The message is meant for the operator."""


class ChildLostError(Exception):
    """The child died, or was silent for too long."""


class ChildSilentError(ChildLostError):
    pass


class Child:
    """The worker's end."""

    def __init__(
        self, pid: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.pid, self._reader, self._writer = pid, reader, writer
        self._unsent: list[object] = []

    @property
    def gone(self) -> bool:
        return self._reader.at_eof() or self._writer.is_closing()

    def give_up(self, cause: str) -> None:
        """Make `receive` fail."""
        self._reader.set_exception(ChildSilentError(cause))

    def send(self, message: object) -> None:
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent.append(message)

    def _flush(self) -> None:
        messages, self._unsent = self._unsent, []
        if not self._writer.is_closing():  # else the next `receive` reports it
            self._writer.writelines(_frame(messages))

    async def receive(self, patience: float | None) -> Any:
        try:
            async with asyncio.timeout(patience):
                (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
                return pickle.loads(await self._reader.readexactly(length))
        except TimeoutError as error:
            raise ChildSilentError(f"did not answer in {patience:g} seconds") from error
        except (EOFError, OSError) as error:
            raise ChildLostError("crashed or ran out of memory") from error


def command_for(module: str) -> list[str]:
    return python_module("lensq.workers.child_main", module)


@asynccontextmanager
async def start_child(module: str, setup: object) -> AsyncIterator[tuple[Child, Any]]:
    """Run `module` and send it `setup`. Yields it with its first message, and then kills it."""
    for tries_left in reversed(range(START_TRIES)):
        async with _running(module) as child:
            child.send(setup)
            try:
                greeting = await child.receive(patience=None)  # it may be downloading a model
            except ChildLostError as error:
                if tries_left:
                    continue
                raise WorkerError(f"{module} {error} while it started") from error
            if isinstance(greeting, WorkerError):
                raise greeting
            yield child, greeting
            return


@asynccontextmanager
async def _running(module: str) -> AsyncIterator[Child]:
    ours, theirs = socket.socketpair()
    with theirs:
        process = Tethered(command_for(module), theirs.fileno(), env=TUNING | os.environ)
    try:
        reader, writer = await asyncio.open_connection(sock=ours, limit=2**24)
        try:
            yield Child(process.pid, reader, writer)
        finally:
            writer.transport.abort()
    finally:
        process.stop()


class Parent:
    """The child's end. One thread may receive while another sends."""

    def __init__(self) -> None:
        self._socket = socket.socket(fileno=os.dup(1))
        os.dup2(2, 1)  # whatever a library prints must not land on the line
        self._incoming, self._unread = self._socket.makefile("rb"), deque[Any]()
        start_logging(os.environ.get("LENSQ_LOG_FORMAT", "text"))
        # An init system may signal every process, but the worker needs us during its grace time.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

    @contextmanager
    def loading(self, model: str) -> Iterator[None]:
        """Whatever goes wrong in this block is reported to the worker, and ends this process."""
        try:
            yield
        except Exception as error:
            cause = f"{model} could not be loaded: {type(error).__name__}: {error}"
            self.send(WorkerError(str(error) if isinstance(error, ModelError) else cause))
            os._exit(1)

    def greet(self, message: object) -> None:
        """Say that loading is over."""
        gc.freeze()
        gc.enable()
        self.send(message)

    def send(self, message: object) -> None:
        try:
            self._socket.sendall(b"".join(_frame(message)))
        except OSError:
            os._exit(0)  # the worker is gone

    def receive(self) -> Any:
        if not self._unread:
            try:
                (length,) = _LENGTH.unpack(self._incoming.read(_LENGTH.size))
                self._unread += pickle.loads(self._incoming.read(length))
            except OSError, struct.error, pickle.UnpicklingError, EOFError:
                os._exit(0)  # the worker is gone
        return self._unread.popleft()


def _frame(message: object) -> tuple[bytes, bytes]:
    data = pickle.dumps(message, protocol=5)
    return _LENGTH.pack(len(data)), data
