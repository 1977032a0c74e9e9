"""Attention for many queries at once, in the tower and in prefill.

A tile is `WIDE` queries, one to a lane, so the softmax never crosses lanes. Everything moves as
packed words. Weights are relative to some earlier score of their query. That need not
be the highest, since floats have range to spare, so it is raised only when a weight grows large.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from lensq.kernels.cpu.compiling import Array, ThreadContext, claim, helper, inlined, kernel
from lensq.kernels.cpu.microkernels import ROWS, multiply, store_two
from lensq.kernels.cpu.rowwise import LOG2_E
from lensq.kernels.cpu.simd import LINE, WIDE
from lensq.kernels.cpu.vectors import (
    EXACT,
    ROUGH,
    add_product,
    address,
    exp2,
    keep_up_to,
    largest_lane,
    load,
    maximum,
    mirror_square,
    prefetch,
    splat,
    store,
    zip_halves,
)

KEYS = 12 * ROWS  # scored at a time
COPIED = 8  # words at a time; a head has at least as many
LARGE = 2.0**20


def scratch_shapes(context: int, size: int, words: int) -> list[tuple[int, ...]]:
    """A thread's packed keys, packed values, words, rows of a tile, and floats."""
    even = context + context % 2
    return [
        (even, words),
        (even * words // size, size),
        (words + KEYS, WIDE),
        (WIDE, words),
        (size + KEYS + 1, WIDE),
    ]


@kernel
def attend(
    team: ThreadContext,
    queries: Array,
    keys: Array,
    values: Array,
    tables: Array,
    starts: Array,
    contexts: Array,
    causal: bool,
    packed_keys: Array,
    packed_values: Array,
    words: Array,
    along: Array,
    floats: Array,
    out: Array,
) -> None:
    """`queries` and `out` are [tokens, heads, words]; `keys` and `values` are
    [blocks, kv_heads, block tokens, words], found through `tables`."""
    kv_heads, thread = keys.shape[1], team[0]
    group = queries.shape[1] // kv_heads
    own_keys, own_values = packed_keys[thread], packed_values[thread]
    task, passed = thread, 0  # tiles are numbered through all sequences and heads
    for sequence in range(len(contexts)):
        rows, context = slice(starts[sequence], starts[sequence + 1]), contexts[sequence]
        tiles = -(-(rows.stop - rows.start) * group // WIDE)
        for head in range(kv_heads):
            heads = slice(head * group, (head + 1) * group)
            passed += tiles
            if task < passed:
                _pack(
                    keys[:, head], values[:, head], tables[sequence], context, own_keys, own_values
                )
            while task < passed:
                first = (passed - 1 - task) * WIDE  # the last tile sees most keys, so it leads
                _tile(
                    queries[rows, heads], first, own_keys, own_values, context, causal,
                    words[thread], along[thread], floats[thread], out[rows, heads],
                )  # fmt: skip
                task = claim(team)


@helper
def _tile(
    queries: Array,
    first: int,
    keys: Array,
    values: Array,
    context: int,
    causal: bool,
    word_scratch: Array,
    along: Array,
    float_scratch: Array,
    out: Array,
) -> None:
    """Attend for the (token, head) pairs of `queries` [tokens, group, words] from `first` on."""
    tokens, group, words = queries.shape
    size = values.shape[1]
    per_word = size // words
    across, weights = word_scratch[:words], word_scratch[words:]
    scores, sums, limits = float_scratch[:KEYS], float_scratch[KEYS:-1], float_scratch[-1]
    lanes = min(WIDE, tokens * group - first)
    for lane in range(WIDE):
        token, head = divmod(first + min(lane, lanes - 1), group)
        limits[lane] = context - tokens + token if causal else context - 1  # the last key it sees
        _copy(queries[token, head], along[lane])
        for at in range(0, 4 * words, LINE):
            prefetch(address(out[token, head]) + at)
    _transpose(along, across)

    scale, stop = np.float32(LOG2_E / np.sqrt(size)), int(limits[-1]) + 1
    level = total = splat(0.0, WIDE)
    for start in range(0, stop, KEYS):
        count = min(KEYS, stop + stop % 2 - start)
        own_values = values[start // per_word : (start + count) // per_word]
        multiply(keys[start : start + count], across, scores, False, None)
        for key in range(max(0, int(limits[0]) + 1 - start), count):
            index = splat(float(start + key), WIDE)
            kept = keep_up_to(load(scores, (key, 0), WIDE), index, load(limits, (0,), WIDE))
            store(scores, (key, 0), kept)
        if not start:
            level = load(scores, (0, 0), WIDE) * scale
        added = _weigh(scores, count, scale, level, weights)
        if largest_lane(added) > LARGE:
            earlier = level
            for key in range(count):
                level = maximum(level, load(scores, (key, 0), WIDE) * scale)
            decay = exp2(earlier - level, EXACT)
            for row in range(size):
                store(sums, (row, 0), load(sums, (row, 0), WIDE) * decay)
            total, added = total * decay, _weigh(scores, count, scale, level, weights)
        total = total + added
        multiply(own_values.T, weights, sums, start > 0, None)

    share = splat(1.0, WIDE) / total
    for row in range(0, size, 2):
        even, odd = load(sums, (row, 0), WIDE), load(sums, (row + 1, 0), WIDE)
        store_two(across, row, even * share, odd * share)
    _transpose(across, along)
    for lane in range(lanes):
        _copy(along[lane], out[divmod(first + lane, group)])


@inlined
def _copy(source: Array, out: Array) -> None:
    for start in range(0, len(source), COPIED):
        at = min(start, len(source) - COPIED)
        store(out, (at,), load(source, (at,), COPIED))


@inlined
def _transpose(source: Array, out: Array) -> None:
    rows, columns = source.shape
    for top in range(0, rows, COPIED):
        for left in range(0, columns, COPIED):
            corner = min(top, rows - COPIED), min(left, columns - COPIED)
            mirror_square(source, corner, out, COPIED)


def _weigh(scores: Array, count: int, scale: Any, level: Any, weights: Array) -> Any:
    """Store 2 ** (score * scale - level) for `count` keys, and return their sum."""


@overload(_weigh, jit_options={"_nrt": False, "forceinline": True})
def _weigh_for(scores: Any, count: Any, scale: Any, level: Any, weights: Any) -> Any:
    degree = ROUGH if weights.dtype == types.int32 else EXACT

    def weigh(scores: Any, count: Any, scale: Any, level: Any, weights: Any) -> Any:
        total, below, factor = splat(0.0, WIDE), level * -1.0, splat(scale, WIDE)
        for key in range(0, count, 2):
            even = exp2(add_product(below, load(scores, (key, 0), WIDE), factor), degree)
            odd = exp2(add_product(below, load(scores, (key + 1, 0), WIDE), factor), degree)
            store_two(weights, key, even, odd)
            total = total + (even + odd)
        return total

    return weigh


@helper
def _pack(
    keys: Array, values: Array, table: Array, context: int, own_keys: Array, own_values: Array
) -> None:
    """Copy a sequence's rows out of their blocks. An odd last row is repeated."""
    block_tokens, words = np.uint32(keys.shape[1]), keys.shape[2]
    for token in range(0, context, 2):
        a = _place(table, token, block_tokens)
        b = _place(table, min(token + 1, context - 1), block_tokens)
        for start in range(0, words, COPIED):
            at = min(start, words - COPIED)
            store(own_keys, (token, at), load(keys, (*a, at), COPIED))
            store(own_keys, (token + 1, at), load(keys, (*b, at), COPIED))
            even, odd = load(values, (*a, at), COPIED), load(values, (*b, at), COPIED)
            _store_values(own_values, token, at, even, odd)


@inlined
def _place(table: Array, token: int, block_tokens: Any) -> tuple[Any, Any]:
    return table[np.uint32(token) // block_tokens], np.uint32(token) % block_tokens


def _store_values(out: Array, token: int, at: int, even: Any, odd: Any) -> None:
    """In bfloat16, a word then holds one channel of two neighbouring keys."""


@overload(_store_values, jit_options={"_nrt": False, "forceinline": True})
def _store_values_for(out: Any, token: Any, at: Any, even: Any, odd: Any) -> Any:
    def apart(out: Any, token: Any, at: Any, even: Any, odd: Any) -> None:
        store(out, (token, at), even)
        store(out, (token + 1, at), odd)

    def together(out: Any, token: Any, at: Any, even: Any, odd: Any) -> None:
        store(out, (token >> 1, 2 * at), zip_halves(even, odd))

    return together if out.dtype == types.int32 else apart
