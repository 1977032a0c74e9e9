"""Attention over the KV cache for sequences with one query, with long contexts split.

Grids and scratch depend on shapes alone, so a CUDA graph of these launches stays right when the
contexts change. Each program works out on the device how much of its context is its own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lensq.kernels.blocks import BLOCK_TOKENS
from lensq.kernels.gpu import softmax
from lensq.kernels.gpu.heads import load_heads, store_heads
from lensq.kernels.gpu.paging import context_rows
from lensq.kernels.gpu.tiles import (
    PROGRAMS_PER_PROCESSOR,
    Chip,
    ceil_div,
    decode_tile,
    power_of_two,
)
from lensq.kernels.layout import Pages

MOST_SPLITS = 32
# A split is a whole number of these tokens. A shorter one would cost more to merge than it saves.
SPLIT_UNIT = tl.constexpr(128)
# A split's scratch row is its attended head, then its log denominator, padded to keep alignment.
SCRATCH_EXTRA = tl.constexpr(4)


def attend_decodes(
    queries: Tensor, cache: Tensor, pages: Pages, attended: Tensor, chip: Chip
) -> None:
    """Fill the first `pages.decodes` rows of `attended`."""
    _, heads, head_size = queries.shape
    _, cache_blocks, kv_heads, _, _ = cache.shape
    group, table_width = heads // kv_heads, pages.block_tables.shape[1]
    tile = decode_tile(queries.dtype, head_size, group)
    splits = count_splits(pages.decodes * kv_heads, table_width * BLOCK_TOKENS, chip)
    scratch = queries.new_empty(
        (pages.decodes, heads, splits, head_size + SCRATCH_EXTRA.value), dtype=torch.float32
    )
    _decode[pages.decodes, kv_heads, splits](
        queries,
        cache,
        attended,
        scratch,
        pages.context_lengths,
        pages.block_tables,
        table_width,
        cache_blocks,
        KV_HEADS=kv_heads,
        GROUP=group,
        HEAD=head_size,
        ROWS=tile.rows,
        KEYS=tile.keys,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tile.registers,
    )
    if splits > 1:
        _merge[pages.decodes, heads](
            scratch,
            attended,
            pages.context_lengths,
            splits,
            HEAD=head_size,
            CHANNELS=power_of_two(head_size),
            SPLITS=MOST_SPLITS,
        )


def count_splits(programs: int, longest_context: int, chip: Chip) -> int:
    """How many ways to split each of `programs` contexts so that together they fill the chip."""
    wanted = ceil_div(PROGRAMS_PER_PROCESSOR * chip.processors, programs)
    return max(1, min(wanted, ceil_div(longest_context, SPLIT_UNIT.value), MOST_SPLITS))


@triton.jit
def _split_tokens(context: tl.tensor, splits: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.cdiv(context, splits * SPLIT_UNIT), 1) * SPLIT_UNIT


@triton.jit(do_not_specialize=["contexts", "tables", "table_width", "cache_blocks"])
def _decode(
    queries: tl.tensor,
    cache: tl.tensor,
    attended: tl.tensor,
    scratch: tl.tensor,
    contexts: tl.tensor,
    tables: tl.tensor,
    table_width: tl.tensor,
    cache_blocks: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A context that fits one split goes straight to `attended`. Others go through `scratch`."""
    sequence, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    splits = tl.num_programs(2)
    context = tl.load(contexts + sequence)
    span = _split_tokens(context, splits)
    first = split * span
    # Padding keeps its first split, which takes no step and so writes zeros.
    if first >= tl.maximum(context, 1):
        return

    rows = tl.arange(0, ROWS)
    heads = (sequence * KV_HEADS + kv_head) * GROUP + rows
    query = load_heads(queries + heads * HEAD, rows < GROUP, HEAD)

    table = tables + sequence * table_width
    stop = tl.minimum(first + span, context)
    state = softmax.begin(query)
    for start in range(first, stop, KEYS):
        key_rows, value_rows = context_rows(
            cache, cache_blocks, table, kv_head, start, stop, KV_HEADS, HEAD, KEYS
        )
        present = start + tl.arange(0, KEYS) < stop
        state = softmax.step(state, query, key_rows, value_rows, present, present[None, :], HEAD)

    result, log_total = softmax.finish(state)
    if context <= span:
        store_heads(attended + heads * HEAD, result, rows < GROUP, HEAD)
    else:
        partials = scratch + (heads * splits + split) * (HEAD + SCRATCH_EXTRA)
        store_heads(partials, result, rows < GROUP, HEAD)
        tl.store(partials + HEAD, log_total, rows < GROUP)


@triton.jit(do_not_specialize=["contexts", "splits"])
def _merge(
    scratch: tl.tensor,
    attended: tl.tensor,
    contexts: tl.tensor,
    splits: tl.tensor,
    HEAD: tl.constexpr,
    CHANNELS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Average one head's splits, each weighted by its softmax denominator."""
    context = tl.load(contexts + tl.program_id(0))
    span = _split_tokens(context, splits)
    if context <= span:
        return

    head = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    split, channels = tl.arange(0, SPLITS), tl.arange(0, CHANNELS)
    written = split * span < context
    partials = scratch + (head * splits + split) * (HEAD + SCRATCH_EXTRA)
    log_totals = tl.load(partials + HEAD, written, other=float("-inf"))
    mask = written[:, None] & (channels[None, :] < HEAD)
    results = tl.load(partials[:, None] + channels[None, :], mask, other=0.0)

    weights = tl.exp2(log_totals - tl.max(log_totals, 0))
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(attended + head * HEAD + channels, merged, channels < HEAD)
