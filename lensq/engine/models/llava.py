"""LLaVA-1.5: a CLIP tower and a projector of two layers."""

import torch
from torch import Tensor

from lensq.engine.checkpoint import Checkpoint
from lensq.engine.layers.decoder import Decoder, DecoderConfig
from lensq.engine.layers.vision.patches import Normaliser
from lensq.engine.layers.vision.tower_layer import TowerConfig
from lensq.engine.layers.vision.towers import ClipTower
from lensq.engine.layers.weights import Weights
from lensq.engine.models.family import Encoder, Family


class Llava(Family):
    def __init__(self, checkpoint: Checkpoint) -> None:
        _check_variant(checkpoint)
        super().__init__(checkpoint)
        config, settings = checkpoint.config, checkpoint.image_settings
        self.decoder = DecoderConfig.of(config.text_config, config.tie_word_embeddings)
        self.tower = TowerConfig.of(config.vision_config)
        self._mean, self._std = settings["image_mean"], settings["image_std"]

    def load(self, weights: Weights) -> tuple[Encoder, Decoder]:
        # Fine-tunes may be saved under the names that transformers uses in memory. Its versions
        # 5.4 and 5.5 save a mix of those and the published ones.
        weights.rename(r"model\.language_model\.(model\.)?", "language_model.model.")
        weights.rename(r"lm_head\.", "language_model.lm_head.")
        weights.rename(r"model\.", "")
        weights.rename(r"vision_tower\.vision_model\.", "vision_tower.")
        normalise, width = Normaliser(weights, self._mean, self._std), self.decoder.width
        tower = ClipTower(self.tower, weights.under("vision_tower"))
        projector = weights.under("multi_modal_projector")
        language = weights.under("language_model")
        first = projector.linear({"linear_1": width}, self.tower.width, True, "gelu")
        second = projector.linear({"linear_2": width}, width, True)

        def encode(crops: list[Tensor]) -> list[Tensor]:
            features = tower(normalise(torch.stack(crops))).flatten(0, 2).contiguous()
            return list(second(first(features)).chunk(len(crops)))

        return encode, Decoder(self.decoder, language.under("model"), language)


def _check_variant(checkpoint: Checkpoint) -> None:
    config, settings = checkpoint.config, checkpoint.image_settings
    checkpoint.require("tower", config.vision_config.model_type, "clip_vision_model")
    checkpoint.require("decoder", config.text_config.model_type, "llama")
    checkpoint.require("projector", config.projector_hidden_act, "gelu")
    checkpoint.require("features", config.vision_feature_select_strategy, "default")
    checkpoint.require("feature layer", config.vision_feature_layer, -2)
    size = settings["size"]
    edge = size["shortest_edge"] if isinstance(size, dict) else size
    checkpoint.require("image size", edge, config.vision_config.image_size)
    checkpoint.require("centre crop", settings.get("do_center_crop", True), True)
    checkpoint.require("padding", bool(settings.get("do_pad")), False)
