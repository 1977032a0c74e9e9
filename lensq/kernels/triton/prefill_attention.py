"""Causal attention over the KV cache, for sequences with several queries."""

import triton
import triton.language as tl
from torch import Tensor

from lensq.kernels.layout import AttentionMetadata
from lensq.kernels.triton import softmax
from lensq.kernels.triton.heads import load_heads, store_heads
from lensq.kernels.triton.paging import context_rows
from lensq.kernels.triton.ragged import count_tiles, locate_tile
from lensq.kernels.triton.tiles import Chip, prefill_tile


def attend_prefills(
    queries: Tensor, cache: Tensor, metadata: AttentionMetadata, attended: Tensor, chip: Chip
) -> None:
    """Fill the rows of `attended` that follow the decodes."""
    tokens, heads, head_size = queries.shape
    _, cache_blocks, kv_heads, _, _ = cache.shape
    sequences, table_width = metadata.block_tables.shape
    group, prefills = heads // kv_heads, sequences - metadata.decodes
    tile = prefill_tile(chip.capability, queries.dtype, head_size)
    tiles = count_tiles((tokens - metadata.decodes) * group, prefills, tile.rows)
    _prefill[(tiles * kv_heads,)](
        queries,
        cache,
        attended,
        metadata.query_starts,
        metadata.context_lengths,
        metadata.block_tables,
        table_width,
        cache_blocks,
        metadata.decodes,
        prefills,
        KV_HEADS=kv_heads,
        GROUP=group,
        HEAD=head_size,
        ROWS=tile.rows,
        KEYS=tile.keys,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tile.registers,
    )


@triton.jit(
    do_not_specialize=[
        "starts",
        "contexts",
        "tables",
        "table_width",
        "cache_blocks",
        "decodes",
        "prefills",
    ]
)
def _prefill(
    queries: tl.tensor,
    cache: tl.tensor,
    attended: tl.tensor,
    starts: tl.tensor,
    contexts: tl.tensor,
    tables: tl.tensor,
    table_width: tl.tensor,
    cache_blocks: tl.tensor,
    decodes: tl.tensor,
    prefills: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A row is one query head of one token, so groups of any size fill a tile."""
    # A sequence's last tiles see the most keys. Starting with them shortens the launch's tail.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = program % KV_HEADS
    prefill, first_row = locate_tile(program // KV_HEADS, starts + decodes, prefills, GROUP, ROWS)
    sequence = decodes + prefill
    first_token = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1) - first_token
    if first_row >= count * GROUP:
        return

    rows = first_row + tl.arange(0, ROWS)
    tokens = rows // GROUP
    heads = ((first_token.to(tl.int64) + tokens) * KV_HEADS + kv_head) * GROUP + rows % GROUP
    query = load_heads(queries + heads * HEAD, tokens < count, HEAD)

    # Every row sees the whole tiles of keys before `common`, and no row sees a key from `stop` on.
    cached = tl.load(contexts + sequence) - count
    common = (cached + first_row // GROUP + 1) // KEYS * KEYS
    stop = cached + tl.minimum(count, (first_row + ROWS - 1) // GROUP + 1)
    table = tables + sequence * table_width

    state = softmax.begin(query)
    for start in range(0, common, KEYS):
        key_rows, value_rows = context_rows(
            cache, cache_blocks, table, kv_head, start, stop, KV_HEADS, HEAD, KEYS
        )
        state = softmax.step(state, query, key_rows, value_rows, None, None, HEAD)
    # The diagonal is too few steps long to fill a pipeline.
    for start in tl.range(common, stop, KEYS, num_stages=1):
        key_rows, value_rows = context_rows(
            cache, cache_blocks, table, kv_head, start, stop, KV_HEADS, HEAD, KEYS
        )
        positions = start + tl.arange(0, KEYS)
        visible = positions[None, :] <= cached + tokens[:, None]
        state = softmax.step(state, query, key_rows, value_rows, positions < stop, visible, HEAD)

    store_heads(attended + heads * HEAD, softmax.finish(state)[0], tokens < count, HEAD)
