"""Tensors in, Numba and oneDNN calls out. What they do not cover falls back to the reference."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import numba
import numpy as np
import torch
from torch import Tensor

from lensq.kernels.awq import AwqWeight
from lensq.kernels.blocks import BLOCK_TOKENS
from lensq.kernels.cpu import decode_attention, linears, rowwise, simd, tiled_attention
from lensq.kernels.cpu.arrays import Scratch, values, words
from lensq.kernels.cpu.compiling import Array
from lensq.kernels.cpu.simd import LANES, WIDE
from lensq.kernels.layout import AttentionMetadata, Segments
from lensq.kernels.reference import QUICK_GELU_SLOPE, Activation, Kernels, Linear

_MOST_ABREAST = 4  # a step seldom has a tile for each of more cores
_THREAD_VALUES = 8192  # a row operation on fewer is over before another thread could start


class CpuKernels(Kernels):
    """Uses as many threads as torch does when it is made."""

    quantizations = ("int8",) if simd.HAS_INT8 else ()

    def __init__(self) -> None:
        threads = torch.get_num_threads()
        self._scratch = Scratch(min(threads, numba.config.NUMBA_NUM_THREADS))
        numba.set_num_threads(self._scratch.threads)
        torch.set_num_threads(threads)  # Numba resets the shared pool's size when it starts
        self.parallelism = self._scratch.threads if threads <= _MOST_ABREAST else 1
        self._pool = ThreadPoolExecutor(self.parallelism, "tower", self._keep_to_one_core)

    def map_parallel[T, U](self, function: Callable[[T], U], items: list[T]) -> list[U]:
        """Each on one core. That saves the waits after every kernel, for a core that is busy."""
        threads = torch.get_num_threads()
        runs = [self._pool.submit(torch.inference_mode()(function), item) for item in items]
        wait(runs)
        torch.set_num_threads(threads)  # the last number set is also what new threads start with
        return [run.result() for run in runs]

    def linear(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Linear:
        if _suits_panels(weight):
            return linears.Panels(weight, bias, activation, self._scratch)
        if activation == "quick_gelu" and _covers(weight.T, LANES):
            plain = self.linear(weight, bias)
            return lambda x: self._quick_gelu(plain(x))
        if activation in linears.ONEDNN_FUSES and linears.onednn_packs(weight.dtype):
            return linears.onednn_linear(weight, bias, activation)
        return super().linear(weight, bias, activation)

    def tower_linear(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Linear:
        halves = weight.dtype == torch.bfloat16 and _suits_panels(weight)
        if halves and simd.HAS_INT8 and weight.shape[1] % LANES == 0:
            return linears.Int16Strips(weight, bias, activation, self._scratch)
        return self.linear(weight, bias, activation)

    def tied_linear(self, table: Tensor) -> tuple[Linear, Linear]:
        if not _suits_panels(table):  # rows cannot be read back from oneDNN's layout
            return super().tied_linear(table)
        panels = linears.Panels(table, None, None, self._scratch)
        return panels.look_up, panels

    def int8_linear(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Linear:
        if not simd.HAS_INT8 or weight.dtype == torch.float16:
            return super().int8_linear(weight, bias, activation)
        return linears.Int8Panels(weight, bias, activation, self._scratch)

    def awq_linear(self, weight: AwqWeight, bias: Tensor | None = None) -> Linear:
        if weight.scales.shape[1] % WIDE:
            return super().awq_linear(weight, bias)
        return linears.awq_linear(weight, bias, self._scratch)

    def add_rms_norm(self, residual: Tensor, update: Tensor, weight: Tensor, eps: float) -> Tensor:
        if not _covers(update, LANES):
            return super().add_rms_norm(residual, update, weight, eps)
        scale = values(weight)
        return self._add_norm(residual, update, scale, scale[:0], eps)

    def add_layer_norm(
        self, residual: Tensor, update: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> Tensor:
        if not _covers(update, LANES):
            return super().add_layer_norm(residual, update, weight, bias, eps)
        return self._add_norm(residual, update, values(weight), values(bias), eps)

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        if not _covers(gate_up, 2 * LANES):
            return super().gated_silu(gate_up)
        out = gate_up.new_empty(gate_up.shape[0], gate_up.shape[1] // 2)
        rowwise.swish(self._threads_for(out), values(gate_up), 1.0, values(out))
        return out

    def norm_heads(self, qkv: Tensor, weights: Tensor, eps: float) -> Tensor:
        if not _covers(qkv, LANES):
            return super().norm_heads(qkv, weights, eps)
        rowwise.norm_heads(self._threads_for(qkv), values(qkv), values(weights), eps)
        return qkv

    def tower_rope(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if not _covers(qkv, 2 * rowwise.NARROW):
            return super().tower_rope(qkv, cos, sin)
        rowwise.tower_rope(self._threads_for(qkv), *map(values, (qkv, cos, sin)))
        return qkv

    def rope_and_store(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, slots: Tensor
    ) -> Tensor:
        if not _covers(qkv, 2 * LANES):
            return super().rope_and_store(qkv, cos, sin, cache, slots)
        tokens, heads, size = qkv.shape
        queries = qkv.new_empty(tokens, heads - 2 * cache.shape[2], size)
        arrays = map(values, (qkv, cos, sin, cache, slots, queries))
        rowwise.rope_and_store(self._threads_for(qkv), *arrays)
        return queries

    def paged_attention(
        self, queries: Tensor, cache: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        if not _covers(queries, decode_attention.STRIDE):
            return super().paged_attention(queries, cache, metadata)
        out, stored = torch.empty_like(queries), words(cache)
        tables, contexts = metadata.block_tables.numpy(), metadata.context_lengths.numpy()
        if decodes := metadata.decodes:
            group, size = queries.shape[1] // cache.shape[2], queries.shape[2]
            decode_attention.attend(
                self._scratch.threads, words(queries), stored[0], values(cache)[1], tables,
                contexts[:decodes], self._scratch(0, (group, tables.shape[1] * BLOCK_TOKENS)),
                self._scratch(1, (group, size)), values(out),
            )  # fmt: skip
        if decodes < len(contexts):
            starts = metadata.query_starts.numpy()[decodes:]
            self._attend_in_tiles(
                queries,
                stored[0],
                stored[1],
                tables[decodes:],
                starts,
                contexts[decodes:],
                True,
                out,
            )
        return out

    def tower_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, segments: Segments
    ) -> Tensor:
        if queries.dtype == torch.float16:  # the reference would hold all scores at once
            q, k, v = torch.stack([queries, keys, values], dim=1).float().unbind(1)
            return self.tower_attention(q, k, v, segments).half()
        if not _covers(queries, 2) or queries[0, 0].nbytes < 4 * tiled_attention.COPIED:
            return super().tower_attention(queries, keys, values, segments)
        out = queries.new_empty(queries.shape)
        starts = segments.starts.numpy()
        tables = starts[:-1, None] + np.arange(max(segments.lengths), dtype=np.int32)
        blocks = words(keys)[:, :, None], words(values)[:, :, None]  # of one token each
        self._attend_in_tiles(queries, *blocks, tables, starts, np.diff(starts), False, out)
        return out

    def _attend_in_tiles(
        self,
        queries: Tensor,
        keys: Array,
        values: Array,
        tables: Array,
        starts: Array,
        contexts: Array,
        causal: bool,
        out: Tensor,
    ) -> None:
        *of_words, of_floats = tiled_attention.scratch_shapes(
            int(contexts.max()), queries.shape[2], keys.shape[3]
        )
        scratch = [self._scratch(n, shape, keys.dtype) for n, shape in enumerate(of_words)]
        tiled_attention.attend(
            self._scratch.threads, words(queries), keys, values, tables, starts, contexts, causal,
            *scratch, self._scratch(len(scratch), of_floats), words(out),
        )  # fmt: skip

    def _add_norm(
        self, residual: Tensor, update: Tensor, weight: Array, bias: Array, eps: float
    ) -> Tensor:
        out = torch.empty_like(update)
        rowwise.add_norm(
            self._threads_for(out), residual.numpy(), values(update), weight, bias, eps, values(out)
        )
        return out

    def _quick_gelu(self, x: Tensor) -> Tensor:
        rowwise.swish(self._threads_for(x), values(x), QUICK_GELU_SLOPE, values(x))
        return x

    def _keep_to_one_core(self) -> None:
        torch.get_num_threads()  # a thread's first call would undo the next
        torch.set_num_threads(1)
        self._scratch.threads = 1

    def _threads_for(self, rows: Tensor) -> int:
        return min(self._scratch.threads, 1 + rows.numel() // _THREAD_VALUES)


def _suits_panels(weight: Tensor) -> bool:
    """oneDNN costs more for each call, but it has Intel's matrix unit and emulates bfloat16."""
    ours = simd.HAS_BFLOAT16 and not simd.HAS_TILES and weight.dtype == torch.bfloat16
    return weight.dtype == torch.float32 or (ours and weight.shape[1] % 2 == 0)


def _covers(x: Tensor, multiple: int) -> bool:
    return x.dtype != torch.float16 and x.shape[-1] % multiple == 0
