"""The kernel interface, with each operation written as its mathematics in plain PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lensq.kernels.awq import AwqWeight
from lensq.kernels.blocks import BLOCK_TOKENS, blocks_for
from lensq.kernels.layout import NO_SLOT, AttentionMetadata, Segments

Activation = Literal["gelu", "gelu_pytorch_tanh", "quick_gelu"]
Linear = Callable[[Tensor], Tensor]

MIXED = 64  # inputs that are mixed before they are rounded to int8
INT8_MOST, FP8_MOST = 127.0, 448.0
QUICK_GELU_SLOPE = 1.702
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: (x.float() * torch.sigmoid(QUICK_GELU_SLOPE * x.float())).to(x.dtype),
}


class Kernels:
    """Tuned versions subclass this, and are checked against it.

    Tensors are contiguous and of the model's dtype unless a method says otherwise. Arithmetic is
    float32, rounded once on the way out. The residual stream is always float32.
    """

    quantizations: tuple[str, ...] = ("int8", "fp8")  # those that it has instructions for
    quantize: str | None = None  # the one of them that a model's layers are to be loaded in
    parallelism = 1  # how many items `map_parallel` works on at once

    def map_parallel[T, U](self, function: Callable[[T], U], items: list[T]) -> list[U]:
        """`function`, which may call any of the kernels, for each of some items of equal cost."""
        return [function(item) for item in items]

    def fall_back(self, operation: str) -> bool:
        """Leave an operation that failed its check to PyTorch. False if it has no fallback."""
        return False

    def linear(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Linear:
        """Bind `weight` [out, in] to a function of [tokens, in], repacking it if that is faster."""
        matmul = partial(F.linear, weight=weight, bias=bias)
        return matmul if activation is None else lambda x: ACTIVATIONS[activation](matmul(x))

    def tower_linear(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Linear:
        """As `linear`, for a weight that only ever meets many tokens at a time."""
        return self.linear(weight, bias, activation)

    def tied_linear(self, table: Tensor) -> tuple[Linear, Linear]:
        """The rows of `table` for token ids, and its matmul, from one copy of it."""
        return partial(table.index_select, 0), partial(F.linear, weight=table)

    def int8_linear(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Linear:
        """As `linear`, with each token and each row of `weight` rounded on a scale of its own.

        Both are first rotated by a Hadamard matrix. That leaves their matmul as it is, but
        spreads an outlier over `MIXED` channels, so the scale is finer for all the others.
        """
        return _rounded_linear(_round_to_int8, weight, bias, activation)

    def fp8_linear(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Linear:
        """As `int8_linear`, in E4M3. Its exponent makes room for outliers, so nothing is mixed."""
        return _rounded_linear(_round_to_fp8, weight, bias, activation)

    def awq_linear(self, weight: AwqWeight, bias: Tensor | None = None) -> Linear:
        """As `linear`. The weight stays packed, and is rounded to the model's dtype in use."""
        return lambda x: F.linear(x, weight.unpacked().to(x.dtype).T, bias)

    def add_rms_norm(self, residual: Tensor, update: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Add `update` to `residual` [tokens, width] in place, and return the normalised sum."""
        residual += update
        return F.rms_norm(residual, weight.shape, weight.float(), eps).to(update.dtype)

    def add_layer_norm(
        self, residual: Tensor, update: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> Tensor:
        """As `add_rms_norm`, centred and with a bias."""
        residual += update
        normed = F.layer_norm(residual, weight.shape, weight.float(), bias.float(), eps)
        return normed.to(update.dtype)

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        """[tokens, 2 * width], gate first, to silu(gate) * up."""
        gate, up = gate_up.float().chunk(2, dim=-1)
        return (F.silu(gate) * up).to(gate_up.dtype)

    def norm_heads(self, qkv: Tensor, weights: Tensor, eps: float) -> Tensor:
        """RMS-normalise the first heads of `qkv` [tokens, all heads, head_size] in place.

        `weights` has a row for each of those heads. Returns `qkv`.
        """
        heads = qkv[:, : len(weights)]
        heads.copy_(F.rms_norm(heads.float(), weights.shape[1:], eps=eps) * weights)
        return qkv

    def tower_rope(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotate the queries and keys of `qkv` [tokens, 3, heads, head_size] in place.

        The angles are as in `rope_and_store`. Returns `qkv`.
        """
        for part in (qkv[:, 0], qkv[:, 1]):
            part.copy_(_rotate(part, cos, sin))
        return qkv

    def rope_and_store(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, slots: Tensor
    ) -> Tensor:
        """Rotate queries and keys, write keys and values to their slots, and return the queries.

        `qkv` is [tokens, heads + 2 * kv_heads, head_size]. `cos` and `sin` are float32
        [tokens, head_size / 2]; channel i pairs with channel i + head_size / 2. They come per
        token, so a family's position scheme is no concern of the kernel.
        """
        kv_heads = cache.shape[2]
        rotated = _rotate(qkv[:, :-kv_heads], cos, sin)
        real = slots != NO_SLOT
        blocks, offsets = slots[real] // BLOCK_TOKENS, slots[real] % BLOCK_TOKENS
        cache[0, blocks, :, offsets] = rotated[real, -kv_heads:]
        cache[1, blocks, :, offsets] = qkv[real, -kv_heads:]
        return rotated[:, :-kv_heads].contiguous()

    def paged_attention(
        self, queries: Tensor, cache: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        """Causal attention of `queries` [tokens, heads, head_size]. Padding gives zeros.

        Consecutive query heads share a KV head. The scale is 1 / sqrt(head_size).
        """
        attended = torch.zeros_like(queries)
        starts = metadata.query_starts.tolist()
        for index, context in enumerate(metadata.context_lengths.tolist()):
            rows = slice(starts[index], starts[index + 1])
            keys, values = _gather(cache, metadata.block_tables[index], context)
            positions = torch.arange(context, device=queries.device)
            if context:
                visible = positions <= positions[rows.start - rows.stop :, None]
                attended[rows] = self._attend(queries[rows], keys, values, visible)
        return attended

    def tower_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, segments: Segments
    ) -> Tensor:
        """Unmasked attention inside each segment.

        Each input is [tokens, heads, head_size], and may be a view with any stride over tokens.
        """
        parts = zip(*(x.split(segments.lengths) for x in (queries, keys, values)), strict=True)
        attended = [
            self._attend(q, k.transpose(0, 1), v.transpose(0, 1), None) for q, k, v in parts
        ]
        return torch.cat(attended).to(queries.dtype).contiguous()

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        group = queries.shape[1] // keys.shape[0]
        keys, values = (x.float().repeat_interleave(group, dim=0) for x in (keys, values))
        scores = torch.einsum("qhd,hkd->hqk", queries.float(), keys) * queries.shape[-1] ** -0.5
        if mask is not None:
            scores = scores.masked_fill(~mask, -torch.inf)
        return torch.einsum("hqk,hkd->qhd", scores.softmax(dim=-1), values)


def to_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows in E4M3, and their scales."""
    scales = _scales(rows, FP8_MOST)
    return (rows / scales).to(torch.float8_e4m3fn), scales


def _rounded_linear(
    rounded: Linear, weight: Tensor, bias: Tensor | None, activation: Activation | None
) -> Linear:
    exact = Kernels().linear(rounded(weight), None if bias is None else bias.float(), activation)
    return lambda x: exact(rounded(x)).to(x.dtype)


def _round_to_int8(rows: Tensor) -> Tensor:
    matrix = rows.new_ones(1, 1, dtype=torch.float32)
    while len(matrix) < MIXED:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
    padded = F.pad(rows.float(), (0, -rows.shape[1] % MIXED))
    mixed = (padded.view(len(rows), -1, MIXED) @ matrix).flatten(1) / MIXED**0.5
    scales = _scales(mixed, INT8_MOST)
    return torch.round(mixed / scales) * scales


def _round_to_fp8(rows: Tensor) -> Tensor:
    rounded, scales = to_fp8(rows)
    return rounded.float() * scales


def _scales(rows: Tensor, most: float) -> Tensor:
    """The divisor is a tensor, since CUDA divides by a number by multiplying with its reciprocal.

    That can change a scale's last bit, and then values halfway between two steps round wrongly.
    """
    peaks = rows.float().abs().amax(dim=1, keepdim=True).clamp(min=1e-30)
    return peaks / peaks.new_full((), most)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = heads.float().chunk(2, dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(heads.dtype)


def _gather(cache: Tensor, table: Tensor, context: int) -> Tensor:
    """A sequence's keys and values, out of their blocks: [2, kv_heads, context, head_size]."""
    blocks = cache.index_select(1, table[: blocks_for(context)])
    return blocks.transpose(1, 2).flatten(2, 3)[:, :, :context]
