"""MiniCPM-Llama3-V 2.5: an overview and slices, each resampled to a fixed number of rows."""

import math

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import Idefics2VisionConfig, LlamaConfig

from lensq.engine.checkpoint import Checkpoint
from lensq.engine.inputs.resizing import resize
from lensq.engine.layers.decoder import Decoder, DecoderConfig
from lensq.engine.layers.vision.patches import Normaliser, group_cells
from lensq.engine.layers.vision.resampler import Resampler
from lensq.engine.layers.vision.tower_layer import TowerConfig
from lensq.engine.layers.vision.towers import SiglipTower
from lensq.engine.layers.weights import Weights
from lensq.engine.models.family import (
    Crop,
    Encoder,
    Family,
    ProcessedImage,
    blank,
    cut,
    require_ratio,
)
from lensq.engine.request import ImagePart, ModelError
from lensq.kernels.transfers import upload

MAX_RATIO = 1000  # a thinner crop is still one patch high, so its patches grow without bound


class MiniCPMV(Family):
    marker = "(<image>./</image>)"
    placeholder = "<unk>"
    joiner = "\n"
    end_tokens = ("<|eot_id|>",)

    def __init__(self, checkpoint: Checkpoint) -> None:
        stored = checkpoint.read("config.json")
        if (version := str(stored.get("version"))) != "2.5":
            raise ModelError(f"{checkpoint.name} is MiniCPM-V {version}; lensq supports 2.5")
        config, settings = checkpoint.config_as(LlamaConfig), checkpoint.image_settings
        self.decoder = DecoderConfig.of(config, config.tie_word_embeddings)
        self.tower = TowerConfig.of(Idefics2VisionConfig(**stored["vision_config"]))
        self._length: int = stored["query_num"]
        self._scale: int = settings["scale_resolution"]
        self._slices: int = settings["max_slice_nums"] if stored.get("slice_mode", True) else 1
        self._mean, self._std = settings["norm_mean"], settings["norm_std"]

    def preprocess(self, part: ImagePart) -> ProcessedImage:
        image, text = part.image, f"<image>{self.placeholder}</image>"
        require_ratio(image, MAX_RATIO)
        overview = resize(image, self._fit(*image.size), Image.Resampling.BICUBIC)
        crops = [Crop(np.array(overview), self._length)]
        wanted = min(math.ceil(image.width * image.height / self._scale**2), self._slices)
        if wanted == 1 or part.detail == "low":
            return ProcessedImage(text, crops)
        columns, rows = self._grid(wanted, image.width / image.height)
        width, height = self._fit(round(image.width / columns), round(image.height / rows))
        refined = resize(image, (width * columns, height * rows), Image.Resampling.BICUBIC)
        crops += [Crop(x, self._length) for band in cut(refined, columns, rows) for x in band]
        slices = "\n".join([text * columns] * rows)
        return ProcessedImage(f"{text}<slice>{slices}</slice>", crops)

    def largest_crop(self) -> Crop:
        """Rounding a side to whole patches can make it half as long again."""
        width, height = self._fit(self._scale, self._scale)
        return Crop(blank(2 * width, height), self._length)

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

    def _fit(self, width: int, height: int) -> tuple[int, int]:
        """About the area of the scale squared, in the same ratio and in whole patches."""
        ratio, patch = width / height, self.tower.patch
        height = int(self._scale / math.sqrt(ratio))
        width = int(height * ratio)
        return max(round(width / patch), 1) * patch, max(round(height / patch), 1) * patch

    def _grid(self, wanted: int, ratio: float) -> tuple[int, int]:
        """The columns and rows, about `wanted` in all, that are nearest the image's ratio."""
        totals = range(max(2, wanted - 1), min(self._slices, wanted + 1) + 1)
        grids = [(n, total // n) for total in totals for n in range(1, total + 1) if total % n == 0]
        return min(grids, key=lambda grid: abs(math.log(ratio) - math.log(grid[0] / grid[1])))


def _strip_positions(patches: int, side: int) -> Tensor:
    """The tower sees a crop as one row of patches, spread over the first row of its table.

    The model was run with these float32 steps, which differ from integer arithmetic at boundaries.
    """
    fractions = torch.arange(0, 1 - 1e-6, float(1 / torch.tensor(patches)))
    return torch.bucketize(fractions, torch.arange(1 / side, 1, 1 / side), right=True)
