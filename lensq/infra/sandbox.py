"""The one way to run a child that reads untrusted input, which may crash it or take it over.

The child is tethered, inherits no credentials, has a memory limit and a deadline, and replies in
JSON that the parent validates. It still runs as the parent's user, with its files and network.
"""

import asyncio
import os
import re
import resource
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Annotated, Any

import pybase64
from pydantic import PlainSerializer, PlainValidator, SerializationInfo, TypeAdapter, ValidationInfo

from lensq.infra.ipc import Child, ChildLostError, Frame, Parent, SharedMemory

# The only environment variables that a sandbox inherits.
_INHERITED = re.compile(
    r"PATH|HOME|LANG|TZ|TMPDIR|XDG_CACHE_HOME|LD_LIBRARY_PATH|LD_PRELOAD|LENSQ_LOG_FORMAT"
    r"|TOKENIZERS_PARALLELISM|(PYTHON|LC_|OMP_|GOMP_|RAYON_|NUMBA_|PILLOW_|MALLOC_).*"
)
_ONE_BLAS_THREAD = {"OPENBLAS_NUM_THREADS": "1"}  # each thread's buffer counts against the limit


def _write_payload(payload: bytes | SharedMemory, info: SerializationInfo[Any]) -> str | int:
    if isinstance(payload, bytes):
        return pybase64.b64encode_as_string(payload)
    info.context.append(payload)
    return len(info.context) - 1


def _read_payload(value: object, info: ValidationInfo[Any]) -> bytes | SharedMemory:
    if isinstance(value, str):
        return pybase64.b64decode(value, validate=True)
    shared: list[SharedMemory] = info.context
    with suppress(OSError):
        if isinstance(value, int) and 0 <= value < len(shared) and shared[value].is_sealed():
            return shared[value]
    raise ValueError("a payload must be base64, or the index of sealed shared memory")


# Binary data in a reply.
Payload = Annotated[
    bytes | SharedMemory, PlainValidator(_read_payload), PlainSerializer(_write_payload)
]


class Sandbox[Reply](Child):
    max_reply_bytes = 2**25  # shared memory aside

    def __init__(
        self,
        command: list[str],
        replies: TypeAdapter[Reply],
        memory_bytes: int,
        default_env: Mapping[str, str] | None = None,
    ) -> None:
        inherited = {name: x for name, x in os.environ.items() if _INHERITED.fullmatch(name)}
        super().__init__(command, {**_ONE_BLAS_THREAD, **(default_env or {}), **inherited})
        self._replies = replies
        if (own_limit := resource.getrlimit(resource.RLIMIT_DATA)[0]) != resource.RLIM_INFINITY:
            memory_bytes = min(memory_bytes, own_limit)
        with suppress(ProcessLookupError):  # the first `ask` reports it
            resource.prlimit(self.process.pid, resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
            resource.prlimit(self.process.pid, resource.RLIMIT_CORE, (0, 0))

    async def ask(self, task: object, seconds: float) -> Reply:
        """Raises `ChildLostError`."""
        self.send(task)
        reply: Reply = await self.receive(seconds)
        return reply

    def _decode(self, data: bytes, shared: list[SharedMemory]) -> Reply:
        return self._replies.validate_json(data, context=shared)


class SandboxParent[Reply](Parent):
    """The sandboxed child's end."""

    def __init__(self, replies: TypeAdapter[Reply]) -> None:
        super().__init__()
        self._replies = replies

    def _encode(self, message: Reply) -> Frame:
        shared: list[SharedMemory] = []
        return self._replies.dump_json(message, context=shared), shared


class SandboxPool[Reply]:
    """Sandboxes that any thread may ask. Each starts when it is first needed, and is reused."""

    def __init__(
        self, size: int, command: list[str], replies: TypeAdapter[Reply], memory_bytes: int
    ) -> None:
        self._command, self._replies, self._memory_bytes = command, replies, memory_bytes
        self._threads, self._own = ThreadPoolExecutor(size, "sandbox"), threading.local()

    def ask(self, task: object, seconds: float) -> Reply:
        """Wait for a free sandbox. Raises `ChildLostError`, with the child's exit code."""
        return self._threads.submit(lambda: asyncio.run(self._ask(task, seconds))).result()

    async def _ask(self, task: object, seconds: float) -> Reply:
        sandbox: Sandbox[Reply] | None = getattr(self._own, "sandbox", None)
        if sandbox is None or sandbox.process.exit_code() is not None:
            if sandbox:
                sandbox.stop()
            sandbox = self._own.sandbox = Sandbox(self._command, self._replies, self._memory_bytes)
        try:
            return await sandbox.ask(task, seconds)
        except ChildLostError as error:
            error.exit_code = sandbox.stop()
            raise
