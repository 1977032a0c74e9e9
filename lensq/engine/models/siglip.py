"""The SigLIP vision tower."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from lensq.engine.models.weights import Weights
from lensq.engine.request import ModelError
from lensq.kernels.layout import Segments
from lensq.kernels.reference import ACTIVATIONS, Activation


@dataclass(frozen=True)
class TowerConfig:
    width: int
    inner: int
    layers: int
    heads: int
    patch: int
    positions: int
    eps: float
    activation: Activation

    @classmethod
    def of(cls, vision: Any) -> Self:
        """From a vision config of transformers."""
        if vision.hidden_act not in ACTIVATIONS:
            supported = ", ".join(ACTIVATIONS)
            raise ModelError(f"the tower has {vision.hidden_act}; lensq supports {supported}")
        return cls(
            width=vision.hidden_size,
            inner=vision.intermediate_size,
            layers=vision.num_hidden_layers,
            heads=vision.num_attention_heads,
            patch=vision.patch_size,
            positions=(vision.image_size // vision.patch_size) ** 2,
            eps=vision.layer_norm_eps,
            activation=vision.hidden_act,
        )

    @property
    def head_size(self) -> int:
        return self.width // self.heads


class LayerNorm:
    def __init__(self, config: TowerConfig, weights: Weights) -> None:
        self._kernels, self._eps = weights.kernels, config.eps
        self._weight = weights.take("weight", config.width)
        self._bias = weights.take("bias", config.width)

    def __call__(self, residual: Tensor, update: Tensor) -> Tensor:
        return self._kernels.add_layer_norm(residual, update, self._weight, self._bias, self._eps)


class Layer:
    def __init__(self, config: TowerConfig, weights: Weights) -> None:
        width, inner = config.width, config.inner
        attention, mlp = weights.under("self_attn"), weights.under("mlp")
        self._kernels, self._heads = weights.kernels, config.heads
        self._attention_norm = LayerNorm(config, weights.under("layer_norm1"))
        self._qkv = attention.linear({f"{x}_proj": width for x in "qkv"}, width, bias=True)
        self._out = attention.linear({"out_proj": width}, width, bias=True)
        self._mlp_norm = LayerNorm(config, weights.under("layer_norm2"))
        self._up = mlp.linear({"fc1": inner}, width, bias=True, activation=config.activation)
        self._down = mlp.linear({"fc2": width}, inner, bias=True)

    def __call__(self, residual: Tensor, x: Tensor, segments: Segments) -> Tensor:
        """Returns this layer's update, which the next norm adds to `residual`."""
        qkv = self._qkv(self._attention_norm(residual, x)).view(x.shape[0], 3, self._heads, -1)
        x = self._kernels.tower_attention(qkv[:, 0], qkv[:, 1], qkv[:, 2], segments).flatten(1)
        return self._down(self._up(self._mlp_norm(residual, self._out(x))))


class SiglipTower:
    def __init__(self, config: TowerConfig, weights: Weights) -> None:
        embeddings = weights.under("embeddings")
        width, patch = config.width, config.patch
        convolution = embeddings.take("patch_embedding.weight", width, 3, patch, patch)
        self._patches = weights.kernels.linear(
            convolution.permute(0, 2, 3, 1).flatten(1),
            embeddings.take("patch_embedding.bias", width),
        )
        table = embeddings.take("position_embedding.weight", config.positions, width)
        self._positions = table.float()
        layers = weights.under("encoder.layers")
        self._layers = [Layer(config, layers.under(str(n))) for n in range(config.layers)]
        self._norm = LayerNorm(config, weights.under("post_layernorm"))

    def __call__(self, patches: Tensor, positions: Tensor, segments: Segments) -> Tensor:
        """From normalised `patches` [tokens, patch * patch * 3] to features [tokens, width]."""
        residual, x = self._positions.index_select(0, positions), self._patches(patches)
        for layer in self._layers:
            x = layer(residual, x, segments)
        return self._norm(residual, x)


def group_cells(grids: Tensor, side: int) -> Tensor:
    """Join each `side` x `side` cell of [grids, rows, columns, channels] into one row."""
    count, rows, columns, channels = grids.shape
    cells = grids.reshape(count, rows // side, side, columns // side, side * channels)
    return torch.transpose(cells, 2, 3).reshape(-1, side * side * channels)
