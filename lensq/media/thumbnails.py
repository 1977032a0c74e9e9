"""Small JPEGs of untrusted files. A sandbox draws them, so the API itself decodes nothing."""

import io

from pydantic import ConfigDict, TypeAdapter

from lensq.infra.ipc import ChildLostError
from lensq.infra.processes import python_module
from lensq.infra.sandbox import SandboxParent, SandboxPool
from lensq.protocol.errors import JobError, Problem

SANDBOXES, SECONDS = 2, 20
MEMORY_BYTES = 3 * 2**30  # the largest image that lensq reads, and two copies
QUALITY = 82
REPLIES = TypeAdapter[Problem | bytes](
    Problem | bytes, config=ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
)

_sandboxes = SandboxPool(SANDBOXES, python_module("lensq.media.thumbnails"), REPLIES, MEMORY_BYTES)


def thumbnail_of(data: bytes, page: int, side: int) -> bytes:
    """At most `side` pixels each way. Any thread may call it. Raises `JobError`."""
    try:
        reply = _sandboxes.ask((data, page, side), SECONDS)
    except ChildLostError as error:
        message = "the image takes too much time or memory to draw"
        raise JobError("invalid_image", message) from error
    if isinstance(reply, Problem):
        raise JobError.of(reply)
    return reply


def _draw(data: bytes, page: int, side: int) -> bytes | Problem:
    """Runs in the sandbox, which alone imports the decoders."""
    from lensq.media.images import count_pages, pictures_of
    from lensq.media.source import DocumentPage

    try:
        if page > 1 and page > (count_pages(data) or 1):
            raise JobError("invalid_request", f"the file has no page {page}")
        [picture] = pictures_of(DocumentPage(data, page), side)
    except JobError as error:
        return error.problem
    picture.thumbnail((side, side))
    picture.info.clear()  # a comment in the file would be copied
    picture.save(jpeg := io.BytesIO(), "JPEG", quality=QUALITY)
    return jpeg.getvalue()


if __name__ == "__main__":
    parent = SandboxParent(REPLIES)
    while True:
        parent.send(_draw(*parent.receive()))
