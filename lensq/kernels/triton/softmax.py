"""Online softmax: attention over one tile of keys at a time, for every attention kernel.

The state is float32. For each query row it holds the peak score so far, the total of the weights
relative to that peak, and the sum of values under those weights. Scores are in base 2.
"""

import triton
import triton.language as tl

from lensq.kernels.triton.heads import load_heads

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def begin(queries: tl.tuple) -> tl.tuple:
    ROWS: tl.constexpr = queries[0].shape[0]
    peak = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.full([ROWS], 0.0, tl.float32)
    return peak, total, [tl.full(part.shape, 0.0, tl.float32) for part in queries]


@triton.jit
def step(
    state: tl.tuple,
    queries: tl.tuple,
    key_rows: tl.tensor,
    value_rows: tl.tensor,
    present: tl.tensor | None,
    visible: tl.tensor | None,
    HEAD: tl.constexpr,
) -> tl.tuple:
    """Take in the keys and values at two vectors of pointers.

    `present` [keys] says which may be read, and `visible` [rows or 1, keys] which count for each
    row. None means all. Every row must see a key in its first step, or its peak is not finite.
    """
    SCALE: tl.constexpr = LOG2_E * HEAD**-0.5
    old_peak, total, sums = state

    # "ieee" keeps float32 matmuls out of TF32. 16-bit matmuls use tensor cores all the same.
    keys = load_heads(key_rows, present, HEAD)
    scores = tl.dot(queries[0], tl.trans(keys[0]), input_precision="ieee")
    if len(keys) > 1:
        scores = tl.dot(queries[1], tl.trans(keys[1]), scores, input_precision="ieee")
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))

    peak = tl.maximum(old_peak, tl.max(scores, 1) * SCALE)
    weights = tl.exp2(scores * SCALE - peak[:, None])
    decay = tl.exp2(old_peak - peak)
    total = total * decay + tl.sum(weights, 1)

    values = load_heads(value_rows, present, HEAD)
    weights = weights.to(values[0].dtype)
    new_sums = ()
    for part in tl.static_range(len(values)):
        decayed = sums[part] * decay[:, None]
        new_sums += (tl.dot(weights, values[part], decayed, input_precision="ieee"),)
    return peak, total, new_sums


@triton.jit
def finish(state: tl.tuple) -> tl.tuple:
    """The attended heads, and log2 of each row's softmax denominator. No steps give zeros."""
    peak, total, sums = state
    total = tl.where(total == 0.0, 1.0, total)
    share = 1.0 / total
    return [part * share[:, None] for part in sums], peak + tl.log2(total)
