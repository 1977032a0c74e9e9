"""The decoder's gated activation."""

import triton
import triton.language as tl
from torch import Tensor

from lensq.kernels.gpu.tiles import ceil_div

PROGRAM_COLUMNS = 1024


def gated_silu(gate_up: Tensor) -> Tensor:
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    gated = gate_up.new_empty((tokens, width))
    _gated_silu[tokens, ceil_div(width, PROGRAM_COLUMNS)](
        gate_up, gated, WIDTH=width, COLUMNS=PROGRAM_COLUMNS
    )
    return gated


@triton.jit
def _gated_silu(
    gate_up: tl.tensor, gated: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    gates = gate_up + token * (2 * WIDTH) + columns
    gate = tl.load(gates, inside).to(tl.float32)
    up = tl.load(gates + WIDTH, inside).to(tl.float32)
    tl.store(gated + token * WIDTH + columns, gate / (1.0 + tl.exp(-gate)) * up, inside)
