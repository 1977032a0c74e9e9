"""Pillow's resize. A large photo takes a faster way to the very same pixels."""

import random
from functools import cache

from PIL import Image

LARGE_PIXELS = 2_000_000
MOST_RATIO = 8


def resize(image: Image.Image, size: tuple[int, int], resample: Image.Resampling) -> Image.Image:
    large = image.width * image.height >= LARGE_PIXELS and size[0] < image.width
    if large and goes_across_first(image.size, size) and _matches_pillow(resample):
        from lensq.kernels.cpu import resampling

        return resampling.resize(image, size, resample)
    return image.resize(size, resample)


def goes_across_first(size: tuple[int, int], wanted: tuple[int, int]) -> bool:
    """Pillow may take a tall image in the other order, which rounds differently."""
    return size[1] <= MOST_RATIO * size[0] and size[1] - wanted[1] <= 2 * (size[0] - wanted[0])


@cache
def _matches_pillow(resample: Image.Resampling) -> bool:
    """Tried once, since another release of Pillow could round another way."""
    try:
        from lensq.kernels.cpu import resampling
    except ImportError:  # a GPU host need not have Numba
        return False
    noise = Image.frombytes("RGB", (197, 264), random.Random(0).randbytes(197 * 264 * 3))
    if resample not in resampling.SUPPORTS:
        return False
    return resampling.resize(noise, (97, 64), resample) == noise.resize((97, 64), resample)
