"""The residual sum and its normalisation, in one pass over each token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lensq.kernels.gpu.tiles import power_of_two, warps_for


def add_norm(
    residual: Tensor, update: Tensor, weight: Tensor, bias: Tensor | None, eps: float
) -> Tensor:
    """Layer norm with a `bias`, RMS norm without."""
    tokens, width = residual.shape
    normed = torch.empty_like(update)
    _add_norm[(tokens,)](
        residual,
        update,
        weight,
        bias,
        normed,
        eps,
        WIDTH=width,
        COLUMNS=power_of_two(width),
        num_warps=warps_for(width),
    )
    return normed


@triton.jit
def _add_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    normed: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    row = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(residual + row, inside, other=0.0)
    x += tl.load(update + row, inside, other=0.0).to(tl.float32)
    gain = tl.load(weight + columns, inside).to(tl.float32)

    y = x
    if bias is not None:
        y = tl.where(inside, x - tl.sum(x, 0) / WIDTH, 0.0)
    y *= tl.rsqrt(tl.sum(y * y, 0) / WIDTH + eps) * gain
    if bias is not None:
        y += tl.load(bias + columns, inside).to(tl.float32)
    tl.store(residual + row, x, inside)
    tl.store(normed + row, y, inside)
