"""What the readers share."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from PIL import Image

from lensq.protocol.errors import JobError

MAX_PAGES = 10_000
MAX_PIXELS = 210_000_000  # above a 200-megapixel phone camera
MAX_SIDE = 65_535
BUFFER_BYTES = 8192  # with Python's 128 KiB, seeking through a TIFF's page headers reads it all

Image.MAX_IMAGE_PIXELS = None  # `check_size` applies our limits, with a message that states them

ImageBytes = bytes | Path


@dataclass(frozen=True)
class Document:
    count: int
    read: Callable[[int], Image.Image]  # from 0, to what a person would see


def opened(file: ImageBytes) -> BinaryIO:
    return io.BytesIO(file) if isinstance(file, bytes) else file.open("rb", BUFFER_BYTES)


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise JobError(
            "image_too_large",
            f"the image is {width}x{height}; the limits are "
            f"{MAX_PIXELS:,} pixels and {MAX_SIDE:,} a side",
        )


def too_many_pages() -> JobError:
    return JobError("image_too_large", f"the document has more than {MAX_PAGES:,} pages; split it")
