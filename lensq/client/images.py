"""From what a caller holds to an image URL."""

import base64
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import IO

from PIL import ExifTags, Image

from lensq.protocol.file import FILE_ID

INLINE_BYTES = 16 * 2**20  # a larger file is uploaded by itself
URL_STARTS = ("data:", "s3://", "https://", "http://")
PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")

Picture = str | os.PathLike[str] | bytes | Image.Image
Upload = Callable[[IO[bytes]], str]


def is_url(given: object) -> bool:
    """An uploaded file's id counts as one."""
    if not isinstance(given, str):
        return False
    is_id = FILE_ID.fullmatch(given) is not None
    return is_id or given[:8].lower().startswith(URL_STARTS)


def url_of(image: Picture, upload: Upload) -> str:
    """A file goes as it is, since the server makes of it what a person would see."""
    if is_url(image):
        return str(image)
    if isinstance(image, Image.Image):
        data = _lossless(image)
    else:
        data = image if isinstance(image, bytes) else Path(image).read_bytes()
    if len(data) > INLINE_BYTES:
        return upload(io.BytesIO(data))
    return f"data:;base64,{base64.b64encode(data).decode()}"


def name_of(image: Picture, place: int) -> str:
    """A path or a URL stands for itself, and anything else for its place among the others."""
    if isinstance(image, bytes | Image.Image) or str(image)[:5].lower() == "data:":
        return str(place)
    return os.fspath(image).encode(errors="backslashreplace").decode()


def _lossless(image: Image.Image) -> bytes:
    """With its orientation, which Pillow neither applies nor saves unasked."""
    image.load()
    tags, turn = Image.Exif(), ExifTags.Base.Orientation
    tags[turn] = image.getexif().get(turn, 1)
    kind = "PNG" if image.mode in PNG_MODES else "TIFF"
    image.save(buffer := io.BytesIO(), kind, exif=tags, compress_level=1, compression="raw")
    return buffer.getvalue()
