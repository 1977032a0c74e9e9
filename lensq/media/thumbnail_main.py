"""The child that draws thumbnails. Its standard output is a socket to the API."""

import io
import os
import resource
from multiprocessing.connection import Connection

from lensq.media.images import count_pages, pictures_of
from lensq.media.source import DocumentPage
from lensq.protocol.errors import JobError

MEMORY_BYTES = 3 * 2**30  # the largest image that lensq reads, and two copies
QUALITY = 82


def draw(data: bytes, page: int, side: int) -> bytes:
    """A JPEG, or else a `Problem` as JSON."""
    try:
        if page > 1 and page > (count_pages(data) or 1):
            raise JobError("invalid_request", f"the file has no page {page}")
        [picture] = pictures_of(DocumentPage(data, page), side)
    except JobError as error:
        return error.problem.model_dump_json().encode()
    picture.thumbnail((side, side))
    picture.info.clear()  # a comment in the file would be copied
    picture.save(jpeg := io.BytesIO(), "JPEG", quality=QUALITY)
    return jpeg.getvalue()


def main() -> None:
    line = Connection(os.dup(1))
    os.dup2(2, 1)  # whatever a library prints must not land on the line
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    try:
        while True:
            line.send_bytes(draw(*line.recv()))
    except EOFError, OSError:  # the API is gone
        return


if __name__ == "__main__":
    main()
