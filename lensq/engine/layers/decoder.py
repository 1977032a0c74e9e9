"""The language model that every family shares."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from lensq.engine.layers.rope import Rope, RopeConfig
from lensq.engine.layers.weights import Weights
from lensq.engine.request import ModelError
from lensq.kernels.layout import AttentionMetadata, cache_shape
from lensq.kernels.reference import Linear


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
    rope: RopeConfig
    tied: bool
    qkv_bias: bool = False
    head_norms: bool = False  # queries and keys are normalised before RoPE
    stored_joined: bool = False  # as qkv_proj and gate_up_proj

    @classmethod
    def of(cls, text: Any, tied: bool) -> Self:
        """From a Llama-style config of transformers."""
        context = text.max_position_embeddings
        if text.hidden_act != "silu":
            raise ModelError(f"the decoder has {text.hidden_act}; lensq supports silu")
        if (getattr(text, "sliding_window", None) or context) < context:
            raise ModelError("the decoder has a sliding window; lensq supports full attention")
        head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        return cls(
            width=text.hidden_size,
            inner=text.intermediate_size,
            layers=text.num_hidden_layers,
            heads=text.num_attention_heads,
            kv_heads=text.num_key_value_heads,
            head_size=head_size,
            vocabulary=text.vocab_size,
            context=context,
            eps=text.rms_norm_eps,
            rope=RopeConfig.of(text, head_size),
            tied=tied,
        )

    def cache_shape(self, blocks: int) -> tuple[int, ...]:
        return (self.layers, *cache_shape(blocks, self.kv_heads, self.head_size))


@dataclass(frozen=True)
class ImageRows:
    """The encoder's rows for a step. Level 0 takes the place of embeddings; level n, where a
    family has more, is added to the stream before layer n."""

    targets: Tensor  # [rows], among the step's tokens
    levels: Tensor  # [rows, levels, width]


class Layer:
    def __init__(self, config: DecoderConfig, weights: Weights) -> None:
        width, inner, size = config.width, config.inner, config.head_size
        queries, keys = config.heads * size, config.kv_heads * size
        qkv = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        gate_up = {"gate_proj": inner, "up_proj": inner}
        if config.stored_joined:
            qkv, gate_up = {"qkv_proj": queries + 2 * keys}, {"gate_up_proj": 2 * inner}
        attention, mlp = weights.under("self_attn"), weights.under("mlp")
        self.attention_norm = weights.take("input_layernorm.weight", width)
        self.qkv = attention.linear(qkv, width, config.qkv_bias)
        self.head_norms = None
        if config.head_norms:
            q_norm, k_norm = (attention.take(f"{x}_norm.weight", size) for x in "qk")
            self.head_norms = torch.stack([q_norm] * config.heads + [k_norm] * config.kv_heads)
        self.out = attention.linear({"o_proj": width}, queries)
        self.mlp_norm = weights.take("post_attention_layernorm.weight", width)
        self.gate_up = mlp.linear(gate_up, width)
        self.down = mlp.linear({"down_proj": width}, inner)


class Decoder:
    def __init__(self, config: DecoderConfig, body: Weights, head: Weights) -> None:
        self.config = config
        self._kernels = body.kernels
        self._rope = Rope(config.rope, body.device)
        # First, since packing a table holds it twice for a moment.
        self._embed, self._head = self._load_tables(body, head)
        self._layers = [Layer(config, body.under(f"layers.{n}")) for n in range(config.layers)]
        self._norm = body.take("norm.weight", config.width)

    def _load_tables(self, body: Weights, head: Weights) -> tuple[Linear, Linear]:
        """A fine-tune may have trained its own head, although its config still says tied."""
        config = self.config
        table = body.take("embed_tokens.weight", config.vocabulary, config.width)
        if not config.tied or head.shape("lm_head.weight"):
            own = head.take("lm_head.weight", config.vocabulary, config.width)
            if not (config.tied and own.equal(table)):
                return partial(table.index_select, 0), self._kernels.linear(own)
        return self._kernels.tied_linear(table)

    def __call__(
        self,
        token_ids: Tensor,
        positions: Tensor,
        metadata: AttentionMetadata,
        cache: Tensor,
        images: ImageRows | None = None,
    ) -> Tensor:
        """The logits after each sequence's last token: [sequences, vocabulary]."""
        kernels, eps = self._kernels, self.config.eps
        cos, sin = self._rope(positions)
        x = self._embed(token_ids)  # [tokens, width]
        if images:
            x[images.targets] = images.levels[:, 0]
        residual = torch.zeros_like(x, dtype=torch.float32)
        for n, layer in enumerate(self._layers):
            if images and 0 < n < images.levels.shape[1]:
                residual[images.targets] += images.levels[:, n]
            x = kernels.add_rms_norm(residual, x, layer.attention_norm, eps)
            qkv = layer.qkv(x).view(x.shape[0], -1, self.config.head_size)
            if layer.head_norms is not None:
                qkv = kernels.norm_heads(qkv, layer.head_norms, eps)
            queries = kernels.rope_and_store(qkv, cos, sin, cache[n], metadata.slots)
            if layer is self._layers[-1] and metadata.longest_query > 1:
                last, metadata = (
                    metadata.last_queries()
                )  # of the others, only keys and values are read
                queries, residual = queries.index_select(0, last), residual.index_select(0, last)
            x = kernels.paged_attention(queries, cache[n], metadata).flatten(1)
            x = kernels.add_rms_norm(residual, layer.out(x), layer.mlp_norm, eps)
            x = layer.down(kernels.gated_silu(layer.gate_up(x)))
        return self._head(kernels.add_rms_norm(residual, x, self._norm, eps))
