"""From a picture as it is stored to what a person would see: upright, on white, 8-bit sRGB."""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from lensq.media.colour import in_mode, in_srgb
from lensq.media.document import check_size
from lensq.protocol.errors import JobError

TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def as_seen(image: Image.Image, profile: bytes | None = None) -> Image.Image:
    """Decodes fully, so that a damaged file fails here. `profile` replaces the image's own."""
    check_size(*image.size)
    if image.mode == "F":
        message = "the image has floating-point samples, which fix no white; save it in 16 bits"
        raise JobError("unsupported_image", message)
    image.load()
    if image.mode == "La":  # Pillow converts premultiplied grey to nothing else
        image = image.convert("LA")
    profile = profile or image.info.get("icc_profile")
    turn, flat = _turn(image), _on_white(in_srgb(_narrowed(image), profile))
    return flat if turn is None else flat.transpose(turn)


def from_samples(
    samples: NDArray[Any], bits: int, mode: str, alpha: NDArray[Any] | None, premultiplied: bool
) -> Image.Image:
    """`samples` is [height, width, channels]. Channels that `mode` does not have are left out."""
    colours = eight_bit(samples[..., : Image.getmodebands(mode)], bits)
    image = Image.frombytes(mode, (colours.shape[1], colours.shape[0]), colours.tobytes())
    if alpha is None:
        return image
    opacity = Image.fromarray(eight_bit(alpha, bits))
    if mode == "CMYK":  # no ink is white, and Pillow has no mode for inks with alpha
        bare = Image.new(mode, image.size)
        return image if premultiplied else Image.composite(image, bare, opacity)
    bands = (*image.split(), opacity) if mode == "L" else (*image.convert("RGB").split(), opacity)
    straight = "LA" if mode == "L" else "RGBA"
    return Image.merge(straight[:-1] + "a" if premultiplied else straight, bands).convert(straight)


def eight_bit(samples: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    if bits < 8:
        return np.asarray(samples.astype(np.uint16) * 255 // (2**bits - 1), np.uint8)
    return np.asarray(samples >> bits - 8, np.uint8)


def _turn(image: Image.Image) -> Image.Transpose | None:
    """Not `ImageOps.exif_transpose`: that rewrites every tag, and fails on a camera's odd ones."""
    try:
        return TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except SyntaxError, ValueError, struct.error:  # viewers show such a file as it is stored
        return None


def _narrowed(image: Image.Image) -> Image.Image:
    """Pillow would clip 16-bit greys, which turns a scan white."""
    if not image.mode.startswith("I"):
        return image
    samples, tags = np.asarray(image), getattr(image, "tag_v2", {})
    [bits] = tags.get(ExifTags.Base.BitsPerSample, [16])
    grey = eight_bit(samples, bits)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # a TIFF in which zero is white
        grey = ~grey
    if "transparency" in image.info:
        grey[samples == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return in_mode(image, "RGB")
    image, flat = in_mode(image, "RGBA"), Image.new("RGB", image.size, "white")
    flat.paste(image, mask=image)  # as `alpha_composite`, with one copy fewer
    return flat
