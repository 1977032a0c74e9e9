"""Qwen2-VL, Qwen2.5-VL and dense Qwen3-VL: a tower for images of any shape, and M-RoPE."""

import math
from dataclasses import replace
from typing import Any

from torch import Tensor

from lensq.engine.checkpoint import Checkpoint
from lensq.engine.layers.decoder import Decoder, DecoderConfig
from lensq.engine.layers.vision.patches import Normaliser
from lensq.engine.layers.vision.qwen_tower import MERGE, QwenTower, QwenTowerConfig
from lensq.engine.layers.vision.tower_layer import TowerConfig
from lensq.engine.layers.weights import Weights
from lensq.engine.models.family import Encoder, Family


class Qwen2VL(Family):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config, settings = checkpoint.config, checkpoint.image_settings
        checkpoint.require("spatial merge size", config.vision_config.spatial_merge_size, MERGE)
        self.decoder = self._decoder(config.text_config, config.tie_word_embeddings)
        self._qwen_tower = self._tower(config.vision_config)
        self.tower = self._qwen_tower.tower
        self._mean, self._std = settings["image_mean"], settings["image_std"]

    def load(self, weights: Weights) -> tuple[Encoder, Decoder]:
        weights.rename(r"model\.visual\.", "visual.")
        weights.rename(r"model\.language_model\.", "model.")
        normalise = Normaliser(weights, self._mean, self._std)
        tower = QwenTower(self._qwen_tower, weights.under("visual"), self.decoder.width)

        def encode(crops: list[Tensor]) -> list[Tensor]:
            return tower([normalise(crop) for crop in crops])

        return encode, Decoder(self.decoder, weights.under("model"), weights)

    def _decoder(self, text: Any, tied: bool) -> DecoderConfig:
        """The frequencies go to time, row and column in three runs."""
        plain = DecoderConfig.of(text, tied, qkv_bias=True)
        sections = text.rope_parameters.get("mrope_section", (16, 24, 24))
        axes = tuple(axis for axis, count in enumerate(sections) for _ in range(count))
        return replace(plain, rope=replace(plain.rope, axes=axes))

    def _tower(self, vision: Any) -> QwenTowerConfig:
        inner = int(vision.embed_dim * vision.mlp_ratio)
        return QwenTowerConfig(_layers(vision, vision.embed_dim, inner), (("mlp.fc1",), "mlp.fc2"))


class Qwen25VL(Qwen2VL):
    overflows_float16 = True  # in the tower's last layer, on large images

    def _tower(self, vision: Any) -> QwenTowerConfig:
        tower = _layers(vision, vision.hidden_size, vision.intermediate_size, gated=True)
        return QwenTowerConfig(
            replace(tower, rms_norms=True),
            mlp=(("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj"),
            window=vision.window_size // (vision.patch_size * MERGE),
            whole_layers=tuple(vision.fullatt_block_indexes),
        )


class Qwen3VL(Qwen2VL):
    def _decoder(self, text: Any, tied: bool) -> DecoderConfig:
        """The frequencies are dealt out in turn, and time takes what is left."""
        plain = DecoderConfig.of(text, tied, head_norms=True)
        sections = text.rope_parameters.get("mrope_section", (24, 20, 20))
        axes = tuple(n % 3 if n // 3 < sections[n % 3] else 0 for n in range(len(plain.rope.axes)))
        return replace(plain, rope=replace(plain.rope, axes=axes))

    def _tower(self, vision: Any) -> QwenTowerConfig:
        tower = _layers(vision, vision.hidden_size, vision.intermediate_size)
        return QwenTowerConfig(
            replace(tower, side=math.isqrt(vision.num_position_embeddings)),
            mlp=(("mlp.linear_fc1",), "mlp.linear_fc2"),
            merger=("norm", "linear_fc1", "linear_fc2"),
            patch_bias=True,
            taps=tuple(vision.deepstack_visual_indexes),
        )


def _layers(vision: Any, width: int, inner: int, gated: bool = False) -> TowerConfig:
    activation = None if gated and vision.hidden_act == "silu" else vision.hidden_act
    return TowerConfig(
        width, inner, vision.depth, vision.num_heads, vision.patch_size, activation, rotary=True
    )
