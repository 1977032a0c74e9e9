"""The register-sized matrix product that attention and the 4-bit product are built from.

Operands are 32-bit words: one float32, or two bfloat16 that the chip multiplies in one instruction.
"""

from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import overload

from lensq.kernels.cpu.compiling import Array, helper
from lensq.kernels.cpu.vectors import WIDE, add_product, load, pair, splat, store

ROWS = 4  # of the left operand, summed at a time; its row count is a multiple of this


@helper
def multiply(left: Array, right: Array, decay: Any, out: Array) -> None:
    """`out = out * decay + left @ right`, where no decay means that `out` starts from zero."""
    for row in range(0, left.shape[0], ROWS):
        a = b = c = d = splat(0.0, WIDE)
        if decay is not None:
            a, b = load(out, (row, 0), WIDE) * decay, load(out, (row + 1, 0), WIDE) * decay
            c, d = load(out, (row + 2, 0), WIDE) * decay, load(out, (row + 3, 0), WIDE) * decay
        for inner in range(left.shape[1]):
            lanes = load(right, (inner, 0), WIDE)
            a = add_product(a, splat(left[row, inner], WIDE), lanes)
            b = add_product(b, splat(left[row + 1, inner], WIDE), lanes)
            c = add_product(c, splat(left[row + 2, inner], WIDE), lanes)
            d = add_product(d, splat(left[row + 3, inner], WIDE), lanes)
        store(out, (row, 0), a)
        store(out, (row + 1, 0), b)
        store(out, (row + 2, 0), c)
        store(out, (row + 3, 0), d)


@numba.njit
def scratch(flat: Array, threads: int) -> Array:
    """Scratch as [threads, rows, WIDE] that starts on a cache line. `flat` has a line to spare."""
    skip = -np.int64(flat.ctypes.data) % 64 // 4
    return flat[skip : skip + len(flat) - 16].reshape((threads, -1, WIDE))


def to_words(floats: Array, words: Array) -> None:
    """Fill each row of `words` from one row of `floats`, or from two if they are bfloat16."""


@overload(to_words)
def _to_words_for(floats: Any, words: Any) -> Any:
    def copy(floats: Any, words: Any) -> None:
        for row in range(len(words)):
            store(words, (row, 0), load(floats, (row, 0), WIDE))

    def round_in_pairs(floats: Any, words: Any) -> None:
        for row in range(len(words)):
            even, odd = load(floats, (2 * row, 0), WIDE), load(floats, (2 * row + 1, 0), WIDE)
            store(words, (row, 0), pair(even, odd))

    return round_in_pairs if words.dtype == types.int32 else copy
