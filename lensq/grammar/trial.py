"""Try a recipe's schema before a million rows depend on it, in a child that may hang or crash."""

import json
import resource
import signal
import subprocess
import sys
import threading
from functools import lru_cache

from lensq.infra.processes import python_module
from lensq.infra.store.base import BusyError
from lensq.protocol.answer_forms import SCHEMA_SECONDS
from lensq.protocol.errors import JobError
from lensq.protocol.recipe import Recipe

MEMORY_BYTES = 2**30
WAIT_SECONDS, MOST_SECONDS = 2, 60  # for a turn; and in all, on a machine that is overloaded
REFUSED = 3
TRIES = 2
TOO_COSTLY = "the schema takes too much time or memory to compile"
# How the child ends at its own limits of time, memory and stack. Any other end is not the schema's.
AT_A_LIMIT = (-signal.SIGXCPU, -signal.SIGABRT, -signal.SIGSEGV)

_turns = threading.Semaphore(2)


def try_schema(recipe: Recipe) -> None:
    """Raises `JobError`, or `BusyError`."""
    if recipe.wants_json and (fault := _fault_of(json.dumps(recipe.schema_))):
        raise JobError("invalid_schema", fault)


@lru_cache(maxsize=64)
def _fault_of(schema: str) -> str | None:
    """A trial that something else killed gives no verdict, and so nothing is cached."""
    for _ in range(TRIES):
        child = _trial(schema)
        if child.returncode in (0, REFUSED):
            return child.stdout.decode() if child.returncode else None
        if child.returncode in AT_A_LIMIT:
            return TOO_COSTLY
    raise BusyError(f"the schema's compiler was stopped with exit code {child.returncode}")


def _trial(schema: str) -> subprocess.CompletedProcess[bytes]:
    if not _turns.acquire(timeout=WAIT_SECONDS):
        raise BusyError("other schemas are being compiled")
    try:
        command, given = python_module(__name__), schema.encode()
        return subprocess.run(command, input=given, capture_output=True, timeout=MOST_SECONDS)
    except subprocess.TimeoutExpired:
        raise BusyError("there was no time to compile the schema") from None
    finally:
        _turns.release()


if __name__ == "__main__":
    from lensq.grammar import schemas

    # The soft limit sends SIGXCPU. The hard one's SIGKILL would look like anybody's.
    signal.signal(signal.SIGXCPU, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CPU, (SCHEMA_SECONDS, SCHEMA_SECONDS + 2))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES,) * 2)
    try:
        schemas.check(sys.stdin.buffer.read())
    except Exception as error:
        fault = TOO_COSTLY if isinstance(error, MemoryError | RecursionError) else str(error)
        sys.stdout.buffer.write(fault.encode(errors="backslashreplace"))
        sys.exit(REFUSED)
