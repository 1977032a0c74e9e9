"""The matmul with a weight that is packed in panels of `WIDE` outputs."""

import math
from typing import Any

from lensq.kernels.cpu.compiling import Array, ThreadContext, claim, inlined, kernel, share
from lensq.kernels.cpu.microkernels import ROWS, multiply
from lensq.kernels.cpu.rowwise import LOG2_E
from lensq.kernels.cpu.simd import WIDE
from lensq.kernels.cpu.vectors import (
    EXACT,
    ROUGH,
    add_product,
    address,
    exp2,
    hadamard,
    largest_lane,
    load,
    maximum,
    splat,
    store,
)
from lensq.kernels.reference import INT8_MOST, MIXED, QUICK_GELU_SLOPE, Activation

# These activations are x * sigmoid(a * x + b * x**3). Zeros stand for none.
SIGMOIDS: dict[Activation | None, tuple[float, float]] = {
    None: (0.0, 0.0),
    "quick_gelu": (QUICK_GELU_SLOPE, 0.0),
    "gelu_pytorch_tanh": (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)),
}
ZERO = 128  # the byte that stands for an input of 0
# A task is a block of tokens by one panel. The block stays in the second-level cache.
BLOCK_WORDS, MOST_ROWS = 100_000, 43 * ROWS
DEPTH = 256  # words of a panel that are multiplied at a time


@kernel
def matmul(
    thread: ThreadContext,
    x: Array,
    panels: Array,
    bias: Array,
    linear: float,
    cubic: float,
    scales: Any,
    scratch: Array,
    out: Array,
) -> None:
    """`x` is [tokens, words] and `panels` [panels, words, WIDE]. For int8, `scales` holds each
    token's scale, each output's scale, and each output's sum for inputs of 0."""
    tokens, words = x.shape
    blocks = -(-tokens // min(MOST_ROWS, max(8 * ROWS, BLOCK_WORDS // words)))
    block = -(-tokens // (blocks * ROWS)) * ROWS
    depth = -(-words // -(-words // DEPTH))
    sums, task = scratch[thread[0]], thread[0]
    while task < blocks * len(panels):
        following = claim(thread)  # early, so that its weights can be on their way
        first, panel = task // len(panels) * block, task % len(panels)
        rows = x[first : first + block]
        for at in range(0, words, depth):
            ahead = panels[panel, at + depth :]
            if not len(ahead):
                ahead = panels[following % len(panels)]
            right = panels[panel, at : at + depth]
            multiply(rows[:, at : at + depth], right, sums, at > 0, address(ahead))
        column = panel * WIDE
        for row in range(len(rows)):
            y = load(sums, (row, 0), WIDE)
            if scales is not None:
                y = (y - load(scales[2], (column,), WIDE)) * load(scales[1], (column,), WIDE)
                y = y * scales[0][first + row]
            y = y + load(bias, (column,), WIDE)
            if out.itemsize == 4:
                y = activate(y, linear, cubic, WIDE, EXACT)
            else:
                y = activate(y, linear, cubic, WIDE, ROUGH)
            store(out, (first + row, column), y)
        task = following


@inlined
def activate(y: Any, linear: float, cubic: float, lanes: int, degree: int) -> Any:
    if linear:
        slope = add_product(splat(-LOG2_E * linear, lanes), y * (-LOG2_E * cubic), y)
        y = y / (exp2(y * slope, degree) + 1.0)
    return y


@kernel
def pack(thread: ThreadContext, rows: Array, panels: Array) -> None:
    for panel in share(thread, len(panels)):
        own = rows[panel * WIDE :]
        for word in range(rows.shape[1]):
            for lane in range(WIDE):
                panels[panel, word, lane] = own[lane, word]


@kernel
def quantize(thread: ThreadContext, x: Array, scratch: Array, scales: Array, out: Array) -> None:
    """Mix each row as `Kernels.int8_linear` does, and round it to bytes around `ZERO`."""
    mixed = scratch[thread[0]]
    for row in share(thread, len(x)):
        peaks = splat(1e-30, MIXED)
        for at in range(0, x.shape[1], MIXED):
            values = hadamard(load(x, (row, at), MIXED))
            store(mixed, (at,), values)
            peaks = maximum(peaks, maximum(values * -1.0, values))
        scale = largest_lane(peaks) / INT8_MOST
        scales[row], inverse = scale / math.sqrt(MIXED), splat(1 / scale, MIXED)
        for at in range(0, x.shape[1], MIXED):
            store(
                out, (row, at), add_product(splat(ZERO, MIXED), load(mixed, (at,), MIXED), inverse)
            )
