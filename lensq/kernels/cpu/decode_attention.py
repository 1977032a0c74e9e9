"""Attention for sequences with one query, read straight from their blocks."""

import numpy as np
from numba import prange

from lensq.kernels.blocks import BLOCK_TOKENS
from lensq.kernels.cpu.compiling import Array, helper, kernel
from lensq.kernels.cpu.rowwise import LOG2_E
from lensq.kernels.cpu.vectors import (
    LANES,
    add_lanes,
    add_product,
    exp2,
    largest_lane,
    load,
    maximum,
    splat,
    store,
)

STRIDE = 2 * LANES  # head sizes are multiples of this


@kernel
def attend(
    queries: Array, cache: Array, tables: Array, contexts: Array, out: Array, threads: int
) -> None:
    kv_heads, group = cache.shape[2], queries.shape[1] // cache.shape[2]
    scores = np.empty((threads, group, tables.shape[1] * BLOCK_TOKENS), np.float32)
    sums = np.empty((threads, group, queries.shape[2]), np.float32)
    for thread in prange(threads):
        # Dealt out in turn, so that long and short contexts spread over the threads.
        for item in range(np.int64(thread), len(contexts) * kv_heads, threads):
            row, head = item // kv_heads, item % kv_heads
            heads = slice(head * group, (head + 1) * group)
            table, context = tables[row], contexts[row]
            _score(queries[row, heads], cache[0, :, head], table, context, scores[thread])
            _mix(scores[thread], cache[1, :, head], table, context, sums[thread], out[row, heads])


@helper
def _score(queries: Array, keys: Array, table: Array, context: int, scores: Array) -> None:
    """Leave each query's softmax weights in `scores`."""
    group, size = queries.shape
    padded = -(-context // LANES) * LANES
    for first in range(0, context, BLOCK_TOKENS):
        block = table[first // BLOCK_TOKENS]
        for query in range(group):
            for key in range(min(BLOCK_TOKENS, context - first)):
                products = splat(0.0, STRIDE)
                for at in range(0, size, STRIDE):
                    q, k = load(queries, (query, at), STRIDE), load(keys, (block, key, at), STRIDE)
                    products = add_product(products, q, k)
                scores[query, first + key] = add_lanes(products)
    scale = LOG2_E / np.sqrt(size)
    for query in range(group):
        for key in range(context, padded):
            scores[query, key] = -np.inf
        peaks, sums = splat(-np.inf, LANES), splat(0.0, LANES)
        for at in range(0, padded, LANES):
            peaks = maximum(peaks, load(scores, (query, at), LANES))
        peak = largest_lane(peaks)
        for at in range(0, padded, LANES):
            weights = exp2((load(scores, (query, at), LANES) - peak) * scale)
            store(scores, (query, at), weights)
            sums = sums + weights
        share = 1 / add_lanes(sums)
        for at in range(0, padded, LANES):
            store(scores, (query, at), load(scores, (query, at), LANES) * share)


@helper
def _mix(
    weights: Array, values: Array, table: Array, context: int, sums: Array, out: Array
) -> None:
    group, size = out.shape
    for query in range(group):
        for at in range(0, size, STRIDE):
            store(sums, (query, at), splat(0.0, STRIDE))
    for first in range(0, context, BLOCK_TOKENS):
        block = table[first // BLOCK_TOKENS]
        for query in range(group):
            for at in range(0, size, STRIDE):
                total = splat(0.0, STRIDE)
                for key in range(min(BLOCK_TOKENS, context - first)):
                    weight = splat(weights[query, first + key], STRIDE)
                    total = add_product(total, weight, load(values, (block, key, at), STRIDE))
                store(sums, (query, at), total + load(sums, (query, at), STRIDE))
    for query in range(group):
        for at in range(0, size, STRIDE):
            store(out, (query, at), load(sums, (query, at), STRIDE))
