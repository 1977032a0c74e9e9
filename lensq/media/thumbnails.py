"""Small JPEGs of untrusted files. The API decodes nothing: children do, with a time limit."""

import os
import queue
from multiprocessing import Pipe

from lensq.infra.processes import Tethered, python_module
from lensq.protocol.errors import JobError, Problem

CHILDREN, SECONDS = 2, 20
MOST_BYTES = 2**24  # of an answer


class _Child:
    def __init__(self) -> None:
        self._line, theirs = Pipe()
        env = {name: "" for name in os.environ if name.startswith(("LENSQ_", "AWS_"))}  # no keys
        with theirs:
            command = python_module("lensq.media.thumbnail_main")
            self.process = Tethered(command, theirs.fileno(), env | {"OPENBLAS_NUM_THREADS": "1"})

    def ask(self, data: bytes, page: int, side: int, seconds: float) -> bytes:
        """What comes back is plain bytes, never a pickle: the file may have taken over."""
        self._line.send((data, page, side))
        if not self._line.poll(seconds):
            raise TimeoutError
        return self._line.recv_bytes(MOST_BYTES)

    def stop(self) -> None:
        self.process.stop()
        self._line.close()


class Thumbnails:
    """Any thread may call it. A child starts when it is first needed, and ends with the API."""

    def __init__(self, seconds: float = SECONDS) -> None:
        self.seconds = seconds
        self._idle = queue.LifoQueue[_Child | None]()
        for _ in range(CHILDREN):
            self._idle.put(None)

    def draw(self, data: bytes, page: int, side: int) -> bytes:
        """At most `side` pixels each way. Raises `JobError`."""
        child = self._idle.get()
        try:
            if child and child.process.exit_code() is not None:
                child.stop()
                child = None
            child = child or _Child()
            try:
                answer = child.ask(data, page, side, self.seconds)
            except (EOFError, OSError) as error:
                child.stop()
                child = None
                message = "the image takes too much time or memory to draw"
                raise JobError("invalid_image", message) from error
        finally:
            self._idle.put(child)
        if answer.startswith(b"{"):
            problem = Problem.model_validate_json(answer)
            raise JobError(problem.code, problem.message)
        return answer
