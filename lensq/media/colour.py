"""Converts a picture from its ICC profile to sRGB, with Little CMS."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

SPACES = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK", "LAB": None}  # other modes are RGB
SRGB_LEEWAY = 3  # levels of 255 by which the sRGB profiles of different vendors disagree


def in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Like viewers, it passes over a profile that is damaged or is for another colour space."""
    space = SPACES.get(image.mode, "RGB")
    if not (space and isinstance(profile, bytes) and (transform := _transform(profile, space))):
        return image
    if not image.has_transparency_data:
        return transform.apply(in_mode(image, space))
    shown = transform.apply((image := in_mode(image, "RGBA")).convert(space))
    shown.putalpha(image.getchannel("A"))
    return shown


def in_mode(image: Image.Image, mode: str) -> Image.Image:
    """`convert` would copy an image that has the mode already."""
    return image if image.mode == mode else image.convert(mode)


@lru_cache(maxsize=8)  # a batch's files share a few profiles
def _transform(profile: bytes, space: str) -> ImageCms.ImageCmsTransform | None:
    """None if the samples are to stay as they are."""
    try:
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, space, "RGB")
    except ImageCms.PyCMSError:
        return None
    return transform if space == "CMYK" or _changes_colours(transform, space) else None


def _changes_colours(transform: ImageCms.ImageCmsTransform, space: str) -> bool:
    cube = np.mgrid[0:256:15, 0:256:15, 0:256:15].T.reshape(1, -1, 3).astype(np.uint8)
    probe = Image.fromarray(cube).convert(space)
    change = np.asarray(transform.apply(probe), np.int16) - np.asarray(probe.convert("RGB"))
    return bool(np.abs(change).max() > SRGB_LEEWAY)
