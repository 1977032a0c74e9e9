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
        projector, language = (
            weights.under("multi_modal_projector"),
            weights.under("language_model"),
        )
        first = projector.linear({"linear_1": width}, self.tower.width, True, "gelu")
        second = projector.linear({"linear_2": width}, width, True)

        def encode(crops: list[Tensor]) -> list[Tensor]:
            features = tower(normalise(torch.stack(crops))).flatten(0, 2).contiguous()
            return list(second(first(features)).chunk(len(crops)))

        return encode, Decoder(self.decoder, language.under("model"), language)
