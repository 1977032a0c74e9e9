"""The kernel interface, served by Triton and cuBLAS."""

from dataclasses import replace

import torch
from torch import Tensor

from lensq.kernels.awq import AwqWeight
from lensq.kernels.fallback import FallbackKernels
from lensq.kernels.layout import AttentionMetadata, Segments
from lensq.kernels.reference import ACTIVATIONS, Activation, Kernels, Linear
from lensq.kernels.triton import fp8_linear as fp8
from lensq.kernels.triton.activations import gated_silu, quick_gelu_in_place
from lensq.kernels.triton.awq_linear import awq_linear
from lensq.kernels.triton.decode_attention import attend_decodes
from lensq.kernels.triton.norms import add_norm, norm_heads
from lensq.kernels.triton.prefill_attention import attend_prefills
from lensq.kernels.triton.rope import rope_and_store, tower_rope
from lensq.kernels.triton.tiles import Chip
from lensq.kernels.triton.tower_attention import tower_attention


class TritonKernels(Kernels):
    """Runs on the current CUDA device, or on the CPU under `TRITON_INTERPRET=1`.

    No method waits for the device. A kernel compiles on its first launch at a model's sizes, which
    must come before any CUDA graph captures it. Attention rounds its weights to the model's dtype
    before it applies them to the values, as tensor cores require.
    """

    def __init__(self) -> None:
        self.chip = Chip.current()
        # Before 2.12, torch's fp8 matmul is reported to hang sm_89 off the default stream.
        least = fp8.LEAST_CAPABILITY if torch.__version__ >= "2.12" else 90
        self.quantizations = ("fp8",) if self.chip.capability >= least else ()
        self._shares_prefixes = True

    def fall_back(self, operation: str) -> bool:
        if operation == "grouped_attention":  # each sequence then reads the prefix for itself
            self._shares_prefixes = False
        else:
            setattr(self, operation, getattr(FallbackKernels(), operation))
        return True

    def linear(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Linear:
        if activation == "quick_gelu":
            matmul = super().linear(weight, bias)
            return lambda x: quick_gelu_in_place(matmul(x))
        # The fused GELU is the tanh form on CUDA, but the exact form on the CPU. cuBLAS does not
        # promise that its tanh is good to float32, so that type stays unfused.
        fusable = weight.is_cuda and weight.dtype != torch.float32
        if fusable and bias is not None and activation == "gelu_pytorch_tanh":
            transposed = weight.t()
            return lambda x: torch._addmm_activation(bias, x, transposed, use_gelu=True)
        return super().linear(weight, bias, activation)

    def fp8_linear(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Linear:
        served = self.chip.capability >= fp8.LEAST_CAPABILITY and weight.dtype == torch.bfloat16
        if not served or len(weight) % fp8.MULTIPLE:
            return super().fp8_linear(weight, bias, activation)
        matmul = fp8.fp8_linear(weight, bias)
        if activation is None:
            return matmul
        after = quick_gelu_in_place if activation == "quick_gelu" else ACTIVATIONS[activation]
        return lambda x: after(matmul(x))

    def awq_linear(self, weight: AwqWeight, bias: Tensor | None = None) -> Linear:
        return awq_linear(weight, bias, self.chip)

    def add_rms_norm(self, residual: Tensor, update: Tensor, weight: Tensor, eps: float) -> Tensor:
        return add_norm(residual, update, weight, None, eps)

    def add_layer_norm(
        self, residual: Tensor, update: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> Tensor:
        return add_norm(residual, update, weight, bias, eps)

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        return gated_silu(gate_up)

    def norm_heads(self, qkv: Tensor, weights: Tensor, eps: float) -> Tensor:
        return norm_heads(qkv, weights, eps)

    def tower_rope(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return tower_rope(qkv, cos, sin)

    def rope_and_store(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, slots: Tensor
    ) -> Tensor:
        return rope_and_store(qkv, cos, sin, cache, slots)

    def paged_attention(
        self, queries: Tensor, cache: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        attended = torch.empty_like(queries)
        if not self._shares_prefixes:
            metadata = replace(metadata, shared_prefixes=None)
        if metadata.decodes:
            attend_decodes(queries, cache, metadata, attended, self.chip)
        if metadata.decodes < metadata.block_tables.shape[0]:
            attend_prefills(queries, cache, metadata, attended, self.chip)
        return attended

    def tower_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, segments: Segments
    ) -> Tensor:
        return tower_attention(queries, keys, values, segments, self.chip)
