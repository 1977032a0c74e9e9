"""Small JPEGs of untrusted files. A sandbox draws them, so the API itself decodes nothing."""

from dataclasses import dataclass

from pydantic import ConfigDict, TypeAdapter

from lensq.infra.ipc import ChildLostError
from lensq.infra.processes import python_module
from lensq.infra.sandbox import SandboxPool
from lensq.protocol.errors import JobError, Problem

SANDBOXES, SECONDS = 2, 20
MEMORY_BYTES = 3 * 2**30  # the largest image that lensq reads, and two copies
REPLIES = TypeAdapter[Problem | bytes](
    Problem | bytes, config=ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
)


@dataclass(frozen=True)
class DrawThumbnail:
    data: bytes
    page: int
    side: int  # the most pixels each way


class Thumbnails:
    """Any thread may call it."""

    def __init__(self, seconds: float = SECONDS) -> None:
        self.seconds, command = seconds, python_module("lensq.media.thumbnail_main")
        self._sandboxes = SandboxPool(SANDBOXES, command, REPLIES, MEMORY_BYTES)

    def draw(self, data: bytes, page: int, side: int) -> bytes:
        """Raises `JobError`."""
        try:
            reply = self._sandboxes.ask(DrawThumbnail(data, page, side), self.seconds)
        except ChildLostError as error:
            message = "the image takes too much time or memory to draw"
            raise JobError("invalid_image", message) from error
        if isinstance(reply, Problem):
            raise JobError.of(reply)
        return reply
