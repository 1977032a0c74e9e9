"""The product with a 4-bit weight. One group of one panel is unpacked at a time, in cache."""

import numpy as np
from numba import prange

from lensq.kernels.cpu.compiling import Array, helper, kernel
from lensq.kernels.cpu.products import multiply, scratch, to_words
from lensq.kernels.cpu.vectors import WIDE, load, load_nibbles, splat, store


@kernel
def product(
    x: Array, words: Array, zeros: Array, scales: Array, bias: Array, out: Array, threads: int
) -> None:
    """`x` is [tokens, words], with tokens a multiple of `ROWS`. A panel is `WIDE` outputs:
    `words` is [panels, inputs, WIDE / 8], and `zeros` and `scales` are [panels, groups, ...]."""
    panels, groups = scales.shape[:2]
    group, group_words = words.shape[1] // groups, x.shape[1] // groups
    floats = scratch(np.empty(threads * (group + len(x)) * WIDE + 16, np.float32), threads)
    weights = scratch(np.empty(threads * group_words * WIDE + 16, x.dtype), threads)
    for thread in prange(threads):
        unpacked, sums = floats[thread, :group], floats[thread, group:]
        for panel in range(np.int64(thread), panels, threads):
            for token in range(len(x)):
                store(sums, (token, 0), load(bias, (panel * WIDE,), WIDE))
            for n in range(groups):
                own = words[panel, n * group : (n + 1) * group]
                _unpack(own, zeros[panel, n], scales[panel, n], unpacked)
                to_words(unpacked, weights[thread])
                inputs = x[:, n * group_words : (n + 1) * group_words]
                multiply(inputs, weights[thread], splat(1.0, WIDE), sums)
            for token in range(len(out)):
                store(out, (token, panel * WIDE), load(sums, (token, 0), WIDE))


@helper
def _unpack(words: Array, zeros: Array, scales: Array, out: Array) -> None:
    zero, scale = load_nibbles(zeros, (0,), WIDE), load(scales, (0,), WIDE)
    for row in range(len(words)):
        store(out, (row, 0), (load_nibbles(words, (row, 0), WIDE) - zero) * scale)
