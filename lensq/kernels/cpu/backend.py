"""Tensors in, Numba and oneDNN calls out. What they do not cover falls back to the reference."""

import numba
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lensq.kernels.awq import AwqWeight
from lensq.kernels.cpu import awq_product, decode_attention, rowwise, tiled_attention
from lensq.kernels.cpu.compiling import Array
from lensq.kernels.cpu.products import ROWS
from lensq.kernels.cpu.vectors import LANES, WIDE
from lensq.kernels.layout import Pages, Segments
from lensq.kernels.reference import QUICK_GELU_SLOPE, Activation, Kernels, Linear

_FUSED: dict[Activation | None, tuple[str, str]] = {
    None: ("none", ""),
    "gelu": ("gelu", "none"),
    "gelu_pytorch_tanh": ("gelu", "tanh"),
}
_TYPICAL_ROWS = 512  # oneDNN chooses a weight's layout for this many tokens


class CpuKernels(Kernels):
    """Uses as many threads as torch does when it is made."""

    def __init__(self) -> None:
        threads = torch.get_num_threads()
        self._threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self._threads)
        torch.set_num_threads(threads)  # Numba resets the shared pool's size when it starts

    def linear(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Linear:
        if activation == "quick_gelu" and _covers(weight.T, LANES):
            plain = self.linear(weight, bias)
            return lambda x: _quick_gelu(plain(x))
        if activation not in _FUSED or not _onednn_packs(weight.dtype):
            return super().linear(weight, bias, activation)
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
        product = torch.ops.mkldnn._linear_pointwise.default
        name, algorithm = _FUSED[activation]
        return lambda x: product(x, packed, bias, name, [], algorithm)

    def awq_linear(self, weight: AwqWeight, bias: Tensor | None = None) -> Linear:
        outputs = weight.scales.shape[1]
        if outputs % WIDE:
            return super().awq_linear(weight, bias)
        panels = [
            part.unflatten(1, (outputs // WIDE, -1)).transpose(0, 1).contiguous().numpy()
            for part in (weight.words, weight.zeros, weight.scales.float())
        ]
        added = (torch.zeros(outputs) if bias is None else bias.float()).numpy()

        def product(x: Tensor) -> Tensor:
            padded = F.pad(x.float() if x.dtype == torch.float16 else x, (0, 0, 0, -len(x) % ROWS))
            out = padded.new_empty(len(x), outputs)
            awq_product.product(_words(padded), *panels, added, _values(out), self._threads)
            return out.to(x.dtype)

        return product

    def add_rms_norm(self, residual: Tensor, update: Tensor, weight: Tensor, eps: float) -> Tensor:
        if not _covers(update, LANES):
            return super().add_rms_norm(residual, update, weight, eps)
        out, scale = torch.empty_like(update), _values(weight)
        rowwise.add_norm(residual.numpy(), _values(update), scale, scale[:0], eps, _values(out))
        return out

    def add_layer_norm(
        self, residual: Tensor, update: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> Tensor:
        if not _covers(update, LANES):
            return super().add_layer_norm(residual, update, weight, bias, eps)
        out = torch.empty_like(update)
        rowwise.add_norm(residual.numpy(), *map(_values, (update, weight, bias)), eps, _values(out))
        return out

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        if not _covers(gate_up, 2 * LANES):
            return super().gated_silu(gate_up)
        out = gate_up.new_empty(gate_up.shape[0], gate_up.shape[1] // 2)
        rowwise.swish(_values(gate_up), 1.0, _values(out))
        return out

    def norm_heads(self, qkv: Tensor, weights: Tensor, eps: float) -> Tensor:
        if not _covers(qkv, LANES):
            return super().norm_heads(qkv, weights, eps)
        rowwise.norm_heads(_values(qkv), _values(weights), eps)
        return qkv

    def tower_rope(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if not _covers(qkv, 2 * rowwise.NARROW):
            return super().tower_rope(qkv, cos, sin)
        rowwise.tower_rope(*map(_values, (qkv, cos, sin)))
        return qkv

    def rope_and_store(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, slots: Tensor
    ) -> Tensor:
        if not _covers(qkv, 2 * LANES):
            return super().rope_and_store(qkv, cos, sin, cache, slots)
        tokens, heads, size = qkv.shape
        queries = qkv.new_empty(tokens, heads - 2 * cache.shape[2], size)
        rowwise.rope_and_store(*map(_values, (qkv, cos, sin, cache, slots, queries)))
        return queries

    def paged_attention(self, queries: Tensor, cache: Tensor, pages: Pages) -> Tensor:
        if not _covers(queries, decode_attention.STRIDE):
            return super().paged_attention(queries, cache, pages)
        out = torch.empty_like(queries)
        tables, contexts = pages.block_tables.numpy(), pages.context_lengths.numpy()
        if decodes := pages.decodes:
            decode_attention.attend(
                _values(queries), _values(cache), tables, contexts[:decodes], _values(out),
                self._threads,
            )  # fmt: skip
        if decodes < len(contexts):
            starts = pages.query_starts.numpy()[decodes:]
            self._attend_in_tiles(
                queries, cache[0], cache[1], tables[decodes:], starts, contexts[decodes:], True, out
            )
        return out

    def tower_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, segments: Segments
    ) -> Tensor:
        if queries.dtype == torch.float16:  # the reference would hold all scores at once
            q, k, v = torch.stack([queries, keys, values], dim=1).float().unbind(1)
            return self.tower_attention(q, k, v, segments).half()
        if not _covers(queries, ROWS):
            return super().tower_attention(queries, keys, values, segments)
        out = queries.new_empty(queries.shape)
        starts = segments.starts.numpy()
        tables = starts[:-1, None] + np.arange(max(segments.lengths), dtype=np.int32)
        keys, values = keys[:, :, None], values[:, :, None]  # as blocks of one token
        self._attend_in_tiles(queries, keys, values, tables, starts, np.diff(starts), False, out)
        return out

    def _attend_in_tiles(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        tables: Array,
        starts: Array,
        contexts: Array,
        causal: bool,
        out: Tensor,
    ) -> None:
        tiled_attention.attend(
            _words(queries), _words(keys), _words(values), tables, starts, contexts, causal,
            queries.shape[-1], _words(out), self._threads,
        )  # fmt: skip


def _quick_gelu(x: Tensor) -> Tensor:
    rowwise.swish(_values(x), QUICK_GELU_SLOPE, _values(x))
    return x


def _covers(x: Tensor, multiple: int) -> bool:
    return x.dtype != torch.float16 and x.shape[-1] % multiple == 0


def _values(x: Tensor) -> Array:
    return (x.view(torch.uint16) if x.dtype == torch.bfloat16 else x).numpy()


def _words(x: Tensor) -> Array:
    return (x.view(torch.int32) if x.dtype == torch.bfloat16 else x).numpy()


def _onednn_packs(dtype: torch.dtype) -> bool:
    """These operators are private to torch, and not in every build."""
    operators = torch.ops.mkldnn
    if not torch.backends.mkldnn.is_available() or not hasattr(operators, "_linear_pointwise"):
        return False
    return dtype == torch.float32 or (
        dtype == torch.bfloat16 and bool(operators._is_mkldnn_bf16_supported())
    )
