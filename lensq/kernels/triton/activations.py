"""Activations of the form x * sigmoid(slope * x)."""

import triton
import triton.language as tl
from torch import Tensor

from lensq.kernels.reference import QUICK_GELU_SLOPE
from lensq.kernels.triton.tiles import PROGRAM_COLUMNS, ceil_div


def gated_silu(gate_up: Tensor) -> Tensor:
    gated = gate_up.new_empty((gate_up.shape[0], gate_up.shape[1] // 2))
    return _activate(gate_up, gated, slope=1.0, gated=True)


def quick_gelu_in_place(x: Tensor) -> Tensor:
    return _activate(x, x, slope=QUICK_GELU_SLOPE, gated=False)


def _activate(source: Tensor, target: Tensor, slope: float, gated: bool) -> Tensor:
    tokens, width = target.shape
    _swish[tokens, ceil_div(width, PROGRAM_COLUMNS)](
        source, target, SLOPE=slope, GATED=gated, WIDTH=width, COLUMNS=PROGRAM_COLUMNS
    )
    return target


@triton.jit
def _swish(
    source: tl.tensor,
    target: tl.tensor,
    SLOPE: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """If `GATED`, a row of `source` is twice as wide, and its second half multiplies the result."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    row = source + token * (2 * WIDTH if GATED else WIDTH) + columns
    x = tl.load(row, inside).to(tl.float32)
    y = x / (1.0 + tl.exp(-SLOPE * x))
    if GATED:
        y *= tl.load(row + WIDTH, inside).to(tl.float32)
    tl.store(target + token * WIDTH + columns, y, inside)
