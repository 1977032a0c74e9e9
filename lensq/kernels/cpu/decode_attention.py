"""Attention for sequences with one query, read straight from their blocks."""

import numpy as np

from lensq.kernels.blocks import BLOCK_TOKENS
from lensq.kernels.cpu.compiling import Array, ThreadContext, claim, helper, inlined, kernel
from lensq.kernels.cpu.microkernels import dot_rows
from lensq.kernels.cpu.rowwise import LOG2_E
from lensq.kernels.cpu.simd import LANES, LINE
from lensq.kernels.cpu.vectors import (
    EXACT,
    add_lanes,
    add_product,
    address,
    exp2,
    largest_lane,
    load,
    maximum,
    prefetch,
    splat,
    store,
)

STRIDE = 2 * LANES  # head sizes are multiples of this
AHEAD = 2  # blocks lie anywhere, so they are asked for this many in advance


@kernel
def attend(
    team: ThreadContext,
    queries: Array,
    keys: Array,
    values: Array,
    tables: Array,
    contexts: Array,
    scores: Array,
    sums: Array,
    out: Array,
) -> None:
    """`queries` and `keys` are words. `scores` and `sums` are scratch, [threads, group, ...]."""
    thread, group = team[0], scores.shape[1]
    task = thread
    while task < len(contexts) * keys.shape[1]:
        # Head by head, so that a prefix that many sequences share stays in the cache.
        head, row = divmod(task, len(contexts))
        heads = slice(head * group, (head + 1) * group)
        table, context = tables[row, : -(-contexts[row] // BLOCK_TOKENS)], contexts[row]
        _score(queries[row, heads], keys, values, head, table, scores[thread])
        _softmax(scores[thread], context, LOG2_E / np.sqrt(out.shape[2]))
        _mix(scores[thread], values, head, table, context, sums[thread], out[row, heads])
        task = claim(team)


@helper
def _score(
    queries: Array, keys: Array, values: Array, head: int, table: Array, scores: Array
) -> None:
    group = len(queries)
    for n in range(len(table)):
        for query in range(group):
            if n + AHEAD < len(table):
                _fetch(keys, table[n + AHEAD], head, query, group)
            else:
                _fetch(values, table[(n + AHEAD) % len(table)], head, query, group)
            store(scores, (query, n * BLOCK_TOKENS), dot_rows(keys[table[n], head], queries[query]))


@inlined
def _fetch(blocks: Array, block: int, head: int, part: int, parts: int) -> None:
    """A block is asked for in parts between the arithmetic, which then hides some of the wait."""
    start, size = address(blocks[block, head]), blocks.strides[1]
    for at in range(start + part * size // parts, start + (part + 1) * size // parts, LINE):
        prefetch(at)


@helper
def _softmax(scores: Array, context: int, scale: float) -> None:
    padded = -(-context // LANES) * LANES
    for query in range(len(scores)):
        for key in range(context, padded):
            scores[query, key] = -np.inf
        peaks, sums = splat(-np.inf, LANES), splat(0.0, LANES)
        for at in range(0, padded, LANES):
            peaks = maximum(peaks, load(scores, (query, at), LANES))
        peak = largest_lane(peaks)
        for at in range(0, padded, LANES):
            weights = exp2((load(scores, (query, at), LANES) - peak) * scale, EXACT)
            store(scores, (query, at), weights)
            sums = sums + weights
        share = 1 / add_lanes(sums)
        for at in range(0, padded, LANES):
            store(scores, (query, at), load(scores, (query, at), LANES) * share)


@helper
def _mix(
    weights: Array, values: Array, head: int, table: Array, context: int, sums: Array, out: Array
) -> None:
    group, size = out.shape
    for query in range(group):
        for at in range(0, size, STRIDE):
            store(sums, (query, at), splat(0.0, STRIDE))
    for n, block in enumerate(table):
        first = n * BLOCK_TOKENS
        for query in range(group):
            _fetch(values, table[min(n + AHEAD, len(table) - 1)], head, query, group)
            for at in range(0, size, STRIDE):
                total = splat(0.0, STRIDE)
                for key in range(min(BLOCK_TOKENS, context - first)):
                    weight = splat(weights[query, np.uint64(first + key)], STRIDE)
                    total = add_product(total, weight, load(values, (block, head, key, at), STRIDE))
                store(sums, (query, at), total + load(sums, (query, at), STRIDE))
    for query in range(group):
        for at in range(0, size, STRIDE):
            store(out, (query, at), load(sums, (query, at), STRIDE))
