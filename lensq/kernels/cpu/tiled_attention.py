"""Attention for many queries at once, in the tower and in prefill, with a running softmax.

A tile is `WIDE` queries, one to a lane, so the softmax never crosses lanes. Everything moves as
the words of `products`.
"""

from typing import Any

import numpy as np
from numba import prange, types
from numba.extending import overload

from lensq.kernels.cpu.compiling import Array, helper, kernel
from lensq.kernels.cpu.products import multiply, scratch, to_words
from lensq.kernels.cpu.rowwise import LOG2_E
from lensq.kernels.cpu.vectors import (
    WIDE,
    exp2,
    keep_up_to,
    load,
    maximum,
    splat,
    store,
)

KEYS = 64  # scored at a time, so that a tile's working set stays in the first-level cache


@kernel
def attend(
    queries: Array,
    keys: Array,
    values: Array,
    tables: Array,
    starts: Array,
    contexts: Array,
    causal: bool,
    size: int,
    out: Array,
    threads: int,
) -> None:
    """`queries` and `out` are [tokens, heads, words]; `keys` and `values` are
    [blocks, kv_heads, block tokens, words], found through `tables`. `size` is the head size."""
    kv_heads, words = keys.shape[1], keys.shape[3]
    group, per_word = queries.shape[1] // kv_heads, size // words
    key_starts = np.zeros(len(contexts) + 1, np.int64)
    for sequence in range(len(contexts)):
        key_starts[sequence + 1] = key_starts[sequence] + -(-contexts[sequence] // KEYS) * KEYS
    packed_keys = np.empty((kv_heads, key_starts[-1], words), keys.dtype)
    packed_values = np.empty((kv_heads, key_starts[-1] // per_word, size), keys.dtype)
    for item in prange(len(contexts) * kv_heads):
        sequence, head = np.int64(item) // kv_heads, np.int64(item) % kv_heads
        first, last = key_starts[sequence], key_starts[sequence + 1]
        own_keys = packed_keys[head, first:last]
        own_values = packed_values[head, first // per_word : last // per_word]
        _gather(values[:, head], tables[sequence], contexts[sequence], own_keys)
        _pair_along_keys(own_keys, own_values)
        _gather(keys[:, head], tables[sequence], contexts[sequence], own_keys)

    word_scratch = scratch(np.empty(threads * (words + KEYS) * WIDE + 16, keys.dtype), threads)
    float_scratch = scratch(np.empty(threads * (size + KEYS + 1) * WIDE + 16, np.float32), threads)
    for thread in prange(threads):
        turn = 0  # tiles are dealt out in turn, since causal ones differ in cost
        for sequence in range(len(contexts)):
            rows = slice(starts[sequence], starts[sequence + 1])
            for head in range(kv_heads):
                heads = slice(head * group, (head + 1) * group)
                for first in range(0, (rows.stop - rows.start) * group, WIDE):
                    turn += 1
                    if turn % threads == thread:
                        _tile(
                            queries[rows, heads],
                            first,
                            packed_keys[head, key_starts[sequence] :],
                            packed_values[head, key_starts[sequence] // per_word :],
                            contexts[sequence],
                            causal,
                            word_scratch[thread],
                            float_scratch[thread],
                            out[rows, heads],
                        )


@helper
def _tile(
    queries: Array,
    first: int,
    keys: Array,
    values: Array,
    context: int,
    causal: bool,
    word_scratch: Array,
    float_scratch: Array,
    out: Array,
) -> None:
    """Attend for the (token, head) pairs of `queries` [tokens, group, words] from `first` on."""
    tokens, group, words = queries.shape
    size = values.shape[1]
    per_word = size // words
    across, weights = word_scratch[:words], word_scratch[words : words + KEYS // per_word]
    scores, sums, limits = float_scratch[:KEYS], float_scratch[KEYS:-1], float_scratch[-1]
    lanes = min(WIDE, tokens * group - first)
    for lane in range(WIDE):
        token, head = divmod(first + min(lane, lanes - 1), group)
        limits[lane] = context - tokens + token if causal else context - 1  # the last key it sees
        for word in range(words):
            across[word, lane] = queries[token, head, word]

    scale = LOG2_E / np.sqrt(size)
    peak, total = splat(-np.inf, WIDE), splat(0.0, WIDE)
    for row in range(size):
        store(sums, (row, 0), total)
    for start in range(0, int(limits[-1]) + 1, KEYS):
        multiply(keys[start : start + KEYS], across, None, scores)
        for key in range(max(0, int(limits[0]) + 1 - start), KEYS):
            index = splat(float(start + key), WIDE)
            kept = keep_up_to(load(scores, (key, 0), WIDE), index, load(limits, (0,), WIDE))
            store(scores, (key, 0), kept)
        earlier = peak
        for key in range(KEYS):
            peak = maximum(peak, load(scores, (key, 0), WIDE))
        decay = exp2((earlier - peak) * scale)
        total = total * decay
        for key in range(KEYS):
            weight = exp2((load(scores, (key, 0), WIDE) - peak) * scale)
            store(scores, (key, 0), weight)
            total = total + weight
        to_words(scores, weights)
        multiply(values[start // per_word : (start + KEYS) // per_word].T, weights, decay, sums)

    share = splat(1.0, WIDE) / total
    for row in range(size):
        store(sums, (row, 0), load(sums, (row, 0), WIDE) * share)
    to_words(sums, across)
    for lane in range(lanes):
        token, head = divmod(first + lane, group)
        for word in range(words):
            out[token, head, word] = across[word, lane]


@helper
def _gather(blocks: Array, table: Array, context: int, out: Array) -> None:
    """Copy a sequence's rows out of their blocks, and fill the rest of `out` with zeros."""
    for token in range(context):
        source = blocks[table[token // blocks.shape[1]], token % blocks.shape[1]]
        for word in range(out.shape[1]):
            out[token, word] = source[word]
    for token in range(context, len(out)):
        for word in range(out.shape[1]):
            out[token, word] = 0


def _pair_along_keys(rows: Array, out: Array) -> None:
    """Regroup values so that a word holds one channel of neighbouring keys."""


@overload(_pair_along_keys)
def _pair_along_keys_for(rows: Any, out: Any) -> Any:
    def copy(rows: Any, out: Any) -> None:
        for row in range(len(out)):
            for word in range(rows.shape[1]):
                out[row, word] = rows[row, word]

    def interleave(rows: Any, out: Any) -> None:
        for row in range(len(out)):
            for word in range(rows.shape[1]):
                even, odd = rows[2 * row, word], rows[2 * row + 1, word]
                out[row, 2 * word] = even & 0xFFFF | odd << 16
                out[row, 2 * word + 1] = even >> 16 & 0xFFFF | odd & ~0xFFFF

    return interleave if rows.dtype == types.int32 else copy
