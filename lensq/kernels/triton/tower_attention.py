"""Unmasked attention inside segments of any length."""

import triton
import triton.language as tl
from torch import Tensor

from lensq.kernels.layout import Segments
from lensq.kernels.triton import softmax
from lensq.kernels.triton.heads import load_heads, store_heads
from lensq.kernels.triton.ragged import count_tiles, locate_tile
from lensq.kernels.triton.tiles import Chip, tower_tile


def tower_attention(
    queries: Tensor, keys: Tensor, values: Tensor, segments: Segments, chip: Chip
) -> Tensor:
    tokens, heads, head_size = queries.shape
    tile = tower_tile(chip.capability, queries.dtype, head_size)
    attended = queries.new_empty(queries.shape)
    count = len(segments.lengths)
    # Programs that run together share a head and mostly a segment, so their keys stay in L2.
    _tower[count_tiles(tokens, count, tile.rows), heads](
        queries,
        keys,
        values,
        attended,
        segments.starts,
        count,
        QUERY_STRIDE=queries.stride(0),
        KEY_STRIDE=keys.stride(0),
        VALUE_STRIDE=values.stride(0),
        HEADS=heads,
        HEAD=head_size,
        ROWS=tile.rows,
        KEYS=tile.keys,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tile.registers,
    )
    return attended


@triton.jit(do_not_specialize=["starts", "segments"])
def _tower(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    attended: tl.tensor,
    starts: tl.tensor,
    segments: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    segment, first_row = locate_tile(tl.program_id(0), starts, segments, 1, ROWS)
    first_token = tl.load(starts + segment)
    length = tl.load(starts + segment + 1) - first_token
    if first_row >= length:
        return

    head = tl.program_id(1) * HEAD
    origin = first_token.to(tl.int64)
    rows = first_row + tl.arange(0, ROWS)
    query = load_heads(queries + head + (origin + rows) * QUERY_STRIDE, rows < length, HEAD)

    columns = tl.arange(0, KEYS)
    keys += head + origin * KEY_STRIDE
    values += head + origin * VALUE_STRIDE
    state = softmax.begin(query)
    for _ in range(length // KEYS):
        key_rows, value_rows = keys + columns * KEY_STRIDE, values + columns * VALUE_STRIDE
        state = softmax.step(state, query, key_rows, value_rows, None, None, HEAD)
        keys += KEYS * KEY_STRIDE
        values += KEYS * VALUE_STRIDE
    # At most one step. Written as a branch, it would need more registers.
    for start in tl.range(length // KEYS * KEYS, length, KEYS, num_stages=1):
        key_rows, value_rows = keys + columns * KEY_STRIDE, values + columns * VALUE_STRIDE
        present = start + columns < length
        state = softmax.step(state, query, key_rows, value_rows, present, present[None, :], HEAD)

    result = softmax.finish(state)[0]
    store_heads(attended + head + (origin + rows) * (HEADS * HEAD), result, rows < length, HEAD)
