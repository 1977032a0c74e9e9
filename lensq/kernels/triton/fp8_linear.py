"""The matmul in E4M3: Triton rounds each row on a scale of its own, and cuBLAS multiplies."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lensq.kernels.reference import FP8_MOST, Linear
from lensq.kernels.triton.tiles import PROGRAM_COLUMNS, ceil_div

LEAST_CAPABILITY = 89
MULTIPLE = 16  # of inputs and outputs, for cuBLAS


def fp8_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    rounded, scales = round_rows(weight)
    columns, column_scales = rounded.T, scales.view(1, -1)

    def matmul(x: Tensor) -> Tensor:
        rows, row_scales = round_rows(x)
        return torch._scaled_mm(rows, columns, row_scales, column_scales, bias, out_dtype=x.dtype)

    return matmul


def round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """The rows in E4M3, and their scales [rows, 1]. Inputs are padded with zeros to `MULTIPLE`."""
    rows, width = x.shape
    padded = ceil_div(width, MULTIPLE) * MULTIPLE
    rounded = x.new_empty((rows, padded), dtype=torch.float8_e4m3fn)
    scales = x.new_empty((rows, 1), dtype=torch.float32)
    _round[(rows,)](
        x, rounded, scales, MOST=FP8_MOST, WIDTH=width, PADDED=padded, COLUMNS=PROGRAM_COLUMNS
    )
    return rounded, scales


@triton.jit
def _round(
    source: tl.tensor,
    target: tl.tensor,
    scales: tl.tensor,
    MOST: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    peaks = tl.full([COLUMNS], 1e-30, tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        x = tl.load(source + row * WIDTH + columns, columns < WIDTH, other=0.0)
        peaks = tl.maximum(peaks, tl.abs(x.to(tl.float32)))
    scale = tl.div_rn(tl.max(peaks, 0), MOST)
    tl.store(scales + row, scale)
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        x = tl.load(source + row * WIDTH + columns, columns < WIDTH, other=0.0)
        rounded = _nearest(tl.div_rn(x.to(tl.float32), scale)).to(tl.float8e4nv)
        tl.store(target + row * PADDED + columns, rounded, columns < PADDED)


@triton.jit
def _nearest(x: tl.tensor) -> tl.tensor:
    """Round to E4M3's steps while still in float32, since the interpreter's cast rounds wrongly."""
    power = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    rounder = tl.maximum(power, 2.0**-6) * (1.5 * 2**20)
    return (x + rounder) - rounder
