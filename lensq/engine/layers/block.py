"""A decoder block: a mixer, which moves information between tokens, and then a feed-forward."""

from dataclasses import dataclass

from torch import Tensor

from lensq.engine.layers.attention import AttentionConfig, StepContext
from lensq.engine.layers.mlp import MlpConfig
from lensq.engine.layers.weights import Weights


@dataclass(frozen=True)
class BlockConfig:
    """Each part loads itself, and a mixer also declares its cache."""

    mixer: AttentionConfig
    feed_forward: MlpConfig


class Block:
    def __init__(self, config: BlockConfig, weights: Weights, width: int, eps: float) -> None:
        self._add_norm, self._eps = weights.kernels.add_rms_norm, eps
        self._mixer_norm = weights.take("input_layernorm.weight", width)
        self._mixer = config.mixer.load(weights, width, eps)
        self._feed_forward_norm = weights.take("post_attention_layernorm.weight", width)
        self._feed_forward = config.feed_forward.load(weights, width)

    def __call__(
        self, x: Tensor, residual: Tensor, step: StepContext, cache: Tensor, only: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The input is `x + residual`, and the output the sum of the two results.

        Where `only` names tokens, the output has just those.
        """
        x = self._mixer(self._add_norm(residual, x, self._mixer_norm, self._eps), step, cache, only)
        if only is not None:
            residual = residual.index_select(0, only)
        x = self._add_norm(residual, x, self._feed_forward_norm, self._eps)
        return self._feed_forward(x), residual
