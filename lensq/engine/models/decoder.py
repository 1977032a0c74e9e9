"""The language model that every family shares."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from lensq.engine.models.weights import Weights
from lensq.engine.request import ModelError
from lensq.kernels.layout import Pages, cache_shape


@dataclass(frozen=True)
class DecoderConfig:
    width: int
    inner: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    eps: float
    rope_theta: float
    tied: bool

    @classmethod
    def of(cls, text: Any, tied: bool) -> Self:
        """From a Llama-style config of transformers."""
        rope = text.rope_parameters
        if (rope["rope_type"], text.hidden_act) != ("default", "silu"):
            raise ModelError(
                f"the decoder has {rope['rope_type']} RoPE and {text.hidden_act}; "
                "lensq supports default RoPE and silu"
            )
        return cls(
            width=text.hidden_size,
            inner=text.intermediate_size,
            layers=text.num_hidden_layers,
            heads=text.num_attention_heads,
            kv_heads=text.num_key_value_heads,
            head_size=text.head_dim,
            vocabulary=text.vocab_size,
            context=text.max_position_embeddings,
            eps=text.rms_norm_eps,
            rope_theta=rope["rope_theta"],
            tied=tied,
        )

    def cache_shape(self, blocks: int) -> tuple[int, ...]:
        return (self.layers, *cache_shape(blocks, self.kv_heads, self.head_size))


class Layer:
    def __init__(self, config: DecoderConfig, weights: Weights) -> None:
        width, inner = config.width, config.inner
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        attention, mlp = weights.under("self_attn"), weights.under("mlp")
        self.attention_norm = weights.take("input_layernorm.weight", width)
        self.qkv = attention.linear({"q_proj": queries, "k_proj": keys, "v_proj": keys}, width)
        self.out = attention.linear({"o_proj": width}, queries)
        self.mlp_norm = weights.take("post_attention_layernorm.weight", width)
        self.gate_up = mlp.linear({"gate_proj": inner, "up_proj": inner}, width)
        self.down = mlp.linear({"down_proj": width}, inner)


class Decoder:
    def __init__(self, config: DecoderConfig, body: Weights, head: Weights) -> None:
        self.config = config
        self._kernels = body.kernels
        self._embeddings = body.take("embed_tokens.weight", config.vocabulary, config.width)
        self._layers = [Layer(config, body.under(f"layers.{n}")) for n in range(config.layers)]
        self._norm = body.take("norm.weight", config.width)
        if config.tied:
            head.skip("lm_head.weight")
            self._head = self._kernels.linear(self._embeddings)
        else:
            self._head = head.linear({"lm_head": config.vocabulary}, config.width)
        exponents = torch.arange(0, config.head_size, 2) / config.head_size
        self._frequencies = (1 / config.rope_theta**exponents).to(body.device)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._embeddings.index_select(0, token_ids)

    def forward(self, x: Tensor, positions: Tensor, cache: Tensor, pages: Pages) -> Tensor:
        """From embeddings [tokens, width] to the logits after each sequence's last token."""
        kernels, eps = self._kernels, self.config.eps
        angles = positions[:, None] * self._frequencies
        cos, sin = angles.cos(), angles.sin()
        residual = torch.zeros_like(x, dtype=torch.float32)
        for layer, layer_cache in zip(self._layers, cache, strict=True):
            x = kernels.add_rms_norm(residual, x, layer.attention_norm, eps)
            qkv = layer.qkv(x).view(x.shape[0], -1, self.config.head_size)
            queries = kernels.rope_and_store(qkv, cos, sin, layer_cache, pages.slots)
            x = kernels.paged_attention(queries, layer_cache, pages).flatten(1)
            if layer is self._layers[-1] and pages.longest_query > 1:
                last = pages.query_starts[1:] - 1  # no other row is read from here on
                x, residual = x.index_select(0, last), residual.index_select(0, last)
            x = kernels.add_rms_norm(residual, layer.out(x), layer.mlp_norm, eps)
            x = layer.down(kernels.gated_silu(layer.gate_up(x)))
        return self._head(kernels.add_rms_norm(residual, x, self._norm, eps))
