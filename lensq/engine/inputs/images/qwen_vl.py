"""The Qwen-VL line sees one crop, near the size of the image itself."""

import math
from typing import Any

import numpy as np
from PIL import Image

from lensq.engine.checkpoint import Checkpoint
from lensq.engine.inputs.images.base import Crop, ImageProcessor, ProcessedImage, require_ratio
from lensq.engine.inputs.resizing import resize
from lensq.engine.request import ImagePart, RequestError

MAX_RATIO = 200
LOW_TOKENS = 256


class Processor(ImageProcessor):
    marker = placeholder = "<|image_pad|>"
    end_tokens = ("<|im_end|>", "<|endoftext|>")
    takes_max_pixels = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        config, settings = checkpoint.config, checkpoint.image_settings
        self.text_config, vision = config.text_config, config.vision_config
        self._unit = vision.patch_size * vision.spatial_merge_size  # a token's side in pixels
        self._least = _area(settings, "min_pixels", "shortest_edge") or 4 * 28**2
        self._most = _area(settings, "max_pixels", "longest_edge") or 1280 * 28**2
        self._most = checkpoint.max_pixels or self._most
        self._resample = Image.Resampling(settings.get("resample", Image.Resampling.BICUBIC))

    def preprocess(self, part: ImagePart) -> ProcessedImage:
        require_ratio(part.image, MAX_RATIO)
        most = part.max_pixels or self._most
        if part.detail == "low":
            most = min(most, self._most, LOW_TOKENS * self._unit**2)
        columns, rows = self._grid(part.image.size, min(self._least, most), most)
        size = columns * self._unit, rows * self._unit
        if most > self._most and math.prod(size) > self._most:  # memory is reserved for no more
            message = f"max_pixels is {most}, but this worker's limit is {self._most}"
            raise RequestError("image_too_large", message)
        pixels = np.array(resize(part.image, size, self._resample))
        return ProcessedImage(self.placeholder, [Crop(pixels, rows * columns, columns)])

    def largest_crop(self) -> Crop:
        # Rounding can overshoot: by a row and a column when enlarging, or on the thinnest strips.
        tokens = max(self._most, 2 * min(self._least, self._most)) // self._unit**2
        side = math.ceil(math.sqrt(max(tokens, MAX_RATIO)))
        return Crop.blank(side * self._unit, side * self._unit, side * side, side)

    def _grid(self, size: tuple[int, int], least: int, most: int) -> list[int]:
        """Columns and rows of tokens: the nearest to `size` with an area between the bounds."""
        unit, area = self._unit, math.prod(size)
        nearest = [round(side / unit) for side in size]
        if math.prod(nearest) * unit**2 > most:
            return [max(1, math.floor(side / math.sqrt(area / most) / unit)) for side in size]
        if math.prod(nearest) * unit**2 < least:
            return [math.ceil(side * math.sqrt(least / area) / unit) for side in size]
        return nearest


def _area(settings: dict[str, Any], name: str, edge: str) -> int | None:
    """It is stored in one of three ways. Those called edges are areas too."""
    size = settings.get("size") or {}
    return next((int(x) for x in (settings.get(name), size.get(name), size.get(edge)) if x), None)
