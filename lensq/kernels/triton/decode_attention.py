"""Attention over the KV cache for sequences with one query, with long contexts split.

Grids and scratch depend on shapes alone, so a CUDA graph of these launches stays right when the
contexts change. Each program works out on the device how much of its context is its own.

A prefix that a group shares is attended by a launch of its own, in tiles that hold the query heads
of many members. Its parts are merged like any other split.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lensq.kernels import shared_prefixes as columns
from lensq.kernels.blocks import BLOCK_TOKENS
from lensq.kernels.layout import AttentionMetadata
from lensq.kernels.triton import softmax
from lensq.kernels.triton.heads import load_heads, store_heads
from lensq.kernels.triton.paging import context_rows
from lensq.kernels.triton.tiles import (
    PROGRAMS_PER_PROCESSOR,
    Chip,
    Tile,
    ceil_div,
    decode_tile,
    power_of_two,
    prefix_tile,
)

MOST_SPLITS = 32
# A split is a whole number of these tokens. A shorter one would cost more to merge than it saves.
SPLIT_UNIT = tl.constexpr(128)
# A split's scratch row is its attended head, then its log denominator, padded to keep alignment.
SCRATCH_EXTRA = tl.constexpr(4)
# A group has fewer tiles than members, so its prefix may be split so many times more finely.
PREFIX_FINER = 8
PREFIX, SIZE, RANK, FIRST, MEMBER, COLUMNS = map(
    tl.constexpr,
    (columns.PREFIX, columns.SIZE, columns.RANK, columns.FIRST, columns.MEMBER, columns.COLUMNS),
)


def attend_decodes(
    queries: Tensor, cache: Tensor, metadata: AttentionMetadata, attended: Tensor, chip: Chip
) -> None:
    """Fill the first `metadata.decodes` rows of `attended`."""
    _, heads, head_size = queries.shape
    _, cache_blocks, kv_heads, _, _ = cache.shape
    group, table_width = heads // kv_heads, metadata.block_tables.shape[1]
    tile = decode_tile(queries.dtype, head_size, group)
    wide = prefix_tile(queries.dtype, head_size, group)
    splits = count_splits(metadata.decodes * kv_heads, table_width * BLOCK_TOKENS, chip)
    # A head has `parts` rows of scratch: its own splits, and then those of its prefix.
    if metadata.shared_prefixes is None:
        shared_prefixes, parts = (
            metadata.context_lengths,
            splits,
        )  # which stand in, and are not read
    else:
        splits = min(splits, MOST_SPLITS // 2)
        shared_prefixes, parts = (
            metadata.shared_prefixes,
            min(splits * (1 + PREFIX_FINER), MOST_SPLITS),
        )
    scratch = queries.new_empty(
        (metadata.decodes, heads, parts, head_size + SCRATCH_EXTRA.value), dtype=torch.float32
    )
    shared = (
        queries,
        cache,
        scratch,
        shared_prefixes,
        metadata.block_tables,
        table_width,
        cache_blocks,
        parts,
    )
    sizes = {"KV_HEADS": kv_heads, "GROUP": group, "HEAD": head_size}
    if parts > splits:
        _prefix[metadata.decodes, kv_heads, splits](*shared, **sizes, **_options(wide))
    _decode[metadata.decodes, kv_heads, splits](
        *shared, attended, metadata.context_lengths, **sizes, **_options(tile)
    )
    if parts > 1:
        _merge[metadata.decodes, heads](
            scratch,
            attended,
            metadata.context_lengths,
            shared_prefixes,
            splits,
            parts,
            GROUP=group,
            HEAD=head_size,
            CHANNELS=power_of_two(head_size),
            PREFIX_ROWS=wide.rows,
            SPLITS=MOST_SPLITS,
        )


def count_splits(programs: int, longest_context: int, chip: Chip) -> int:
    """How many ways to split each of `programs` contexts so that together they fill the chip."""
    wanted = ceil_div(PROGRAMS_PER_PROCESSOR * chip.processors, programs)
    return max(1, min(wanted, ceil_div(longest_context, SPLIT_UNIT.value), MOST_SPLITS))


def _options(tile: Tile) -> dict[str, int | None]:
    launch = {"num_warps": tile.warps, "num_stages": tile.stages, "maxnreg": tile.registers}
    return {"ROWS": tile.rows, "KEYS": tile.keys, **launch}


@triton.jit
def _split_tokens(context: tl.tensor, splits: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.cdiv(context, splits * SPLIT_UNIT), 1) * SPLIT_UNIT


@triton.jit
def _share_prefix(
    record: tl.tensor, splits: tl.tensor, parts: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """A group's tiles of query heads, and the tokens in each split of its prefix.

    Each member brings `splits` programs, and each tile gets an equal number of members.
    """
    size = tl.load(record + SIZE)
    tiles = tl.cdiv(size * GROUP, ROWS)
    ways = tl.minimum(size // tiles * splits, parts - splits)
    return tiles, _split_tokens(tl.load(record + PREFIX), ways)


@triton.jit
def _attend(
    query: tl.tuple,
    cache: tl.tensor,
    cache_blocks: tl.tensor,
    table: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """`softmax.finish` over tokens `first` to `stop`, for this program's KV head."""
    state = softmax.begin(query)
    for start in range(first, stop, KEYS):
        key_rows, value_rows = context_rows(
            cache, cache_blocks, table, tl.program_id(1), start, stop, KV_HEADS, HEAD, KEYS
        )
        present = start + tl.arange(0, KEYS) < stop
        state = softmax.step(state, query, key_rows, value_rows, present, present[None, :], HEAD)
    return softmax.finish(state)


@triton.jit
def _store_part(
    scratch: tl.tensor,
    rows: tl.tensor,
    result: tl.tuple,
    log_total: tl.tensor,
    present: tl.tensor,
    HEAD: tl.constexpr,
) -> None:
    partials = scratch + rows * (HEAD + SCRATCH_EXTRA)
    store_heads(partials, result, present, HEAD)
    tl.store(partials + HEAD, log_total, present)


@triton.jit(do_not_specialize=["shared_prefixes", "tables", "table_width", "cache_blocks", "parts"])
def _prefix(
    queries: tl.tensor,
    cache: tl.tensor,
    scratch: tl.tensor,
    shared_prefixes: tl.tensor,
    tables: tl.tensor,
    table_width: tl.tensor,
    cache_blocks: tl.tensor,
    parts: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A member's rank says which of its group's tiles it takes, and which splits of the prefix."""
    sequence, kv_head, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(2)
    record = shared_prefixes + sequence * COLUMNS
    prefix, rank = tl.load(record + PREFIX), tl.load(record + RANK)
    if prefix == 0:
        return
    tiles, span = _share_prefix(record, splits, parts, GROUP, ROWS)
    split = rank // tiles * splits + tl.program_id(2)
    first = split * span
    if first >= prefix:
        return

    rows = rank % tiles * ROWS + tl.arange(0, ROWS)
    present = rows < tl.load(record + SIZE) * GROUP
    listed = shared_prefixes + (tl.load(record + FIRST) + rows // GROUP) * COLUMNS + MEMBER
    heads = (tl.load(listed, present, other=0) * KV_HEADS + kv_head) * GROUP + rows % GROUP
    query = load_heads(queries + heads * HEAD, present, HEAD)
    table, stop = tables + sequence * table_width, tl.minimum(first + span, prefix)
    result, log_total = _attend(
        query, cache, cache_blocks, table, first, stop, KV_HEADS, HEAD, KEYS
    )
    _store_part(scratch, heads * parts + splits + split, result, log_total, present, HEAD)


@triton.jit(
    do_not_specialize=[
        "shared_prefixes",
        "tables",
        "table_width",
        "cache_blocks",
        "parts",
        "contexts",
    ]
)
def _decode(
    queries: tl.tensor,
    cache: tl.tensor,
    scratch: tl.tensor,
    shared_prefixes: tl.tensor,
    tables: tl.tensor,
    table_width: tl.tensor,
    cache_blocks: tl.tensor,
    parts: tl.tensor,
    attended: tl.tensor,
    contexts: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The context after any prefix. A result in one part skips `scratch`."""
    sequence, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    splits = tl.num_programs(2)
    context = tl.load(contexts + sequence)
    prefix = tl.load(shared_prefixes + sequence * COLUMNS + PREFIX, parts > splits, other=0)
    span = _split_tokens(context - prefix, splits)
    first = prefix + split * span
    # Padding keeps its first split, which takes no step and so writes zeros.
    if first >= tl.maximum(context, 1):
        return

    rows = tl.arange(0, ROWS)
    heads = (sequence * KV_HEADS + kv_head) * GROUP + rows
    query = load_heads(queries + heads * HEAD, rows < GROUP, HEAD)
    table, stop = tables + sequence * table_width, tl.minimum(first + span, context)
    result, log_total = _attend(
        query, cache, cache_blocks, table, first, stop, KV_HEADS, HEAD, KEYS
    )
    if (prefix == 0) & (context <= span):
        store_heads(attended + heads * HEAD, result, rows < GROUP, HEAD)
    else:
        _store_part(scratch, heads * parts + split, result, log_total, rows < GROUP, HEAD)


@triton.jit(do_not_specialize=["contexts", "shared_prefixes", "splits", "parts"])
def _merge(
    scratch: tl.tensor,
    attended: tl.tensor,
    contexts: tl.tensor,
    shared_prefixes: tl.tensor,
    splits: tl.tensor,
    parts: tl.tensor,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    CHANNELS: tl.constexpr,
    PREFIX_ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Average one head's parts, each weighted by its softmax denominator."""
    record = shared_prefixes + tl.program_id(0) * COLUMNS
    prefix = tl.load(record + PREFIX, parts > splits, other=0)
    own = tl.load(contexts + tl.program_id(0)) - prefix
    span = _split_tokens(own, splits)
    if (prefix == 0) & (own <= span):
        return

    part, channels = tl.arange(0, SPLITS), tl.arange(0, CHANNELS)
    written = part * span < own
    if prefix > 0:
        prefix_span = _share_prefix(record, splits, parts, GROUP, PREFIX_ROWS)[1]
        written |= (part >= splits) & ((part - splits) * prefix_span < prefix)

    head = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    partials = scratch + (head * parts + part) * (HEAD + SCRATCH_EXTRA)
    log_totals = tl.load(partials + HEAD, written, other=float("-inf"))
    mask = written[:, None] & (channels[None, :] < HEAD)
    results = tl.load(partials[:, None] + channels[None, :], mask, other=0.0)

    weights = tl.exp2(log_totals - tl.max(log_totals, 0))
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(attended + head * HEAD + channels, merged, channels < HEAD)
