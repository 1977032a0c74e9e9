"""The one place where bytes become what a person would see: upright, on white, 8-bit RGB."""

import io
import struct

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from lensq.jobs.errors import JobError

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
MAX_PIXELS = 210_000_000  # above a 200-megapixel phone camera
MAX_SIDE = 65_535
TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Image.MAX_IMAGE_PIXELS = None  # `_check` applies our own limits, with a message that states them


def open_image(data: bytes) -> Image.Image:
    """Decodes fully, so that a damaged file fails here. An animation means its first frame."""
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        _check(image)
        image.load()
        turn, flat = _turn(image), _on_white(_eight_bit(image))
        return flat if turn is None else flat.transpose(turn)
    except JobError:
        raise
    except UnidentifiedImageError as error:
        message = f"{_guess(data)}; lensq reads {', '.join(FORMATS)}"
        raise JobError("unsupported_image", message) from error
    except Exception as error:  # damaged files make Pillow's plug-ins raise all kinds
        raise JobError("invalid_image", f"the image is damaged: {error}") from error


def _check(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise JobError(
            "image_too_large",
            f"the image is {image.width}x{image.height}; the limits are "
            f"{MAX_PIXELS:,} pixels and {MAX_SIDE:,} a side",
        )
    if image.format == "TIFF" and getattr(image, "is_animated", False):
        raise JobError("unsupported_image", "the TIFF has several pages; send each as an image")
    if image.mode in ("I", "F"):
        message = "the image has signed or 32-bit samples, which fix no white; save it in 16 bits"
        raise JobError("unsupported_image", message)


def _turn(image: Image.Image) -> Image.Transpose | None:
    """Not `ImageOps.exif_transpose`: that rewrites every tag, and fails on a camera's odd ones."""
    try:
        return TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):  # viewers show such a file as it is stored
        return None


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow would clip 16-bit greys, which turns a scan white."""
    if not image.mode.startswith("I;16"):
        return image
    samples, tags = np.asarray(image), getattr(image, "tag_v2", {})
    [bits] = tags.get(ExifTags.Base.BitsPerSample, [16])
    grey = (samples >> bits - 8).astype(np.uint8)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # a TIFF in which zero is white
        grey = ~grey
    if "transparency" in image.info:
        grey[samples == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _guess(data: bytes) -> str:
    if not data:
        return "the file is empty"
    if data.startswith(b"%PDF"):
        return "the file is a PDF"
    if data[4:11] in (b"ftyphei", b"ftypmif"):
        return "the file is a HEIC image"
    return "the file is not an image, or its header is damaged"
