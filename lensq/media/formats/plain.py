"""The formats that hold one picture, or an animation."""

import io

from PIL import Image, PngImagePlugin, UnidentifiedImageError

from lensq.media import profiles
from lensq.media.formats import deep, jpeg
from lensq.media.pixels import as_seen
from lensq.media.sniff import JPEG_XL
from lensq.media.unsupported import refusal
from lensq.protocol.errors import JobError

PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "AVIF", "JPEG2000", "PPM")
MAX_METADATA_BYTES = 2**26  # of a PNG, once decompressed

# Pillow stops at 1 MiB a chunk, which an editor's history or a printer's profile exceeds.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = MAX_METADATA_BYTES


def read(data: bytes, side: int | None) -> Image.Image:
    if data.startswith(JPEG_XL):
        from lensq.media.formats import jpeg_xl

        return jpeg_xl.read(data)
    try:
        return _with_pillow(data, side)
    except UnidentifiedImageError as error:
        raise refusal(data) from error
    except ValueError as error:
        if "MAX_TEXT" not in str(error):
            raise
        message = f"the PNG has more than {MAX_METADATA_BYTES // 2**20} MiB of metadata; strip it"
        raise JobError("image_too_large", message) from error
    except OSError:
        if not data.startswith(jpeg.START) or jpeg.lacks_pixels(data):
            raise
        return _with_pillow(jpeg.with_end_marker(data), side)


def _with_pillow(data: bytes, side: int | None) -> Image.Image:
    image = Image.open(io.BytesIO(data), formats=PILLOW_FORMATS)
    if side:
        image.draft(None, (side, side))
    profile = profiles.passed_over_by_pillow(image.format, data)
    return as_seen(deep.read(image, data) or image, profile)
