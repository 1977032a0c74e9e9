"""Compile a caller's schema in a sandbox first, since the compiler may hang or crash on it.

The API tries a recipe's schema before it accepts a batch, and a worker tries each schema before its
engine sees it.
"""

import json
import signal
import threading
from functools import lru_cache

from pydantic import TypeAdapter

from lensq.infra.ipc import ChildLostError, ChildSilentError
from lensq.infra.processes import python_module
from lensq.infra.sandbox import SandboxParent, SandboxPool
from lensq.infra.store.base import BusyError
from lensq.protocol.answer_forms import SCHEMA_SECONDS
from lensq.protocol.errors import JobError
from lensq.protocol.recipe import Recipe

SANDBOXES, TRIES = 2, 2
MEMORY_BYTES = 2**30
WAIT_SECONDS = 2  # for a free sandbox
DEADLINE_SECONDS = 60  # SCHEMA_SECONDS counts CPU time, so only an overloaded machine reaches this
TOO_COSTLY = "the schema takes too much time or memory to compile"
# How the child ends at its limits of time, memory and stack. Any other end is not the schema's.
AT_A_LIMIT = (-signal.SIGPROF, -signal.SIGABRT, -signal.SIGSEGV)
REPLIES = TypeAdapter[str | None](str | None)

_sandboxes = SandboxPool(SANDBOXES, python_module("lensq.grammar.trial"), REPLIES, MEMORY_BYTES)
_free_sandboxes = threading.Semaphore(SANDBOXES)


def try_schema(recipe: Recipe) -> None:
    """Raises `JobError`, or `BusyError`."""
    if recipe.wants_json and (fault := schema_fault(json.dumps(recipe.schema_).encode())):
        raise JobError("invalid_schema", fault)


@lru_cache(maxsize=64)
def schema_fault(schema: bytes) -> str | None:
    """Why the schema cannot be used. With no verdict it raises `BusyError`, and caches nothing."""
    for _ in range(TRIES):
        if not _free_sandboxes.acquire(timeout=WAIT_SECONDS):
            raise BusyError("other schemas are being compiled")
        try:
            return _sandboxes.ask(schema, DEADLINE_SECONDS)
        except ChildSilentError:
            raise BusyError("there was no time to compile the schema") from None
        except ChildLostError as error:
            if (exit_code := error.exit_code) in AT_A_LIMIT:
                return TOO_COSTLY
        finally:
            _free_sandboxes.release()
    raise BusyError(f"the schema's compiler was stopped with exit code {exit_code}")


def _compile(schema: bytes) -> str | None:
    """Runs in the sandbox, which SIGPROF kills after `SCHEMA_SECONDS` of CPU time."""
    from lensq.grammar import schemas

    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, SCHEMA_SECONDS)
    try:
        schemas.check(schema)
    except MemoryError, RecursionError:
        return TOO_COSTLY
    except BaseException as error:  # a panic in the compiler is not an `Exception`
        return str(error).encode(errors="backslashreplace").decode()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return None


if __name__ == "__main__":
    parent = SandboxParent(REPLIES)
    while True:
        parent.send(_compile(parent.receive()))
