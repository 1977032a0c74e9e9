"""Phi-3-vision and Phi-3.5-vision see the image padded to whole tiles."""

import math
from itertools import count

import numpy as np
from PIL import Image
from transformers import Phi3Config

from lensq.engine.checkpoint import Checkpoint
from lensq.engine.inputs.images.base import Crop, ImageProcessor, ProcessedImage, require_ratio
from lensq.engine.request import ImagePart

TILE = 336
CELLS = 12  # tokens along a tile's side


class Processor(ImageProcessor):
    marker = placeholder = "<|image|>"
    joiner = "\n"
    end_tokens = ("<|end|>",)

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.text_config = checkpoint.config_as(Phi3Config)
        self._crops: int = checkpoint.image_settings["num_crops"]

    def preprocess(self, part: ImagePart) -> ProcessedImage:
        crops = 1 if part.detail == "low" else self._crops
        require_ratio(part.image, TILE * crops - 1)
        # Pillow rounds after each direction, so a portrait must really be turned to match.
        tall = part.image.height > part.image.width
        image = part.image.transpose(Image.Transpose.TRANSPOSE) if tall else part.image
        ratio = image.width / image.height
        across = next(n for n in count(1) if n * math.ceil(n / ratio) > crops) - 1
        height = int(across * TILE / ratio)
        scaled = image.resize((across * TILE, height), Image.Resampling.BILINEAR)
        spare = -height % TILE
        padding = ((spare // 2, spare - spare // 2), (0, 0), (0, 0))
        pixels = np.pad(np.asarray(scaled), padding, constant_values=255)
        pixels = pixels.swapaxes(0, 1).copy() if tall else pixels
        crop = Crop(pixels, _length(pixels.shape[1] // TILE, pixels.shape[0] // TILE))
        # The reference tokenizes the text after an image afresh, start token and all.
        return ProcessedImage(f"{self.placeholder}<s>", [crop])

    def largest_crop(self) -> Crop:
        return Crop.blank(TILE, TILE * self._crops, _length(1, self._crops))


def _length(across: int, down: int) -> int:
    """The tokens of that many tiles: their lines, a divider, and the overview's lines."""
    return CELLS * down * (CELLS * across + 1) + 1 + CELLS * (CELLS + 1)
