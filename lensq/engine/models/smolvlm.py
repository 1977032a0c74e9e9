"""SmolVLM and SmolVLM2: a SigLIP tower and a pixel shuffle."""

import torch
from torch import Tensor

from lensq.engine.checkpoint import Checkpoint
from lensq.engine.layers.decoder import Decoder, DecoderConfig
from lensq.engine.layers.vision.patches import Normaliser, group_cells
from lensq.engine.layers.vision.tower_layer import TowerConfig
from lensq.engine.layers.vision.towers import SiglipTower
from lensq.engine.layers.weights import Weights
from lensq.engine.models.family import Encoder, Family


class SmolVLM(Family):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config, settings = checkpoint.config, checkpoint.image_settings
        self.decoder = DecoderConfig.of(config.text_config, config.tie_word_embeddings)
        self.tower = TowerConfig.of(config.vision_config)
        self._shuffle: int = config.scale_factor
        self._mean, self._std = settings["image_mean"], settings["image_std"]

    def load(self, weights: Weights) -> tuple[Encoder, Decoder]:
        normalise = Normaliser(weights, self._mean, self._std)
        tower, side = SiglipTower(self.tower, weights.under("model.vision_model")), self.tower.side
        project = weights.under("model.connector.modality_projection").linear(
            {"proj": self.decoder.width}, self.tower.width * self._shuffle**2
        )
        positions = torch.arange(side * side, device=weights.device)

        def encode(crops: list[Tensor]) -> list[Tensor]:
            count = len(crops)
            patches = group_cells(normalise(torch.stack(crops)), self.tower.patch).flatten(0, 2)
            features = tower(patches, positions.repeat(count), (side * side,) * count)
            cells = group_cells(features.view(count, side, side, -1), self._shuffle)
            return list(project(cells.flatten(0, 2)).chunk(count))

        return encode, Decoder(self.decoder, weights.under("model.text_model"), weights)
