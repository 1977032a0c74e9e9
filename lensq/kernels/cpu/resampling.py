"""Pillow's resampling of 8-bit RGB, to the bit: the same fixed-point sums, many at a time."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from PIL import Image

from lensq.kernels.cpu import simd
from lensq.kernels.cpu.compiling import Array, helper, serial
from lensq.kernels.cpu.simd import I32, LANES

SUPPORTS = {Image.Resampling.BICUBIC: 2, Image.Resampling.LANCZOS: 3}  # each filter's half width
BITS = 22  # of a weight's fraction
CHANNELS = 4  # Pillow keeps a spare byte with each pixel
STRIP_ROWS = 16  # copied out of Pillow at a time, so that they stay in the cache


def resize(image: Image.Image, size: tuple[int, int], resample: Image.Resampling) -> Image.Image:
    (width, height), support = size, SUPPORTS[resample]
    starts, weights = _taps(image.width, width, support)
    by_channel = weights.repeat(CHANNELS, axis=1)
    narrow = np.empty((image.height, width * CHANNELS), np.uint8)
    for top in range(0, image.height, STRIP_ROWS):
        rows = narrow[top : top + STRIP_ROWS]
        # Reaching past the edge, where weights are zero, lets every pixel read all of its taps.
        strip = image.crop((0, top, image.width + weights.shape[1], top + len(rows)))
        pixels = np.frombuffer(strip.tobytes("raw", "RGBX"), np.uint8).reshape(len(rows), -1)
        _across(pixels, starts, by_channel, rows)
    out = np.empty((height, width * CHANNELS), np.uint8)
    _down(narrow, *_taps(image.height, height, support), out)
    return Image.frombytes("RGB", size, out.data, "raw", "RGBX")


@serial
def _taps(before: int, after: int, support: int) -> tuple[Array, Array]:
    """For each new pixel, the first old one that it reads and the weights from there on."""
    scale = before / after
    scheduled = max(scale, 1.0)
    reach, most = support * scheduled, -(-(2 * math.ceil(support * scheduled) + 1) // 4) * 4
    starts, weights = np.zeros(after, np.int64), np.zeros((after, most), np.int32)
    exact = np.zeros(most)
    for n in range(after):
        centre, total = (n + 0.5) * scale, 0.0
        starts[n] = max(0, int(centre - reach + 0.5))
        count = min(before, int(centre + reach + 0.5)) - starts[n]
        for tap in range(count):
            exact[tap] = _filter((tap + starts[n] - centre + 0.5) * (1.0 / scheduled), support)
            total += exact[tap]
        for tap in range(count):
            weight = exact[tap] / total * (1 << BITS)
            weights[n, tap] = int(weight + math.copysign(0.5, weight))
    return starts, weights


@helper
def _filter(x: float, support: int) -> float:
    x = abs(x)
    if x >= support:
        return 0.0
    if support == 2:
        return (1.5 * x - 2.5) * x * x + 1 if x < 1 else (((x - 5) * x + 8) * x - 4) * -0.5
    near, far = x * math.pi, x / 3 * math.pi
    return math.sin(near) / near * (math.sin(far) / far) if x else 1.0


@serial
def _across(pixels: Array, starts: Array, weights: Array, out: Array) -> None:
    for n in range(len(starts)):
        for row in range(len(out)):
            sums = _weigh_pixels(pixels[row, starts[n] * CHANNELS :], weights[n])
            for channel in range(CHANNELS):
                out[row, np.uint64(n * CHANNELS + channel)] = _to_byte(sums[channel])


@serial
def _down(pixels: Array, starts: Array, weights: Array, out: Array) -> None:
    sums = np.zeros(out.shape[1], np.int32)
    for n in range(len(starts)):
        for tap in range(min(weights.shape[1], len(pixels) - starts[n])):
            row, weight = pixels[starts[n] + tap], weights[n, tap]
            for at in range(len(sums)):
                sums[at] += row[at] * weight
        for at in range(len(sums)):
            out[n, at], sums[at] = _to_byte(sums[at]), 0


@helper
def _to_byte(total: int) -> int:
    return min(255, max(0, (total + (1 << BITS - 1)) >> BITS))


@intrinsic
def _weigh_pixels(_: Any, pixels: Any, weights: Any) -> Any:
    """Each channel's sum of products, over as many bytes as there are weights."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arrays = [
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args, values, strict=True)
        ]
        total = cgutils.alloca_once_value(builder, ir.VectorType(I32, LANES)(None))
        bounds = cgutils.intp_t(0), arrays[1].nitems, cgutils.intp_t(LANES)
        with cgutils.for_range_slice(builder, *bounds) as (at, _):
            narrow, wide = (simd.load(builder, builder.gep(x.data, [at]), LANES) for x in arrays)
            matmuls = builder.mul(builder.zext(narrow, wide.type), wide)
            builder.store(builder.add(builder.load(total), matmuls), total)
        sums = simd.fold(builder, builder.add, builder.load(total), CHANNELS)
        channels = [builder.extract_element(sums, I32(n)) for n in range(CHANNELS)]
        return cgutils.pack_array(builder, channels)

    return types.UniTuple(types.int32, CHANNELS)(pixels, weights), emit
