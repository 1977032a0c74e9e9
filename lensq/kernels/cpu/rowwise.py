"""The operations that treat each token on its own. Widths are multiples of `LANES`."""

import math

import numpy as np
from numba import prange

from lensq.kernels.blocks import BLOCK_TOKENS
from lensq.kernels.cpu.compiling import Array, kernel
from lensq.kernels.cpu.vectors import (
    LANES,
    add_lanes,
    add_product,
    exp2,
    load,
    maximum,
    splat,
    store,
)

LOG2_E = math.log2(math.e)


@kernel
def add_norm(
    residual: Array, update: Array, weight: Array, bias: Array, eps: float, out: Array
) -> None:
    """A layer norm; or, if `bias` is empty, an RMS norm."""
    tokens, width = residual.shape
    for token in prange(tokens):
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
def gated_silu(gate_up: Array, out: Array) -> None:
    tokens, width = out.shape
    for token in prange(tokens):
        for at in range(0, width, LANES):
            gate = load(gate_up, (token, at), LANES)
            decay = exp2(maximum(splat(-80.0, LANES), gate) * -LOG2_E)
            store(
                out, (token, at), gate * load(gate_up, (token, width + at), LANES) / (decay + 1.0)
            )


@kernel
def rope_and_store(
    qkv: Array, cos: Array, sin: Array, cache: Array, slots: Array, queries: Array
) -> None:
    tokens, heads, size = queries.shape
    kv_heads, half = cache.shape[2], size // 2
    for token in prange(tokens):
        block, offset = slots[token] // BLOCK_TOKENS, slots[token] % BLOCK_TOKENS
        stored = kv_heads if slots[token] >= 0 else 0
        for head in range(heads + stored):
            for at in range(0, half, LANES):
                c, s = load(cos, (token, at), LANES), load(sin, (token, at), LANES)
                low = load(qkv, (token, head, at), LANES)
                high = load(qkv, (token, head, half + at), LANES)
                low, high = low * c - high * s, high * c + low * s
                if head < heads:
                    store(queries, (token, head, at), low)
                    store(queries, (token, head, half + at), high)
                else:
                    store(cache, (0, block, head - heads, offset, at), low)
                    store(cache, (0, block, head - heads, offset, half + at), high)
        for head in range(stored):
            for at in range(0, size, LANES):
                value = load(qkv, (token, heads + kv_heads + head, at), LANES)
                store(cache, (1, block, head, offset, at), value)
