"""Matmuls with AWQ weights, read as the checkpoint packs them.

A few tokens wait on the weights, so one kernel unpacks and multiplies them. Its grid and scratch
depend on shapes alone, and splits are summed in a fixed order. Many tokens wait on arithmetic, so
the layer is unpacked for cuBLAS, into a buffer that lasts for the call.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from lensq.kernels.awq import AwqWeight
from lensq.kernels.blocks import AWQ_GROUP_SIZES
from lensq.kernels.reference import Linear
from lensq.kernels.triton.tiles import (
    AWQ_COLUMNS,
    AWQ_ROWS,
    PROGRAM_COLUMNS,
    PROGRAMS_PER_PROCESSOR,
    Chip,
    awq_tile,
    ceil_div,
)

# A split has this many inputs for each row of its tile, or its float32 sums would outweigh the
# words that it reads.
SPLIT_INPUTS_PER_ROW = 8
WORD_COLUMNS = tl.constexpr(8)
WORD_PAIRS = tl.constexpr(4)


def awq_linear(weight: AwqWeight, bias: Tensor | None, chip: Chip) -> Linear:
    if weight.group_size not in AWQ_GROUP_SIZES:
        raise ValueError(f"AWQ groups must be one of {AWQ_GROUP_SIZES}, not {weight.group_size}")

    def matmul(x: Tensor) -> Tensor:
        if len(x) > AWQ_ROWS[-1]:
            return F.linear(x, _unpacked(weight, x.dtype).T, bias)
        return _packed_matmul(x, weight, bias, chip)

    return matmul


def split_inputs(inputs: int, programs: int, rows: int, chip: Chip) -> int:
    """How many inputs each split takes, so that the splits of `programs` tiles fill the chip."""
    splits = max(1, PROGRAMS_PER_PROCESSOR * chip.processors // programs)
    span = max(ceil_div(inputs, splits), SPLIT_INPUTS_PER_ROW * rows)
    return ceil_div(span, max(AWQ_GROUP_SIZES)) * max(AWQ_GROUP_SIZES)


def _packed_matmul(x: Tensor, weight: AwqWeight, bias: Tensor | None, chip: Chip) -> Tensor:
    tokens, inputs = x.shape
    outputs = weight.scales.shape[1]
    tile = awq_tile(x.dtype, tokens, weight.group_size)
    row_tiles, column_tiles = ceil_div(tokens, tile.rows), ceil_div(outputs, AWQ_COLUMNS)
    span = split_inputs(inputs, column_tiles, tile.rows * max(1, row_tiles), chip)
    splits = ceil_div(inputs, span)
    y = x.new_empty((tokens, outputs))
    partials = x.new_empty((splits if splits > 1 else 0, tokens, outputs), dtype=torch.float32)
    # `y` stands in for an absent bias, unread, so that layers with and without share a kernel.
    addend = (y, 0) if bias is None else (bias, 1)
    _multiply[row_tiles, column_tiles, splits](
        x,
        *_operands(weight),
        *addend,
        y,
        partials,
        tokens,
        inputs,
        span,
        ROWS=tile.rows,
        DEPTH=tile.depth,
        COLUMNS=AWQ_COLUMNS,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if splits > 1:
        _sum_splits[tokens, ceil_div(outputs, PROGRAM_COLUMNS)](
            partials, y, splits, outputs, COLUMNS=PROGRAM_COLUMNS
        )
    return y


def _unpacked(weight: AwqWeight, dtype: torch.dtype) -> Tensor:
    inputs, outputs, depth = len(weight.words), weight.scales.shape[1], min(AWQ_GROUP_SIZES)
    matrix = weight.words.new_empty((inputs, outputs), dtype=dtype)
    _unpack[ceil_div(outputs, AWQ_COLUMNS), inputs // depth](
        *_operands(weight), matrix, DEPTH=depth, COLUMNS=AWQ_COLUMNS
    )
    return matrix


def _operands(weight: AwqWeight) -> tuple[Tensor, Tensor, Tensor, int, int]:
    """Sizes are arguments rather than constants, so all of a model's layers share each kernel."""
    group_bits = weight.group_size.bit_length() - 1
    return weight.words, weight.zeros, weight.scales, weight.words.shape[1], group_bits


@triton.jit
def _halves(pairs: tl.tensor) -> tl.tuple:
    """The two float16 values in each int32, the lower first."""
    low, high = pairs.to(tl.int16), (pairs >> 16).to(tl.int16)
    return low.to(tl.float16, bitcast=True), high.to(tl.float16, bitcast=True)


@triton.jit
def _levels(words: tl.tensor, PAIR: tl.constexpr) -> tl.tuple:
    """The nibbles of columns 2 * PAIR and the next, which lie 16 bits apart, plus a constant.

    Bit 0 of float16's 1024 is worth one, as is bit 4 of its 64. Laying nibbles over those bits
    converts two at once, where the chip's own conversion would be slower than its memory.
    """
    byte = words >> (PAIR // 2 * 8)
    return _halves(byte & 0x00F000F0 | 0x54005400 if PAIR % 2 else byte & 0x000F000F | 0x64006400)


@triton.jit
def _load_weights(
    words: tl.tensor,
    zeros: tl.tensor,
    scales: tl.tensor,
    row_words: tl.tensor,
    group_bits: tl.tensor,
    start: tl.tensor,
    column_tile: tl.tensor,
    DTYPE: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """[DEPTH, COLUMNS] weights from input `start` on, all of one group, rounded once to `DTYPE`."""
    WORDS: tl.constexpr = COLUMNS // WORD_COLUMNS
    word = column_tile * WORDS + tl.arange(0, WORDS)[None, :]
    inside = word < row_words
    rows = start + tl.arange(0, DEPTH)[:, None]
    group_word = (start >> group_bits) * row_words + word
    packed = tl.load(words + rows * row_words + word, inside, other=0)
    packed_zeros = tl.load(zeros + group_word, inside, other=0)
    # Scales are read two at a time, since Triton prefetches nothing narrower than 32 bits.
    scale_pairs = scales.to(tl.pointer_type(tl.int32)) + group_word * WORD_PAIRS

    columns: tl.tuple = ()
    for pair in tl.static_range(WORD_PAIRS):
        level, zero = _levels(packed, pair), _levels(packed_zeros, pair)
        scale = _halves(tl.load(scale_pairs + pair, inside, other=0))
        for half in tl.static_range(2):
            steps = level[half] - zero[half]
            if tl.float16 != DTYPE:
                steps = steps.to(tl.float32)
            columns += ((steps * scale[half]).to(DTYPE),)
    # Each join adds a last axis, so the outermost one decides the lowest bit of the column.
    even = tl.join(tl.join(columns[0], columns[4]), tl.join(columns[2], columns[6]))
    odd = tl.join(tl.join(columns[1], columns[5]), tl.join(columns[3], columns[7]))
    return tl.reshape(tl.join(even, odd), [DEPTH, COLUMNS])


@triton.jit(do_not_specialize=["group_bits", "biased", "tokens"])
def _multiply(
    x: tl.tensor,
    words: tl.tensor,
    zeros: tl.tensor,
    scales: tl.tensor,
    row_words: tl.tensor,
    group_bits: tl.tensor,
    bias: tl.tensor,
    biased: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,
    tokens: tl.tensor,
    inputs: tl.tensor,
    span: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A lone split goes straight to `y`. Several go to `partials`, the first with the bias."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column_tile, split = tl.program_id(1), tl.program_id(2)
    x_rows = x + rows * inputs + tl.arange(0, DEPTH)[None, :]
    total = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
    for start in range(split * span, tl.minimum((split + 1) * span, inputs), DEPTH):
        weights = _load_weights(
            words, zeros, scales, row_words, group_bits, start, column_tile, DTYPE, DEPTH, COLUMNS
        )
        part = tl.load(x_rows + start, rows < tokens, other=0.0)
        total = tl.dot(part, weights, total, input_precision="ieee")

    outputs = row_words * WORD_COLUMNS
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    bias_columns = tl.where(split == 0, biased * outputs, 0)
    total += tl.load(bias + columns, columns < bias_columns, other=0.0).to(tl.float32)
    inside = (rows < tokens) & (columns < outputs)
    if tl.num_programs(2) == 1:
        tl.store(y + rows * outputs + columns, total, inside)
    else:
        tl.store(partials + (split * tokens + rows) * outputs + columns, total, inside)


@triton.jit(do_not_specialize=["splits"])
def _sum_splits(
    partials: tl.tensor, y: tl.tensor, splits: tl.tensor, outputs: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    token, tokens = tl.program_id(0), tl.num_programs(0)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.full([COLUMNS], 0.0, tl.float32)
    for split in tl.range(splits, loop_unroll_factor=4):
        total += tl.load(partials + (split * tokens + token) * outputs + columns, columns < outputs)
    tl.store(y + token * outputs + columns, total, columns < outputs)


@triton.jit(do_not_specialize=["group_bits"])
def _unpack(
    words: tl.tensor,
    zeros: tl.tensor,
    scales: tl.tensor,
    row_words: tl.tensor,
    group_bits: tl.tensor,
    matrix: tl.tensor,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = matrix.dtype.element_ty
    column_tile, start = tl.program_id(0), tl.program_id(1) * DEPTH
    weights = _load_weights(
        words, zeros, scales, row_words, group_bits, start, column_tile, DTYPE, DEPTH, COLUMNS
    )
    outputs = row_words * WORD_COLUMNS
    rows = start.to(tl.int64) + tl.arange(0, DEPTH)[:, None]
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tl.store(matrix + rows * outputs + columns, weights, columns < outputs)
