"""MiniCPM-Llama3-V 2.5: a SigLIP tower, whose output is resampled to a fixed number of rows."""

import torch
from torch import Tensor
from transformers import Idefics2VisionConfig

from lensq.engine.checkpoint import Checkpoint
from lensq.engine.layers.decoder import Decoder, DecoderConfig
from lensq.engine.layers.vision.patches import Normaliser, group_cells
from lensq.engine.layers.vision.resampler import Resampler
from lensq.engine.layers.vision.tower_layer import TowerConfig
from lensq.engine.layers.vision.towers import SiglipTower
from lensq.engine.layers.weights import Weights
from lensq.engine.models.family import Encoder, Family
from lensq.kernels.transfers import upload


class MiniCPMV(Family):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        stored, settings = checkpoint.read("config.json"), checkpoint.image_settings
        config = self.image_processor.text_config
        self.decoder = DecoderConfig.of(config, config.tie_word_embeddings)
        self.tower = TowerConfig.of(Idefics2VisionConfig(**stored["vision_config"]))
        self._length: int = stored["query_num"]
        self._mean, self._std = settings["norm_mean"], settings["norm_std"]

    def load(self, weights: Weights) -> tuple[Encoder, Decoder]:
        normalise = Normaliser(weights, self._mean, self._std)
        tower, language = SiglipTower(self.tower, weights.under("vpm")), weights.under("llm")
        resample = Resampler(
            weights.under("resampler"), self._length, self.tower.width, self.decoder.width
        )

        def encode(crops: list[Tensor]) -> list[Tensor]:
            grids = [group_cells(normalise(crop), self.tower.patch) for crop in crops]
            patches = [grid.flatten(0, 1) for grid in grids]
            lengths = tuple(map(len, patches))
            positions = torch.cat([_strip_positions(n, self.tower.side) for n in lengths])
            features = tower(torch.cat(patches), upload(positions, weights.device), lengths)
            return resample(features, [(len(grid), grid.shape[1]) for grid in grids])

        return encode, Decoder(self.decoder, language.under("model"), language)


def _strip_positions(patches: int, side: int) -> Tensor:
    """The tower sees a crop as one row of patches, spread over the first row of its table.

    The model was run with these float32 steps, which differ from integer arithmetic at boundaries.
    """
    fractions = torch.arange(0, 1 - 1e-6, float(1 / torch.tensor(patches)))
    return torch.bucketize(fractions, torch.arange(1 / side, 1, 1 / side), right=True)
