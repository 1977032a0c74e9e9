"""JPEG 2000 and PNM files of more than 8 bits, which Pillow reads wrongly or slowly."""

import numpy as np
from PIL import Image, ImageFile

from lensq.media.document import check_size
from lensq.media.pixels import from_samples
from lensq.media.sniff import JPEG_2000_CODESTREAM

_FIRST_DEPTH = 42  # where a codestream has its first channel's sign bit, and its bits less one


def read(header: ImageFile.ImageFile, data: bytes) -> Image.Image | None:
    """None for the files that are best left to Pillow, which has opened `header`."""
    check_size(*header.size)
    if header.format == "JPEG2000" and header.mode in ("LA", "RGB", "RGBA", "CMYK"):
        return _jpeg_2000(header.mode, data)
    if header.format == "PPM" and header.tile[0].codec_name == "ppm":
        return _pnm(header, data)
    return None


def _jpeg_2000(mode: str, data: bytes) -> Image.Image | None:
    """Pillow rounds the brightest samples up to 256, so white turns black."""
    depth = data[data.index(JPEG_2000_CODESTREAM) + _FIRST_DEPTH]
    if (bits := depth % 128 + 1) <= 8:
        return None
    import imagecodecs  # slow, so only when needed

    samples = imagecodecs.jpeg2k_decode(data)
    if samples.dtype.kind == "i":
        samples = samples.astype(np.int32) + 2 ** (bits - 1)
    alpha = samples[..., -1] if mode.endswith("A") else None
    return from_samples(samples, bits, mode.removesuffix("A"), alpha, premultiplied=False)


def _pnm(header: ImageFile.ImageFile, data: bytes) -> Image.Image:
    """Pillow scales these samples one by one in Python, at 3 seconds a megapixel."""
    _, _, start, settings = header.tile[0]
    assert isinstance(settings, tuple)
    white, shape = settings[-1], (header.height, header.width, len(header.getbands()))
    kind, count = np.dtype(">u2" if white > 255 else "u1"), np.prod(shape)
    if len(data) < start + count * kind.itemsize:
        raise ValueError("it is cut short")
    levels = np.minimum(np.arange(2**16) * 255 / white, 255).round().astype(np.uint8)
    samples = levels[np.frombuffer(data, kind, count, start)].reshape(shape)
    return from_samples(samples, 8, header.mode.replace("I", "L"), None, premultiplied=False)
