"""The language model: embeddings, a stack of blocks that its family chooses, and a head."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from lensq.engine.core.cache_specs import FullKV
from lensq.engine.layers.attention import AttentionConfig, StepContext
from lensq.engine.layers.block import Block, BlockConfig
from lensq.engine.layers.mlp import MlpConfig
from lensq.engine.layers.rope import Rope, RopeConfig
from lensq.engine.layers.weights import Weights
from lensq.engine.request import ModelError
from lensq.kernels.layout import AttentionMetadata
from lensq.kernels.reference import Linear


@dataclass(frozen=True)
class DecoderConfig:
    width: int
    blocks: tuple[BlockConfig, ...]
    vocabulary: int
    context: int
    eps: float
    rope: RopeConfig
    tied: bool

    @classmethod
    def of(cls, text: Any, tied: bool, stored_joined: bool = False, **attention: bool) -> Self:
        """From a Llama-style config of transformers, with any options of `AttentionConfig`."""
        context = text.max_position_embeddings
        if text.hidden_act != "silu":
            raise ModelError(f"the decoder has {text.hidden_act}; lensq supports silu")
        if (getattr(text, "sliding_window", None) or context) < context:
            raise ModelError("the decoder has a sliding window; lensq supports full attention")
        head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        heads = text.num_attention_heads, text.num_key_value_heads, head_size
        block = BlockConfig(
            AttentionConfig(*heads, stored_joined=stored_joined, **attention),
            MlpConfig(text.intermediate_size, stored_joined),
        )
        return cls(
            width=text.hidden_size,
            blocks=(block,) * text.num_hidden_layers,
            vocabulary=text.vocab_size,
            context=context,
            eps=text.rms_norm_eps,
            rope=RopeConfig.of(text, head_size),
            tied=tied,
        )

    @property
    def cache_specs(self) -> list[FullKV]:
        return [block.mixer.cache_spec for block in self.blocks]


@dataclass(frozen=True)
class ImageRows:
    """The encoder's rows for a step. Level 0 takes the place of embeddings; level n, where a
    family has more, is added to the stream before layer n."""

    targets: Tensor  # [rows], among the step's tokens
    levels: Tensor  # [rows, levels, width]


class Decoder:
    def __init__(self, config: DecoderConfig, body: Weights, head: Weights) -> None:
        self.config = config
        self._kernels = body.kernels
        self._rope = Rope(config.rope, body.device)
        # First, since packing a table holds it twice for a moment.
        self._embed, self.head = self._load_tables(body, head)
        self._blocks = [
            Block(block, body.under(f"layers.{n}"), config.width, config.eps)
            for n, block in enumerate(config.blocks)
        ]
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
        caches: list[Tensor],
        images: ImageRows | None = None,
    ) -> Tensor:
        """What `head` takes, at each row's last token: [rows, width]."""
        step = StepContext(*self._rope(positions), metadata)
        x = self._embed(token_ids)  # [tokens, width]
        if images:
            x[images.targets] = images.levels[:, 0]
        residual = torch.zeros_like(x, dtype=torch.float32)
        for n, (block, cache) in enumerate(zip(self._blocks, caches, strict=True)):
            if images and 0 < n < images.levels.shape[1]:
                residual[images.targets] += images.levels[:, n]
            prunes = block is self._blocks[-1] and metadata.longest_query > 1
            x, residual = block(
                x, residual, step, cache, metadata.query_starts[1:] - 1 if prunes else None
            )
        return self._kernels.add_rms_norm(residual, x, self._norm, self.config.eps)
