"""Addresses in the KV cache. They are 64-bit, since a layer can hold over 2^31 elements."""

import triton
import triton.language as tl

from lensq.kernels.blocks import BLOCK_TOKENS

BLOCK = tl.constexpr(BLOCK_TOKENS)


@triton.jit
def cache_rows(
    cache: tl.tensor,
    cache_blocks: tl.tensor,
    block: tl.tensor,
    kv_head: tl.tensor,
    offset: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
) -> tl.tuple:
    """Pointers to the key and to the value of token `offset` in `block`."""
    BLOCK_STRIDE: tl.constexpr = KV_HEADS * BLOCK * HEAD
    keys = cache + block.to(tl.int64) * BLOCK_STRIDE + (kv_head * BLOCK + offset) * HEAD
    return keys, keys + cache_blocks.to(tl.int64) * BLOCK_STRIDE


@triton.jit
def context_rows(
    cache: tl.tensor,
    cache_blocks: tl.tensor,
    table: tl.tensor,
    kv_head: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """`cache_rows` of a sequence's `KEYS` tokens from `start`, which begins a block.

    The table is not read from token `stop` on, and those pointers must not be followed.
    """
    tokens = tl.arange(0, KEYS)
    block = tl.load(table + start // BLOCK + tokens // BLOCK, start + tokens < stop, other=0)
    return cache_rows(cache, cache_blocks, block, kv_head, tokens % BLOCK, KV_HEADS, HEAD)
