"""Rotary positions: the decoder's, fused with the write to the KV cache, and the tower's."""

import triton
import triton.language as tl
from torch import Tensor

from lensq.kernels.layout import NO_SLOT
from lensq.kernels.triton.paging import BLOCK, cache_rows
from lensq.kernels.triton.tiles import power_of_two, warps_for

PADDING = tl.constexpr(NO_SLOT)


def rope_and_store(qkv: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, slots: Tensor) -> Tensor:
    tokens, all_heads, head_size = qkv.shape
    _, cache_blocks, kv_heads, _, _ = cache.shape
    heads = all_heads - 2 * kv_heads
    queries = qkv.new_empty((tokens, heads, head_size))
    _rope_and_store[(tokens,)](
        qkv,
        cos,
        sin,
        queries,
        cache,
        slots,
        cache_blocks,
        HEADS=heads,
        KV_HEADS=kv_heads,
        HEAD=head_size,
        ROWS=power_of_two(heads),
        KV_ROWS=power_of_two(kv_heads),
        PAIRS=power_of_two(head_size // 2),
        num_warps=warps_for(heads * head_size),
    )
    return queries


def tower_rope(qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    tokens, _, heads, head_size = qkv.shape
    _tower_rope[(tokens,)](
        qkv,
        cos,
        sin,
        HEADS=heads,
        HEAD=head_size,
        ROWS=power_of_two(2 * heads),
        PAIRS=power_of_two(head_size // 2),
        num_warps=warps_for(2 * heads * head_size),
    )
    return qkv


@triton.jit
def _load_angles(
    cosines: tl.tensor, sines: tl.tensor, token: tl.tensor, pairs: tl.tensor, HALF: tl.constexpr
) -> tl.tuple:
    row = token * HALF + pairs
    return tl.load(cosines + row, pairs < HALF), tl.load(sines + row, pairs < HALF)


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    mask: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HALF: tl.constexpr,
) -> None:
    """`source` and `target` point at the lower channel of each pair."""
    low = tl.load(source, mask).to(tl.float32)
    high = tl.load(source + HALF, mask).to(tl.float32)
    tl.store(target, low * cos - high * sin, mask)
    tl.store(target + HALF, high * cos + low * sin, mask)


@triton.jit(do_not_specialize=["slots", "cache_blocks"])
def _rope_and_store(
    qkv: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    cache_blocks: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    KV_ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    HALF: tl.constexpr = HEAD // 2
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token)
    pairs = tl.arange(0, PAIRS)[None, :]
    cos, sin = _load_angles(cosines, sines, token, pairs, HALF)
    source = qkv + token * (HEADS + 2 * KV_HEADS) * HEAD + pairs

    heads = tl.arange(0, ROWS)[:, None]
    target = queries + (token * HEADS + heads) * HEAD + pairs
    _rotate(source + heads * HEAD, target, (heads < HEADS) & (pairs < HALF), cos, sin, HALF)
    if slot == PADDING:
        return

    kv_heads = tl.arange(0, KV_ROWS)[:, None]
    mask = (kv_heads < KV_HEADS) & (pairs < HALF)
    keys = source + (HEADS + kv_heads) * HEAD
    values = keys + KV_HEADS * HEAD
    low, high = tl.load(values, mask), tl.load(values + HALF, mask)
    key_rows, value_rows = cache_rows(
        cache, cache_blocks, slot // BLOCK, kv_heads, slot % BLOCK, KV_HEADS, HEAD
    )
    _rotate(keys, key_rows + pairs, mask, cos, sin, HALF)
    tl.store(value_rows + pairs, low, mask)
    tl.store(value_rows + pairs + HALF, high, mask)


@triton.jit
def _tower_rope(
    qkv: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """A token's keys follow its queries, so they rotate as one run of heads."""
    HALF: tl.constexpr = HEAD // 2
    token = tl.program_id(0).to(tl.int64)
    heads, pairs = tl.arange(0, ROWS)[:, None], tl.arange(0, PAIRS)[None, :]
    cos, sin = _load_angles(cosines, sines, token, pairs, HALF)
    rows = qkv + (token * (3 * HEADS) + heads) * HEAD + pairs
    _rotate(rows, rows, (heads < 2 * HEADS) & (pairs < HALF), cos, sin, HALF)
