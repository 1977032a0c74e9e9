"""The layer that every vision tower is made of."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from lensq.engine.layers.weights import Weights
from lensq.engine.request import ModelError
from lensq.kernels.layout import Segments
from lensq.kernels.reference import ACTIVATIONS, Activation

Rotation = tuple[Tensor, Tensor]  # cosines and sines

ALIGNMENT = 64  # the kernels are slow on an MLP whose width is no multiple of this


@dataclass(frozen=True)
class TowerConfig:
    width: int
    inner: int
    layers: int
    heads: int
    patch: int
    activation: Activation | None  # None: gated SiLU
    eps: float = 1e-6
    rms_norms: bool = False
    rotary: bool = False
    side: int = 0  # of the square table of learned positions, if there is one

    def __post_init__(self) -> None:
        if self.activation not in (*ACTIVATIONS, None):
            supported = ", ".join(ACTIVATIONS)
            raise ModelError(f"the tower has {self.activation}; lensq supports {supported}")

    @classmethod
    def of(cls, vision: Any) -> Self:
        """From a CLIP-style or SigLIP-style config of transformers."""
        return cls(
            width=vision.hidden_size,
            inner=vision.intermediate_size,
            layers=vision.num_hidden_layers,
            heads=vision.num_attention_heads,
            patch=vision.patch_size,
            activation=vision.hidden_act,
            eps=vision.layer_norm_eps,
            side=vision.image_size // vision.patch_size,
        )

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def padded_inner(self) -> int:
        return self.inner + -self.inner % ALIGNMENT


@dataclass(frozen=True)
class LayerNames:
    """What a checkpoint calls a layer's parts. Several names are joined into one matmul."""

    norms: tuple[str, str]
    qkv: tuple[str, ...]
    out: str
    up: tuple[str, ...]
    down: str


class Norm:
    def __init__(self, weights: Weights, width: int, eps: float = 1e-6, rms: bool = False) -> None:
        kernels, weight = weights.kernels, weights.take("weight", width)
        self._add: Any = kernels.add_rms_norm if rms else kernels.add_layer_norm
        self._arguments = (weight, eps) if rms else (weight, weights.take("bias", width), eps)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Normalise `x`; or add it to `residual` in place, and normalise the sum."""
        if residual is None:
            residual = torch.zeros_like(x, dtype=torch.float32)
        normed: Tensor = self._add(residual, x, *self._arguments)
        return normed


class TowerLayer:
    def __init__(self, config: TowerConfig, names: LayerNames, weights: Weights) -> None:
        width, inner, spare = config.width, config.inner, config.padded_inner - config.inner
        self._kernels, self._config, weights = weights.kernels, config, weights.for_tower()
        self._attention_norm, self._mlp_norm = (
            Norm(weights.under(name), width, config.eps, config.rms_norms) for name in names.norms
        )
        self._qkv = weights.linear(
            dict.fromkeys(names.qkv, 3 * width // len(names.qkv)), width, True
        )
        self._out = weights.linear({names.out: width}, width, True)
        up = dict.fromkeys(names.up, inner)
        self._up = weights.linear(up, width, True, config.activation, padding=(0, spare))
        self._down = weights.linear({names.down: width}, inner, True, padding=(spare, 0))

    def __call__(
        self, x: Tensor, residual: Tensor, segments: Segments, rotation: Rotation | None = None
    ) -> Tensor:
        """The layer's input is `residual + x`, and its output `residual` plus what it returns."""
        x = self._mlp_norm(self._out(self._attend(x, residual, segments, rotation)), residual)
        x = self._up(x)
        return self._down(x if self._config.activation else self._kernels.gated_silu(x))

    def _attend(
        self, x: Tensor, residual: Tensor, segments: Segments, rotation: Rotation | None
    ) -> Tensor:
        """A method of its own, so that `qkv` is freed before the MLP needs room."""
        qkv = self._qkv(self._attention_norm(x, residual)).view(len(x), 3, self._config.heads, -1)
        if rotation:
            qkv = self._kernels.tower_rope(qkv, *rotation)
        return self._kernels.tower_attention(qkv[:, 0], qkv[:, 1], qkv[:, 2], segments).flatten(1)
