"""The matmul with a 4-bit weight. One group of one panel is unpacked at a time, in cache."""

from lensq.kernels.cpu.compiling import Array, ThreadContext, claim, helper, kernel
from lensq.kernels.cpu.microkernels import multiply, store_two
from lensq.kernels.cpu.simd import WIDE
from lensq.kernels.cpu.vectors import load, load_nibbles, store


@kernel
def matmul(
    thread: ThreadContext,
    x: Array,
    words: Array,
    zeros: Array,
    scales: Array,
    bias: Array,
    weights: Array,
    sums: Array,
    out: Array,
) -> None:
    """`x` is [tokens, words]. A panel is `WIDE` outputs: `words` is [panels, inputs, WIDE / 8], and
    `zeros` and `scales` are [panels, groups, ...]. `weights` and `sums` are scratch."""
    panels, groups = scales.shape[:2]
    group, group_words = words.shape[1] // groups, x.shape[1] // groups
    unpacked, own_sums, panel = weights[thread[0]], sums[thread[0]], thread[0]
    while panel < panels:
        for n in range(groups):
            own = words[panel, n * group : (n + 1) * group]
            _unpack(own, zeros[panel, n], scales[panel, n], unpacked)
            inputs = x[:, n * group_words : (n + 1) * group_words]
            multiply(inputs, unpacked, own_sums, n > 0, None)
        for token in range(len(out)):
            y = load(own_sums, (token, 0), WIDE) + load(bias, (panel * WIDE,), WIDE)
            store(out, (token, panel * WIDE), y)
        panel = claim(thread)


@helper
def _unpack(words: Array, zeros: Array, scales: Array, out: Array) -> None:
    zero, scale = load_nibbles(zeros, (0,), WIDE), load(scales, (0,), WIDE)
    for row in range(0, len(words), 2):
        even, odd = load_nibbles(words, (row, 0), WIDE), load_nibbles(words, (row + 1, 0), WIDE)
        store_two(out, row, (even - zero) * scale, (odd - zero) * scale)
