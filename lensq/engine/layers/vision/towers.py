"""The two towers with a table of learned positions: SigLIP and CLIP."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lensq.engine.layers.vision.patches import group_cells
from lensq.engine.layers.vision.tower_layer import LayerNames, Norm, TowerConfig, TowerLayer
from lensq.engine.layers.weights import Weights
from lensq.kernels.layout import Segments
from lensq.kernels.reference import Linear

NAMES = LayerNames(
    norms=("layer_norm1", "layer_norm2"),
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    out="self_attn.out_proj",
    up=("mlp.fc1",),
    down="mlp.fc2",
)


class SiglipTower:
    def __init__(self, config: TowerConfig, weights: Weights) -> None:
        self._embed = _patch_embedding(config, weights, bias=True)
        self._positions = _positions(config.side**2, config, weights)
        self._layers = _layers(config.layers, config, weights)
        self._norm = Norm(weights.under("post_layernorm"), config.width, config.eps)

    def __call__(self, patches: Tensor, positions: Tensor, lengths: tuple[int, ...]) -> Tensor:
        """From rows of normalised patches, in crops of these lengths, to [patches, width]."""
        segments = Segments.of(lengths, patches.device)
        x, residual = self._embed(patches), self._positions.index_select(0, positions)
        for layer in self._layers:
            x = layer(x, residual, segments)
        return self._norm(x, residual)


class ClipTower:
    def __init__(self, config: TowerConfig, weights: Weights) -> None:
        """Features come from the last layer but one, with no final norm."""
        self._patch = config.patch
        self._embed = _patch_embedding(config, weights, bias=False)
        self._positions = _positions(1 + config.side**2, config, weights)
        self._positions[0] += weights.take("embeddings.class_embedding", config.width)
        self._norm = Norm(weights.under("pre_layrnorm"), config.width, config.eps)  # as published
        self._layers = _layers(config.layers - 1, config, weights)
        weights.skip(f"encoder.layers.{config.layers - 1}.")
        weights.skip("post_layernorm.")

    def __call__(self, tiles: Tensor) -> Tensor:
        """From normalised [tiles, size, size, 3] to [tiles, side, side, width]."""
        patches = group_cells(tiles, self._patch)
        count, side = patches.shape[:2]
        x = self._embed(patches.flatten(0, 2)).view(count, side * side, -1)
        x = F.pad(x, (0, 0, 1, 0)).flatten(0, 1)  # the class token is all in its position's row
        x = self._norm(x, self._positions.repeat(count, 1))
        residual = torch.zeros_like(x, dtype=torch.float32)
        segments = Segments.of((len(self._positions),) * count, x.device)
        for layer in self._layers:
            x = layer(x, residual, segments)
        features = (residual + x).to(x.dtype).view(count, len(self._positions), -1)
        return torch.unflatten(features[:, 1:], 1, (side, side))


def _patch_embedding(config: TowerConfig, weights: Weights, bias: bool) -> Linear:
    own, width = weights.under("embeddings.patch_embedding"), config.width
    convolution = own.take("weight", width, 3, config.patch, config.patch)
    weight = convolution.permute(0, 2, 3, 1).flatten(1)
    return weights.kernels.linear(weight, own.take("bias", width) if bias else None)


def _positions(count: int, config: TowerConfig, weights: Weights) -> Tensor:
    name = "embeddings.position_embedding.weight"
    return weights.take(name, count, config.width, dtype=torch.float32)


def _layers(count: int, config: TowerConfig, weights: Weights) -> list[TowerLayer]:
    return [TowerLayer(config, NAMES, weights.under(f"encoder.layers.{n}")) for n in range(count)]
