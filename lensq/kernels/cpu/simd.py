"""What this chip can do, and LLVM's code for each vector operation on it."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features

_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(
    ","
)
HAS_AVX512 = "+avx512dq" in _FEATURES
HAS_BFLOAT16 = "+avx512bf16" in _FEATURES
HAS_INT8 = "+avx512vnni" in _FEATURES
HAS_TILES = "+amx-bf16" in _FEATURES

LANES = 16
WIDE = 64 if HAS_AVX512 else 16  # six wide vectors fill three quarters of the registers
LINE = 64  # bytes in a cache line

F32, I32, I16 = ir.FloatType(), ir.IntType(32), ir.IntType(16)
# Adding this to a float rounds it to a whole number, and leaves that in the lowest bits.
_ROUNDER = 1.5 * 2**23


class _BFloat16(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BF16 = _BFloat16()


def fill(like: Any, value: float) -> Any:
    return ir.Constant(like.type, [value] * like.type.count)


def load(builder: Any, pointer: Any, lanes: int) -> Any:
    vector = ir.VectorType(pointer.type.pointee, lanes)
    return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1)


def splat(builder: Any, value: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.VectorType(value.type, 1)(ir.Undefined), value, I32(0))
    return shuffle(builder, single, single, [0] * lanes)


def shuffle(builder: Any, first: Any, second: Any, order: Iterable[int]) -> Any:
    order = list(order)
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(order))(order))


def interleave(builder: Any, first: Any, second: Any) -> Any:
    lanes = first.type.count
    return shuffle(builder, first, second, (n // 2 + n % 2 * lanes for n in range(2 * lanes)))


def maximum(builder: Any, left: Any, right: Any) -> Any:
    """`right` if either is NaN, which is what one x86 instruction does."""
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def fold(builder: Any, combine: Callable[[Any, Any], Any], values: Any, lanes: int = 1) -> Any:
    """Combine the two halves until `lanes` are left. One lane is returned as a scalar."""
    while (half := values.type.count // 2) >= lanes:
        values = combine(*(shuffle(builder, values, values, range(n, n + half)) for n in (0, half)))
    return values if lanes > 1 else builder.extract_element(values, I32(0))


def by_register(builder: Any, emit: Callable[..., Any], *vectors: Any) -> Any:
    """Apply an operation on exactly `LANES` lanes to longer vectors."""
    parts = [
        emit(builder, *(shuffle(builder, x, x, range(n, n + LANES)) for x in vectors))
        for n in range(0, vectors[0].type.count, LANES)
    ]
    while len(parts) > 1:
        order = range(2 * parts[0].type.count)
        parts = [shuffle(builder, parts[n], parts[n + 1], order) for n in range(0, len(parts), 2)]
    return parts[0]


def low_halves(builder: Any, words: Any) -> Any:
    """The bfloat16 in the low half of each word, moved up to make a float32."""
    return _as(builder, builder.shl(words, fill(words, 16)), F32)


def widen(builder: Any, halves: Any) -> Any:
    """From bfloat16 to float32."""
    return low_halves(builder, builder.zext(halves, ir.VectorType(I32, halves.type.count)))


def to_bfloat16(builder: Any, values: Any) -> Any:
    lanes = values.type.count
    if HAS_BFLOAT16:
        return _as(builder, builder.fptrunc(values, ir.VectorType(_BF16, lanes)), I16)
    bits = _as(builder, values, I32)
    odd = builder.and_(builder.lshr(bits, fill(bits, 16)), fill(bits, 1))
    bits = builder.add(bits, builder.add(odd, fill(bits, 0x7FFF)))
    return builder.trunc(builder.lshr(bits, fill(bits, 16)), ir.VectorType(I16, lanes))


def to_whole(builder: Any, values: Any, width: int) -> Any:
    """The lowest `width` bits of the nearest whole number."""
    bits = _as(builder, builder.fadd(values, fill(values, _ROUNDER)), I32)
    return builder.trunc(bits, ir.VectorType(ir.IntType(width), values.type.count))


def round_pairs(builder: Any, low: Any, high: Any) -> Any:
    if HAS_BFLOAT16:
        name, kind = "llvm.x86.avx512bf16.cvtne2ps2bf16.512", ir.VectorType(_BF16, 2 * LANES)
        both = builder.bitcast(_call(builder, name, high, low, kind=kind), ir.VectorType(I16, 32))
        halves = [shuffle(builder, both, both, range(n, n + LANES)) for n in (0, LANES)]
    else:
        halves = [to_bfloat16(builder, x) for x in (low, high)]
    return builder.bitcast(interleave(builder, *halves), ir.VectorType(I32, LANES))


def add_floats(builder: Any, sums: Any, left: Any, right: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{sums.type.count}f32", left, right, sums)


def add_pairs(builder: Any, sums: Any, left: Any, right: Any) -> Any:
    """Add the products of both bfloat16 in each word."""
    if HAS_BFLOAT16:
        halves = [builder.bitcast(x, ir.VectorType(_BF16, 2 * LANES)) for x in (left, right)]
        return _call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", sums, *halves)
    sums = add_floats(builder, sums, low_halves(builder, left), low_halves(builder, right))
    high = [_as(builder, builder.and_(x, fill(x, -1 << 16)), F32) for x in (left, right)]
    return add_floats(builder, sums, *high)


def add_quads(builder: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    """Add the products of the four bytes in each word, to integers. Needs `HAS_INT8`."""
    return _call(builder, "llvm.x86.avx512.vpdpbusd.512", sums, unsigned, signed)


def add_halves(builder: Any, sums: Any, left: Any, right: Any) -> Any:
    """Add the products of both int16 in each word, to integers. Needs `HAS_INT8`."""
    return _call(builder, "llvm.x86.avx512.vpdpwssd.512", sums, left, right)


def halfwise(builder: Any, left: Any, right: Any) -> Any:
    """The sum of two vectors of words, each of which holds two int16."""
    halves = [builder.bitcast(x, ir.VectorType(I16, 2 * LANES)) for x in (left, right)]
    return builder.bitcast(builder.add(*halves), left.type)


def exp2(builder: Any, x: Any, degree: int) -> Any:
    if HAS_AVX512:
        every_lane = (x, I16(-1), I32(4))
        fraction = _call(builder, "llvm.x86.avx512.mask.reduce.ps.512", x, I32(9), *every_lane)
        series = _exp2_between(builder, fraction, degree, 0, 1)
        return _call(builder, "llvm.x86.avx512.mask.scalef.ps.512", series, x, *every_lane)
    x = maximum(builder, fill(x, -127.0), x)
    x = builder.select(builder.fcmp_ordered(">", x, fill(x, 128.0)), fill(x, 128.0), x)
    biased = builder.fadd(x, fill(x, _ROUNDER + 127))
    fraction = builder.fsub(x, builder.fsub(biased, fill(x, _ROUNDER + 127)))
    bits = _as(builder, biased, I32)
    power = _as(builder, builder.shl(bits, fill(bits, 23)), F32)
    return builder.fmul(_exp2_between(builder, fraction, degree, -0.5, 0.5), power)


def prefetch(builder: Any, address: Any, level: int = 2) -> None:
    """Into the cache of that level. `address` is a number or a pointer."""
    cast = builder.bitcast if isinstance(address.type, ir.PointerType) else builder.inttoptr
    arguments = cast(address, cgutils.voidptr_t), I32(0), I32(4 - level), I32(1)
    _call(builder, "llvm.prefetch.p0", *arguments, kind=ir.VoidType())


def _exp2_between(builder: Any, x: Any, degree: int, low: float, high: float) -> Any:
    nodes = low + (high - low) * (np.polynomial.chebyshev.chebpts1(64) + 1) / 2
    terms = np.polyfit(nodes, 2**nodes, degree, w=2**-nodes).tolist()
    result = fill(x, terms[0])
    for term in terms[1:]:
        result = add_floats(builder, fill(x, term), result, x)
    return result


def _as(builder: Any, values: Any, element: Any) -> Any:
    return builder.bitcast(values, ir.VectorType(element, values.type.count))


def _call(builder: Any, name: str, *arguments: Any, kind: Any = None) -> Any:
    """Returns the type of its first argument, unless `kind` says otherwise."""
    signature = ir.FunctionType(kind or arguments[0].type, [x.type for x in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)
