"""SIMD vectors as a Numba type, so that kernels keep their sums in registers.

Numba knows no bfloat16. Kernels see it as uint16 (one value), or as int32 (a word of two values
side by side). Loads and stores take a whole vector along an array's last axis, unchecked.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from lensq.kernels.awq import SHIFTS
from lensq.kernels.cpu import simd
from lensq.kernels.cpu.simd import F32, I16, I32, fill, shuffle

# Degrees for `exp2`. One is good to float32; the other errs 40 times less than bfloat16 rounds.
EXACT, ROUGH = 6, 3


class Vector(types.Type):
    """`lanes` of float32, or of int32 words."""

    def __init__(self, lanes: int, words: bool = False) -> None:
        self.lanes, self.words = lanes, words
        self.ir = ir.VectorType(I32 if words else F32, lanes)
        super().__init__(f"Vector({lanes}, {words})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.ir)


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """`lanes` values from `array[index]` on. A uint16 array is widened to float32."""
    vector = Vector(lanes.literal_value, words=array.dtype == types.int32)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = builder.load(_pointer(context, builder, signature, arguments, vector), align=1)
        return simd.widen(builder, values) if array.dtype == types.uint16 else values

    return vector(array, index, lanes), emit


@intrinsic(prefer_literal=True)
def load_nibbles(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """`lanes` 4-bit values as floats, from int32 words that hold eight each in AWQ's order."""
    vector, packed = Vector(lanes.literal_value), Vector(lanes.literal_value // len(SHIFTS), True)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words = builder.load(_pointer(context, builder, signature, arguments, packed), align=1)
        spread = shuffle(builder, words, words, [n // len(SHIFTS) for n in range(vector.lanes)])
        shifted = builder.lshr(spread, spread.type(list(SHIFTS) * packed.lanes))
        return builder.sitofp(builder.and_(shifted, fill(shifted, 15)), vector.ir)

    return vector(array, index, lanes), emit


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """The reverse of `load`. Rounds to nearest even, also into an array of int8 or int16."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values = arguments[2]
        if array.dtype == types.uint16:
            values = simd.to_bfloat16(builder, values)
        elif array.dtype in (types.int8, types.int16):
            values = simd.to_whole(builder, values, array.dtype.bitwidth)
        builder.store(values, _pointer(context, builder, signature, arguments, vector), align=1)

    return types.void(array, index, vector), emit


@intrinsic(prefer_literal=True)
def mirror_square(_: Any, source: Any, corner: Any, out: Any, side: Any) -> Any:
    """Copy the square of `source` that starts at `corner` to where a transpose has it in `out`."""
    lanes = side.literal_value

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def line(operand: int, row: Any, n: int, column: Any) -> Any:
            index = context.make_tuple(builder, corner, [builder.add(row, row.type(n)), column])
            located = types.void(signature.args[operand], corner), (arguments[operand], index)
            return _pointer(context, builder, *located, Vector(lanes))

        top, left = cgutils.unpack_tuple(builder, arguments[1])
        rows = [builder.load(line(0, top, n, left), align=1) for n in range(lanes)]
        for _ in range(lanes.bit_length() - 1):
            pairs = map(partial(simd.interleave, builder), rows, rows[lanes // 2 :])
            rows = [shuffle(builder, x, x, range(n, n + lanes)) for x in pairs for n in (0, lanes)]
        for n, row in enumerate(rows):
            builder.store(row, line(2, left, n, top), align=1)

    return types.void(source, corner, out, side), emit


@intrinsic
def address(_: Any, array: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        return builder.ptrtoint(data, ir.IntType(64))

    return types.int64(array), emit


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Ask for the cache line at any address."""
    return types.void(types.int64), lambda c, builder, s, args: simd.prefetch(builder, args[0])


@intrinsic(prefer_literal=True)
def splat(_: Any, value: Any, lanes: Any) -> Any:
    """A float, or an int32 word, in every lane."""
    vector = Vector(lanes.literal_value, words=value == types.int32)
    scalar = types.int32 if vector.words else types.float32
    return vector(scalar, lanes), lambda c, builder, s, args: simd.splat(
        builder, args[0], vector.lanes
    )


@intrinsic
def pair(_: Any, first: Any, second: Any) -> Any:
    """Round two float vectors into one vector of words."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return simd.by_register(builder, simd.round_pairs, *arguments)

    return Vector(first.lanes, words=True)(first, second), emit


@intrinsic
def zip_halves(_: Any, first: Any, second: Any) -> Any:
    """From two vectors of words to one twice as long, whose words have a half from each."""
    vector = Vector(2 * first.lanes, words=True)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        halves = [builder.bitcast(x, ir.VectorType(I16, vector.lanes)) for x in arguments]
        return builder.bitcast(simd.interleave(builder, *halves), vector.ir)

    return vector(first, second), emit


@intrinsic
def add_product(_: Any, total: Any, left: Any, right: Any) -> Any:
    """`total + left * right`."""
    return total(total, left, right), lambda c, builder, s, args: simd.add_floats(builder, *args)


@intrinsic
def hadamard(_: Any, vector: Any) -> Any:
    """The product with Sylvester's matrix of ones and minus ones."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, lanes = arguments[0], range(vector.lanes)
        for bit in (1 << n for n in range(vector.lanes.bit_length() - 1)):
            partners = shuffle(builder, values, values, [lane ^ bit for lane in lanes])
            signs = vector.ir([-1.0 if lane & bit else 1.0 for lane in lanes])
            values = simd.add_floats(builder, partners, values, signs)
        return values

    return vector(vector), emit


@intrinsic
def maximum(_: Any, left: Any, right: Any) -> Any:
    return left(left, right), lambda c, builder, s, args: simd.maximum(builder, *args)


@intrinsic
def keep_up_to(_: Any, values: Any, index: Any, limits: Any) -> Any:
    """`values` in the lanes where `index <= limits`, and minus infinity in the others."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kept = builder.fcmp_ordered("<=", arguments[1], arguments[2])
        return builder.select(kept, arguments[0], fill(arguments[0], -math.inf))

    return values(values, index, limits), emit


@intrinsic(prefer_literal=True)
def exp2(_: Any, powers: Any, degree: Any) -> Any:
    """2 ** x, by a polynomial: `EXACT` or `ROUGH`. Far below it is 0, and far above infinite."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        exp2 = partial(simd.exp2, degree=degree.literal_value)
        return simd.by_register(builder, exp2, arguments[0])

    return powers(powers, degree), emit


@intrinsic
def add_lanes(_: Any, vector: Any) -> Any:
    return types.float32(vector), lambda c, builder, s, args: simd.fold(
        builder, builder.fadd, args[0]
    )


@intrinsic
def largest_lane(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return simd.fold(builder, lambda a, b: simd.maximum(builder, a, b), arguments[0])

    return types.float32(vector), emit


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    """A float vector on the left, and another or a number on the right."""

    @type_callable(function)
    def infer(_: Any) -> Any:
        return lambda left, right: left if isinstance(left, Vector) else None

    @lower_builtin(function, Vector, types.Any)
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (vector, kind), (left, right) = signature.args, arguments
        if kind != vector:
            right = simd.splat(
                builder, context.cast(builder, right, kind, types.float32), vector.lanes
            )
        return getattr(builder, instruction)(left, right)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def _pointer(context: Any, builder: Any, signature: Any, arguments: Any, vector: Vector) -> Any:
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, arguments[0])
    parts = zip(cgutils.unpack_tuple(builder, arguments[1]), index_type, strict=True)
    index = [context.cast(builder, part, kind, types.intp) for part, kind in parts]
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, index)
    element = context.get_data_type(array_type.dtype)
    return builder.bitcast(pointer, ir.VectorType(element, vector.lanes).as_pointer())
