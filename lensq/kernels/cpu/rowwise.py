"""The operations that treat each token on its own. Widths are multiples of `LANES`."""

import math
from typing import Any

import numpy as np

from lensq.kernels.blocks import BLOCK_TOKENS
from lensq.kernels.cpu.compiling import Array, ThreadContext, helper, inlined, kernel, share
from lensq.kernels.cpu.simd import LANES
from lensq.kernels.cpu.vectors import (
    EXACT,
    add_lanes,
    add_product,
    exp2,
    load,
    splat,
    store,
)

LOG2_E = math.log2(math.e)
NARROW = 4  # lanes that divide half of a head of 72


@kernel
def add_norm(
    thread: ThreadContext,
    residual: Array,
    update: Array,
    weight: Array,
    bias: Array,
    eps: float,
    out: Array,
) -> None:
    """A layer norm; or, if `bias` is empty, an RMS norm."""
    tokens, width = residual.shape
    for token in share(thread, tokens):
        sums = splat(0.0, LANES)
        for at in range(0, width, LANES):
            x = load(residual, (token, at), LANES) + load(update, (token, at), LANES)
            store(residual, (token, at), x)
            sums = sums + x
        mean = add_lanes(sums) / width if len(bias) else 0.0
        squares = splat(0.0, LANES)
        for at in range(0, width, LANES):
            x = load(residual, (token, at), LANES) - mean
            squares = add_product(squares, x, x)
        scale = 1 / np.sqrt(add_lanes(squares) / width + eps)
        for at in range(0, width, LANES):
            x = (load(residual, (token, at), LANES) - mean) * scale * load(weight, (at,), LANES)
            store(out, (token, at), x + load(bias, (at,), LANES) if len(bias) else x)


@kernel
def norm_heads(thread: ThreadContext, qkv: Array, weights: Array, eps: float) -> None:
    heads, size = weights.shape
    for token in share(thread, len(qkv)):
        for head in range(heads):
            squares = splat(0.0, LANES)
            for at in range(0, size, LANES):
                x = load(qkv, (token, head, at), LANES)
                squares = add_product(squares, x, x)
            scale = 1 / np.sqrt(add_lanes(squares) / size + eps)
            for at in range(0, size, LANES):
                x = load(qkv, (token, head, at), LANES) * load(weights, (head, at), LANES)
                store(qkv, (token, head, at), x * scale)


@kernel
def swish(thread: ThreadContext, x: Array, slope: float, out: Array) -> None:
    """x * sigmoid(slope * x). If `x` is twice as wide as `out`, its second half multiplies that."""
    tokens, width = out.shape
    for token in share(thread, tokens):
        for at in range(0, width, LANES):
            gate = load(x, (token, at), LANES)
            decay = exp2(gate * (slope * -LOG2_E), EXACT)
            if x.shape[1] > width:
                gate = gate * load(x, (token, width + at), LANES)
            store(out, (token, at), gate / (decay + 1.0))


@kernel
def tower_rope(thread: ThreadContext, qkv: Array, cos: Array, sin: Array) -> None:
    for token in share(thread, len(qkv)):
        for part in range(2):
            for head in qkv[token, part]:
                _rotate(head, cos[token], sin[token], head)


@kernel
def rope_and_store(
    thread: ThreadContext,
    qkv: Array,
    cos: Array,
    sin: Array,
    cache: Array,
    slots: Array,
    queries: Array,
) -> None:
    tokens, heads, size = queries.shape
    kv_heads = cache.shape[2]
    for token in share(thread, tokens):
        block, offset = slots[token] // BLOCK_TOKENS, slots[token] % BLOCK_TOKENS
        stored = kv_heads if slots[token] >= 0 else 0
        for head in range(heads):
            _rotate(qkv[token, head], cos[token], sin[token], queries[token, head])
        for head in range(stored):
            _rotate(qkv[token, heads + head], cos[token], sin[token], cache[0, block, head, offset])
            for at in range(0, size, LANES):
                value = load(qkv, (token, heads + kv_heads + head, at), LANES)
                store(cache, (1, block, head, offset, at), value)


@helper
def _rotate(head: Array, cos: Array, sin: Array, out: Array) -> None:
    whole = len(cos) // LANES * LANES
    for at in range(0, whole, LANES):
        _turn(head, load(cos, (at,), LANES), load(sin, (at,), LANES), at, out, LANES)
    for at in range(whole, len(cos), NARROW):
        _turn(head, load(cos, (at,), NARROW), load(sin, (at,), NARROW), at, out, NARROW)


@inlined
def _turn(head: Array, cos: Any, sin: Any, at: int, out: Array, lanes: int) -> None:
    half = len(head) // 2
    low, high = load(head, (at,), lanes), load(head, (half + at,), lanes)
    store(out, (at,), low * cos - high * sin)
    store(out, (half + at,), high * cos + low * sin)
