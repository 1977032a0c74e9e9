"""The register-sized matmuls that the other kernels are built from.

Operands are 32-bit words, which the chip multiplies in one instruction: a float32, an int32 of two
bfloat16, or a uint32 of four bytes (unsigned on the left, signed on the right). Beside float32, the
right operand may also be bfloat16 as uint16, which is widened as it is loaded.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from lensq.kernels.cpu import simd
from lensq.kernels.cpu.compiling import Array, helper
from lensq.kernels.cpu.simd import F32, I32, LANES, LINE, WIDE
from lensq.kernels.cpu.vectors import Vector, pair, store

ROWS = 6  # of the left operand, summed at a time

_ADD = {types.float32: simd.add_floats, types.int32: simd.add_pairs, types.uint32: simd.add_quads}
_FLOATS = ir.VectorType(F32, LANES)


@helper
def multiply(left: Array, right: Array, out: Array, add: bool, ahead: int | None) -> None:
    """Put `left @ right` into the first rows of `out`, or add it to them. `right` is `WIDE` across.

    Meanwhile as many bytes as `right` has are fetched from the address `ahead`, if there is time.
    """
    rows = len(left)
    step = min(LINE, right.itemsize * WIDE // max(1, rows // ROWS) + 1)
    row = 0
    while rows - row >= ROWS and rows - row != 8:
        _multiply_rows(left, right, out, add, ahead, step, row, ROWS)
        row += ROWS
    while rows - row >= 4:
        _multiply_rows(left, right, out, add, ahead, 0, row, 4)
        row += 4
    while row < rows:
        _multiply_rows(left, right, out, add, ahead, 0, row, 1)
        row += 1


@intrinsic(prefer_literal=True)
def _multiply_rows(
    _: Any, left: Any, right: Any, out: Any, add: Any, ahead: Any, step: Any, first: Any, rows: Any
) -> Any:
    whole = left.dtype == types.uint32
    kind = ir.VectorType(I32, LANES) if whole else _FLOATS

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        lefts, rights, outs = (locator(context, builder, signature, values, n) for n in range(3))
        adding, address, stride, top = values[3:7]
        own = [builder.add(top, top.type(n)) for n in range(rows.literal_value)]
        columns = range(0, WIDE, LANES)
        sums = [[cgutils.alloca_once_value(builder, kind(None)) for _ in columns] for _ in own]
        depth = extent(context, builder, left, values[0])
        fetched = builder.mul(builder.udiv(top, top.type(ROWS)), depth)
        with cgutils.for_range(builder, depth) as loop:
            if ahead != types.none:
                offset = builder.mul(builder.add(fetched, loop.index), stride)
                simd.prefetch(builder, builder.add(address, offset))
            lanes = [builder.load(rights(LANES, loop.index, at), align=4) for at in columns]
            if right.dtype == types.uint16:
                lanes = [simd.widen(builder, part) for part in lanes]
            for row, row_sums in zip(own, sums, strict=True):
                word = builder.load(lefts(1, row, loop.index), align=4)
                word = simd.shuffle(builder, word, word, [0] * LANES)
                for total, part in zip(row_sums, lanes, strict=True):
                    builder.store(_ADD[left.dtype](builder, builder.load(total), word, part), total)
        with builder.if_else(adding) as branches:
            for added, branch in zip((True, False), branches, strict=True):
                with branch:
                    for row, row_sums in zip(own, sums, strict=True):
                        for at, total in zip(columns, map(builder.load, row_sums), strict=True):
                            total = builder.sitofp(total, _FLOATS) if whole else total
                            if added:
                                earlier = builder.load(outs(LANES, row, at), align=4)
                                total = builder.fadd(total, earlier)
                            builder.store(total, outs(LANES, row, at), align=4)

    return types.void(left, right, out, types.boolean, ahead, types.int64, types.int64, rows), emit


@intrinsic
def dot_rows(_: Any, rows: Any, other: Any) -> Any:
    """The dot products of `LANES` rows with one other, whose length is a multiple of `LANES`."""
    lanes = LANES if simd.HAS_AVX512 else LANES // 2  # a register's, and the sums that fit at once

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lefts, rights = (locator(context, builder, signature, values, n) for n in range(2))
        length = extent(context, builder, other, values[1])
        span = length.type(0), length, length.type(lanes)

        def dots(first: int) -> Any:
            zeros = ir.VectorType(F32, lanes)(None)
            sums = [cgutils.alloca_once_value(builder, zeros) for _ in range(lanes)]
            with cgutils.for_range_slice(builder, *span) as (at, _):
                right = builder.load(rights(lanes, at), align=4)
                for row, total in enumerate(sums, first):
                    left = builder.load(lefts(lanes, row, at), align=4)
                    builder.store(
                        _ADD[rows.dtype](builder, builder.load(total), left, right), total
                    )
            parts, halves = [*map(builder.load, sums)], [range(n, 2 * lanes, 2) for n in (0, 1)]
            while len(parts) > 1:  # each round adds neighbouring lanes, and so joins two vectors
                parts = [
                    builder.fadd(*(simd.shuffle(builder, a, b, half) for half in halves))
                    for a, b in zip(parts[::2], parts[1::2], strict=True)
                ]
            return parts[0]

        parts = [dots(first) for first in range(0, LANES, lanes)]
        return simd.shuffle(builder, parts[0], parts[-1], range(LANES))

    return Vector(LANES)(rows, other), emit


def store_two(words: Array, row: int, even: Any, odd: Any) -> None:
    """Store rows `row` and `row + 1` of a right operand. In bfloat16 they share their words."""


@overload(store_two, jit_options={"_nrt": False, "forceinline": True})
def _store_two_for(words: Any, row: Any, even: Any, odd: Any) -> Any:
    def apart(words: Any, row: Any, even: Any, odd: Any) -> None:
        store(words, (row, 0), even)
        store(words, (row + 1, 0), odd)

    def together(words: Any, row: Any, even: Any, odd: Any) -> None:
        store(words, (row >> 1, 0), pair(even, odd))

    return together if words.dtype == types.int32 else apart


def locator(
    context: Any, builder: Any, signature: Any, values: Any, n: int, inner: tuple[int, ...] = ()
) -> Callable[..., Any]:
    """For argument `n`: from a number of lanes and an index, to a pointer to that vector.

    If the lengths of all axes but the first are given as `inner`, offsets need no registers.
    """
    kind = signature.args[n]
    array = context.make_array(kind)(context, builder, values[n])

    def locate(lanes: int, *index: Any) -> Any:
        index = tuple(cgutils.intp_t(x) if isinstance(x, int) else x for x in index)
        if inner:
            offset = index[0]
            for length, at in zip(inner, index[1:], strict=True):
                offset = builder.add(builder.mul(offset, offset.type(length)), at)
            pointer = builder.gep(array.data, [offset], inbounds=True)
        else:
            pointer = cgutils.get_item_pointer(context, builder, kind, array, index)
        vector = ir.VectorType(context.get_data_type(kind.dtype), lanes)
        return builder.bitcast(pointer, vector.as_pointer())

    return locate


def extent(context: Any, builder: Any, kind: Any, value: Any, axis: int = -1) -> Any:
    """The length of an array's axis."""
    shape = context.make_array(kind)(context, builder, value).shape
    return builder.extract_value(shape, axis % kind.ndim)
