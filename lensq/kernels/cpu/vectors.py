"""SIMD vectors as a Numba type, so that kernels keep their sums in registers.

Numba knows no bfloat16. Kernels see it as uint16 (one value), or as int32 (a word of two values
side by side). Loads and stores take a whole vector along an array's last axis, unchecked.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from lensq.kernels.awq import SHIFTS

_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(
    ","
)
HAS_BFLOAT16 = "+avx512bf16" in _FEATURES

LANES = 16
# Four wide vectors fill half of the chip's registers.
WIDE = 64 if "+avx512f" in _FEATURES else 16

_F32, _I32, _I16 = ir.FloatType(), ir.IntType(32), ir.IntType(16)


class Vector(types.Type):
    """`lanes` of float32, or of int32 words."""

    def __init__(self, lanes: int, words: bool = False) -> None:
        self.lanes, self.words = lanes, words
        self.ir = ir.VectorType(_I32 if words else _F32, lanes)
        super().__init__(f"Vector({lanes}, {words})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.ir)


class _BFloat16(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BF16 = _BFloat16()


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """`lanes` values from `array[index]` on. A uint16 array is widened to float32."""
    vector = Vector(lanes.literal_value, words=array.dtype == types.int32)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = builder.load(_pointer(context, builder, signature, arguments, vector), align=1)
        if array.dtype == types.uint16:
            return _high_halves(builder, builder.zext(values, ir.VectorType(_I32, vector.lanes)))
        return values

    return vector(array, index, lanes), emit


@intrinsic(prefer_literal=True)
def load_nibbles(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """`lanes` 4-bit values as floats, from int32 words that hold eight each in AWQ's order."""
    vector, packed = Vector(lanes.literal_value), Vector(lanes.literal_value // len(SHIFTS), True)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words = builder.load(_pointer(context, builder, signature, arguments, packed), align=1)
        spread = _shuffle(builder, words, words, [n // len(SHIFTS) for n in range(vector.lanes)])
        shifted = builder.lshr(spread, spread.type(list(SHIFTS) * packed.lanes))
        return builder.sitofp(builder.and_(shifted, _fill(shifted, 15)), vector.ir)

    return vector(array, index, lanes), emit


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """The reverse of `load`. Rounds to nearest even."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values = _round(builder, arguments[2]) if array.dtype == types.uint16 else arguments[2]
        builder.store(values, _pointer(context, builder, signature, arguments, vector), align=1)

    return types.void(array, index, vector), emit


@intrinsic(prefer_literal=True)
def splat(_: Any, value: Any, lanes: Any) -> Any:
    """A float, or an int32 word, in every lane."""
    vector = Vector(lanes.literal_value, words=value == types.int32)
    scalar = types.int32 if vector.words else types.float32
    return vector(scalar, lanes), lambda c, builder, s, args: _splat(builder, args[0], vector.lanes)


@intrinsic
def pair(_: Any, first: Any, second: Any) -> Any:
    """Round two float vectors into one vector of words."""
    vector = Vector(first.lanes, words=True)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        order = [lane + half * first.lanes for lane in range(first.lanes) for half in (0, 1)]
        halves = [_round(builder, values) for values in arguments]
        return builder.bitcast(_shuffle(builder, halves[0], halves[1], order), vector.ir)

    return vector(first, second), emit


@intrinsic
def add_product(_: Any, total: Any, left: Any, right: Any) -> Any:
    """`total + left * right`. Words add the products of both their halves."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums, a, b = arguments
        if not left.words:
            return _call(builder, "fmuladd", a, b, sums)
        if HAS_BFLOAT16:
            return _by_register(builder, _dot_pairs, sums, a, b)
        sums = _call(builder, "fmuladd", _high_halves(builder, a), _high_halves(builder, b), sums)
        high = [builder.bitcast(builder.and_(x, _fill(x, -1 << 16)), total.ir) for x in (a, b)]
        return _call(builder, "fmuladd", *high, sums)

    return total(total, left, right), emit


@intrinsic
def maximum(_: Any, left: Any, right: Any) -> Any:
    return left(left, right), lambda c, builder, s, args: _maximum(builder, *args)


@intrinsic
def keep_up_to(_: Any, values: Any, index: Any, limits: Any) -> Any:
    """`values` in the lanes where `index <= limits`, and minus infinity in the others."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kept = builder.fcmp_ordered("<=", arguments[1], arguments[2])
        return builder.select(kept, arguments[0], _fill(arguments[0], -math.inf))

    return values(values, index, limits), emit


@intrinsic
def exp2(_: Any, powers: Any) -> Any:
    """2 ** x for x up to 127, to within a few ulps; exactly 0 from -127 down."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        x = _maximum(builder, _fill(arguments[0], -127.0), arguments[0])
        # Adding this rounds to a whole number, and leaves it, biased, in the lowest bits.
        magic = _fill(x, 1.5 * 2**23 + 127)
        shifted = builder.fadd(x, magic)
        fraction = builder.fsub(x, builder.fsub(shifted, magic))
        series = [_fill(x, math.log(2) ** n / math.factorial(n)) for n in range(7)]
        result = series.pop()
        while series:
            result = _call(builder, "fmuladd", result, fraction, series.pop())
        bits = builder.bitcast(shifted, ir.VectorType(_I32, powers.lanes))
        return builder.fmul(result, builder.bitcast(builder.shl(bits, _fill(bits, 23)), x.type))

    return powers(powers), emit


@intrinsic
def add_lanes(_: Any, vector: Any) -> Any:
    return types.float32(vector), lambda c, builder, s, args: _fold(builder, builder.fadd, args[0])


@intrinsic
def largest_lane(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _fold(builder, lambda a, b: _maximum(builder, a, b), arguments[0])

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
            right = _splat(builder, context.cast(builder, right, kind, types.float32), vector.lanes)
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


def _fill(like: Any, value: float) -> Any:
    return ir.Constant(like.type, [value] * like.type.count)


def _splat(builder: Any, value: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.VectorType(value.type, 1)(ir.Undefined), value, _I32(0))
    return _shuffle(builder, single, single, [0] * lanes)


def _shuffle(builder: Any, first: Any, second: Any, order: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(order))(list(order)))


def _maximum(builder: Any, left: Any, right: Any) -> Any:
    """`right` if either is NaN, which is what one x86 instruction does."""
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _fold(builder: Any, combine: Callable[[Any, Any], Any], values: Any) -> Any:
    while (half := values.type.count // 2) > 0:
        values = combine(
            *(_shuffle(builder, values, values, range(n, n + half)) for n in (0, half))
        )
    return builder.extract_element(values, _I32(0))


def _high_halves(builder: Any, words: Any) -> Any:
    """The bfloat16 in the low half of each word, moved up to make a float32."""
    shifted = builder.shl(words, _fill(words, 16))
    return builder.bitcast(shifted, ir.VectorType(_F32, words.type.count))


def _round(builder: Any, values: Any) -> Any:
    lanes = values.type.count
    if HAS_BFLOAT16:
        rounded = builder.fptrunc(values, ir.VectorType(_BF16, lanes))
        return builder.bitcast(rounded, ir.VectorType(_I16, lanes))
    bits = builder.bitcast(values, ir.VectorType(_I32, lanes))
    odd = builder.and_(builder.lshr(bits, _fill(bits, 16)), _fill(bits, 1))
    bits = builder.add(bits, builder.add(odd, _fill(bits, 0x7FFF)))
    return builder.trunc(builder.lshr(bits, _fill(bits, 16)), ir.VectorType(_I16, lanes))


def _dot_pairs(builder: Any, sums: Any, left: Any, right: Any) -> Any:
    halves = [builder.bitcast(x, ir.VectorType(_BF16, 32)) for x in (left, right)]
    return _invoke(builder, "llvm.x86.avx512bf16.dpbf16ps.512", sums, *halves)


def _by_register(builder: Any, emit: Callable[..., Any], *vectors: Any) -> Any:
    """Apply an instruction that takes exactly 16 lanes to longer vectors."""
    parts = [
        emit(builder, *(_shuffle(builder, x, x, range(n, n + 16)) for x in vectors))
        for n in range(0, vectors[0].type.count, 16)
    ]
    while len(parts) > 1:
        order = range(2 * parts[0].type.count)
        parts = [
            _shuffle(builder, a, b, order) for a, b in zip(parts[::2], parts[1::2], strict=True)
        ]
    return parts[0]


def _call(builder: Any, operation: str, *vectors: Any) -> Any:
    return _invoke(builder, f"llvm.{operation}.v{vectors[0].type.count}f32", *vectors)


def _invoke(builder: Any, name: str, *arguments: Any) -> Any:
    kind = ir.FunctionType(arguments[0].type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)
