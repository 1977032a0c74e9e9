"""MiniCPM-Llama3-V 2.5 sees an overview, and then slices."""

import math
from typing import cast

import numpy as np
from PIL import Image
from transformers import Idefics2VisionConfig, LlamaConfig

from lensq.engine.checkpoint import Checkpoint
from lensq.engine.inputs.images.base import Crop, ImageProcessor, ProcessedImage, cut, require_ratio
from lensq.engine.inputs.resizing import resize
from lensq.engine.request import ImagePart, ModelError

MAX_RATIO = 1000  # a thinner crop is still one patch high, so its patches grow without bound


class Processor(ImageProcessor):
    marker = "(<image>./</image>)"
    placeholder = "<unk>"
    joiner = "\n"
    end_tokens = ("<|eot_id|>",)

    def __init__(self, checkpoint: Checkpoint) -> None:
        stored = checkpoint.read("config.json")
        if (version := str(stored.get("version"))) != "2.5":
            raise ModelError(f"{checkpoint.name} is MiniCPM-V {version}; lensq supports 2.5")
        self.text_config, settings = checkpoint.config_as(LlamaConfig), checkpoint.image_settings
        self._patch = cast(int, Idefics2VisionConfig(**stored["vision_config"]).patch_size)
        self._length: int = stored["query_num"]
        self._scale: int = settings["scale_resolution"]
        self._slices: int = settings["max_slice_nums"] if stored.get("slice_mode", True) else 1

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
        return Crop.blank(2 * width, height, self._length)

    def _fit(self, width: int, height: int) -> tuple[int, int]:
        """About the area of the scale squared, in the same ratio and in whole patches."""
        ratio, patch = width / height, self._patch
        height = int(self._scale / math.sqrt(ratio))
        width = int(height * ratio)
        return max(round(width / patch), 1) * patch, max(round(height / patch), 1) * patch

    def _grid(self, wanted: int, ratio: float) -> tuple[int, int]:
        """The columns and rows, about `wanted` in all, that are nearest the image's ratio."""
        totals = range(max(2, wanted - 1), min(self._slices, wanted + 1) + 1)
        grids = [(n, total // n) for total in totals for n in range(1, total + 1) if total % n == 0]
        return min(grids, key=lambda grid: abs(math.log(ratio) - math.log(grid[0] / grid[1])))
