"""A HEIF file's pictures. Thumbnails, depth maps and gain maps are not among them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pi_heif
from PIL import Image

from lensq.media.document import Document, ImageBytes, check_size, opened
from lensq.media.pixels import as_seen
from lensq.media.profiles import from_cicp


@contextmanager
def pages(file: ImageBytes) -> Iterator[Document]:
    with opened(file) as stream:
        heif = pi_heif.open_heif(stream, remove_stride=False)
    pictures = [heif[heif.primary_index]] if heif.mimetype.endswith("-sequence") else list(heif)
    yield Document(len(pictures), lambda index: _read(pictures[index]))


def _read(picture: Any) -> Image.Image:
    """The decoder applies the file's own rotation. Its EXIF only repeats that, and is left out."""
    check_size(*picture.size)
    data = picture.data  # decodes, which may change the size
    image = Image.frombytes(picture.mode, picture.size, data, "raw", picture.mode, picture.stride)
    return as_seen(image, _profile(picture.info))


def _profile(info: dict[str, Any]) -> bytes | None:
    profile: bytes | None = info.get("icc_profile")
    if not profile and (codes := info.get("nclx_profile")):
        return from_cicp(codes["color_primaries"], codes["transfer_characteristics"])
    return profile
