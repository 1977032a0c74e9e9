"""The sandboxed process that draws thumbnails."""

import io

from lensq.infra.sandbox import SandboxParent
from lensq.media.images import count_pages, pictures_of
from lensq.media.source import DocumentPage
from lensq.media.thumbnails import REPLIES, DrawThumbnail
from lensq.protocol.errors import JobError, Problem

QUALITY = 82


def draw(task: DrawThumbnail) -> bytes | Problem:
    try:
        if task.page > 1 and task.page > (count_pages(task.data) or 1):
            raise JobError("invalid_request", f"the file has no page {task.page}")
        [picture] = pictures_of(DocumentPage(task.data, task.page), task.side)
    except JobError as error:
        return error.problem
    picture.thumbnail((task.side, task.side))
    picture.info.clear()  # a comment in the file would be copied
    picture.save(jpeg := io.BytesIO(), "JPEG", quality=QUALITY)
    return jpeg.getvalue()


if __name__ == "__main__":
    parent = SandboxParent(REPLIES)
    while True:
        parent.send(draw(parent.receive()))
