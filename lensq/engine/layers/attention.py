"""Causal attention over the paged KV cache, as the mixer of a decoder block."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lensq.engine.core.cache_specs import FullKV
from lensq.engine.layers.weights import Weights
from lensq.kernels.layout import AttentionMetadata


class StepContext(NamedTuple):
    """What all of a step's mixers are told."""

    cos: Tensor
    sin: Tensor
    metadata: AttentionMetadata


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_size: int
    qkv_bias: bool = False
    head_norms: bool = False  # queries and keys are normalised before RoPE
    stored_joined: bool = False  # as qkv_proj

    @property
    def cache_spec(self) -> FullKV:
        return FullKV(self.kv_heads, self.head_size)

    def load(self, weights: Weights, width: int, eps: float) -> "Attention":
        return Attention(self, weights.under("self_attn"), width, eps)


class Attention:
    def __init__(self, config: AttentionConfig, weights: Weights, width: int, eps: float) -> None:
        self._kernels, self._size, self._eps = weights.kernels, config.head_size, eps
        queries, keys = config.heads * self._size, config.kv_heads * self._size
        qkv = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        stored = {"qkv_proj": sum(qkv.values())} if config.stored_joined else qkv
        self._qkv = weights.linear(stored, width, config.qkv_bias)
        self._head_norms = None
        if config.head_norms:
            q_norm, k_norm = (weights.take(f"{x}_norm.weight", self._size) for x in "qk")
            self._head_norms = torch.stack([q_norm] * config.heads + [k_norm] * config.kv_heads)
        self._out = weights.linear({"o_proj": width}, queries)

    def __call__(self, x: Tensor, step: StepContext, cache: Tensor, only: Tensor | None) -> Tensor:
        """Every token is cached. `only` names each row's last token, if only those are read."""
        kernels, metadata = self._kernels, step.metadata
        qkv = self._qkv(x).view(len(x), -1, self._size)
        if self._head_norms is not None:
            qkv = kernels.norm_heads(qkv, self._head_norms, self._eps)
        queries = kernels.rope_and_store(qkv, step.cos, step.sin, cache, metadata.slots)
        if only is not None:
            queries, metadata = queries.index_select(0, only), metadata.as_decodes()
        return self._out(kernels.paged_attention(queries, cache, metadata).flatten(1))
