"""Normalisation in one pass: of the residual sum, and of single heads."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lensq.kernels.triton.tiles import ceil_div, power_of_two, warps_for

PROGRAM_HEADS = 8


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


def norm_heads(qkv: Tensor, weights: Tensor, eps: float) -> Tensor:
    tokens, all_heads, head_size = qkv.shape
    _norm_heads[tokens, ceil_div(len(weights), PROGRAM_HEADS)](
        qkv,
        weights,
        eps,
        ALL_HEADS=all_heads,
        HEADS=len(weights),
        HEAD=head_size,
        ROWS=PROGRAM_HEADS,
        CHANNELS=power_of_two(head_size),
        num_warps=warps_for(PROGRAM_HEADS * head_size),
    )
    return qkv


@triton.jit
def _inverse_rms(x: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Over the last axis, which must hold zeros from `WIDTH` on."""
    return tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / WIDTH + eps)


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
    y *= _inverse_rms(y, eps, WIDTH) * gain
    if bias is not None:
        y += tl.load(bias + columns, inside).to(tl.float32)
    tl.store(residual + row, x, inside)
    tl.store(normed + row, y, inside)


@triton.jit
def _norm_heads(
    qkv: tl.tensor,
    weights: tl.tensor,
    eps: tl.tensor,
    ALL_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    heads = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    channels = tl.arange(0, CHANNELS)[None, :]
    inside = (heads < HEADS) & (channels < HEAD)
    rows = qkv + (tl.program_id(0).to(tl.int64) * ALL_HEADS + heads) * HEAD + channels
    x = tl.load(rows, inside, other=0.0).to(tl.float32)
    gain = tl.load(weights + heads * HEAD + channels, inside).to(tl.float32)
    tl.store(rows, x * _inverse_rms(x, eps, HEAD) * gain, inside)
