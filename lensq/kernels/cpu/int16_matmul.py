"""The bfloat16 matmul in 16-bit integers, with a third fewer multiplications.

By Winograd's identity, a*x + b*y = (a + y) * (b + x) - a*b - x*y, and the last two terms each
belong to one operand. Taking two products in three that way keeps the chip's adders as busy as its
multipliers. In integers it is exact, even where a sum wraps around.

A row is cut into chunks, and each chunk counts in its own unit, a power of two. So a bfloat16 of
128 units or more, as most are, is held exactly, and any other to half a unit.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from lensq.kernels.cpu import simd
from lensq.kernels.cpu.compiling import Array, ThreadContext, claim, inlined, kernel, share
from lensq.kernels.cpu.dense_matmul import BLOCK_WORDS, activate
from lensq.kernels.cpu.microkernels import extent, locator
from lensq.kernels.cpu.simd import F32, LANES, LINE
from lensq.kernels.cpu.vectors import (
    ROUGH,
    add_lanes,
    add_product,
    address,
    largest_lane,
    load,
    maximum,
    prefetch,
    splat,
    store,
)

ROWS, COLUMNS = 8, 2 * LANES  # of the sums that registers hold
MOST_ROWS = 32 * ROWS
THIRD = 128  # values; the weights of a chunk of three fill half the first-level cache
CHUNK = 3 * THIRD
PEAK = 2**14 - 1  # units; two values add up within 16 bits
NORM = 46_000  # units; the dot product of two chunks is within 32 bits
LEAST_UNIT = 2.0**-60


@kernel
def to_units(
    thread: ThreadContext, x: Array, factors: Array, wholes: Array, units: Array, own: Array
) -> None:
    """From `x * factors` to `wholes` [chunks, rows, 3, THIRD], and for each chunk of a row its
    unit and its own term. A short last chunk fills the start of each third."""
    for row in share(thread, len(x)):
        for chunk in range(len(wholes)):
            values, scales = x[row, chunk * CHUNK :][:CHUNK], factors[chunk * CHUNK :]
            units[chunk, row] = _unit_for(values, scales)
        for chunk in range(len(wholes)):
            values, scales = x[row, chunk * CHUNK :][:CHUNK], factors[chunk * CHUNK :]
            thirds, inverse = wholes[chunk, row], np.float32(1) / units[chunk, row]
            length = -(-len(values) // (3 * LANES)) * LANES
            for third in range(3):
                for at in range(0, length, LANES):
                    source, scaled = third * length + at, splat(0.0, LANES)
                    if source < len(values):
                        scaled = load(values, (source,), LANES) * load(scales, (source,), LANES)
                    store(thirds, (third, at), scaled * inverse)
                    prefetch(address(values[source:]) + 2 * x.strides[0])
                    prefetch(address(thirds[third, at:]) + 2 * wholes.strides[1])
            term = np.int32(0)
            for at in range(length):
                term = np.int32(term + np.int32(thirds[0, at] * thirds[1, at]))
            own[chunk, row] = term


@inlined
def _unit_for(values: Array, factors: Array) -> Any:
    """Not a number if any value is none, or infinite."""
    peaks = sums = splat(0.0, LANES)
    for at in range(0, len(values), LANES):
        x = load(values, (at,), LANES) * load(factors, (at,), LANES)
        peaks, sums = maximum(peaks, x * x), add_product(sums, x, x)
    total = add_lanes(sums)
    square = max(largest_lane(peaks) * PEAK**-2.0, total * NORM**-2.0, LEAST_UNIT**2)
    bits = np.float32(np.sqrt(np.float32(square))).view(np.int32)
    return np.int32((bits | 0x7FFFFF) + 1).view(np.float32) + (total - total)


@kernel
def pack(thread: ThreadContext, wholes: Array, strips: Array) -> None:
    """From `to_units`, as words, to [strips, words of a third, 3, COLUMNS]."""
    for strip in share(thread, len(strips)):
        for word in range(strips.shape[1]):
            chunk, at = divmod(word, THIRD // 2)
            rows = wholes[chunk, strip * COLUMNS :]
            for third in range(3):
                for lane in range(COLUMNS):
                    strips[strip, word, third, lane] = rows[lane, third, at]


@kernel
def matmul(
    thread: ThreadContext,
    x: tuple[Array, Array, Array],
    weight: tuple[Array, Array, Array],
    bias: Array,
    linear: float,
    cubic: float,
    scratch: Array,
    out: Array,
) -> None:
    """Each operand comes with its units and own terms. `x` has room for whole tiles of rows."""
    strips, words = weight[0].shape[:2]
    tokens, depth = len(out), THIRD // 2
    blocks = -(-tokens // min(MOST_ROWS, max(16 * ROWS, BLOCK_WORDS // (3 * words))))
    block = -(-tokens // (blocks * ROWS)) * ROWS
    pace = min(LINE, 12 * COLUMNS * ROWS // block + 1)
    sums, task = scratch[thread[0]], thread[0]
    while task < blocks * strips:
        following = claim(thread)  # early, so that its weights can be on their way
        first, strip = task // strips * block, task % strips
        column = strip * COLUMNS
        for chunk in range(len(x[0])):
            last, at = chunk == len(x[0]) - 1, chunk * depth
            right = weight[0][strip, at : at + depth]
            ahead = address(weight[0][following % strips] if last else right[depth:])
            units, own = weight[1][chunk, column:], weight[2][chunk, column:]
            for row in range(first, min(tokens, first + block), ROWS):
                tile = sums[row - first :]
                _multiply(
                    x[0][chunk, row:], x[1][chunk, row:], x[2][chunk, row:], right, units, own,
                    tile, chunk > 0, ahead, pace,
                )  # fmt: skip
                ahead += pace * len(right)
                for n in range(min(ROWS, tokens - row) if last else 0):
                    y = load(tile, (n, 0), COLUMNS) + load(bias, (column,), COLUMNS)
                    store(out, (row + n, column), activate(y, linear, cubic, COLUMNS, ROUGH))
        task = following


@intrinsic
def _multiply(
    _: Any,
    left: Any,
    row_units: Any,
    row_terms: Any,
    right: Any,
    column_units: Any,
    column_terms: Any,
    out: Any,
    add: Any,
    ahead: Any,
    pace: Any,
) -> Any:
    """One chunk's matmul for `ROWS` rows, put into `out` or added to it. Meanwhile the next
    rows are fetched, and weights from the address `ahead` on."""
    arrays = (left, row_units, row_terms, right, column_units, column_terms, out)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        inner = [(3, THIRD // 2), (), (), (3, COLUMNS), (), (), (COLUMNS,)]
        places = [locator(context, builder, signature, values, *each) for each in enumerate(inner)]
        adding, start, stride = values[len(arrays) :]
        rows, columns = range(ROWS), range(0, COLUMNS, LANES)

        def across(operand: int, *index: Any) -> Any:
            return builder.load(places[operand](LANES, *index), align=4)

        def spread(operand: int, *index: Any) -> Any:
            word = builder.load(places[operand](1, *index), align=4)
            return simd.shuffle(builder, word, word, [0] * LANES)

        sums = {
            (row, at): cgutils.alloca_once_value(
                builder, builder.sub(builder.neg(across(5, at)), spread(2, row))
            )
            for row in rows
            for at in columns
        }

        def add_to(row: int, at: int, a: Any, b: Any) -> None:
            total = simd.add_halves(builder, builder.load(sums[row, at]), a, b)
            builder.store(total, sums[row, at])

        with cgutils.for_range(builder, extent(context, builder, right, values[3], 0)) as loop:
            simd.prefetch(builder, builder.add(start, builder.mul(loop.index, stride)))
            below = builder.mul(loop.index, loop.index.type(3 * ROWS))
            simd.prefetch(builder, places[0](1, ROWS, 0, below), level=1)
            weights = {at: [across(3, loop.index, n, at) for n in range(3)] for at in columns}
            for row in rows:
                a, b, c = (spread(0, row, n, loop.index) for n in range(3))
                for at, (x, y, z) in weights.items():
                    add_to(row, at, simd.halfwise(builder, a, y), simd.halfwise(builder, b, x))
                    add_to(row, at, c, z)
        with builder.if_else(adding) as branches:
            for added, branch in zip((True, False), branches, strict=True):
                with branch:
                    for (row, at), total in sums.items():
                        total = builder.sitofp(builder.load(total), ir.VectorType(F32, LANES))
                        total = builder.fmul(builder.fmul(total, across(4, at)), spread(1, row))
                        total = builder.fadd(total, across(6, row, at)) if added else total
                        builder.store(total, places[6](LANES, row, at), align=4)

    return types.void(*arrays, types.boolean, types.int64, types.int64), emit
