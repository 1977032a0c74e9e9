"""SmolVLM and SmolVLM2 see square tiles, and then an overview."""

import math

import numpy as np
from PIL import Image

from lensq.engine.checkpoint import Checkpoint
from lensq.engine.inputs.images.base import Crop, ImageProcessor, ProcessedImage, cut
from lensq.engine.inputs.resizing import resize
from lensq.engine.request import ImagePart, ModelError

EDGE = "<fake_token_around_image>"
LONGEST_EDGE = 4096


class Processor(ImageProcessor):
    marker = placeholder = "<image>"

    def __init__(self, checkpoint: Checkpoint) -> None:
        config, settings = checkpoint.config, checkpoint.image_settings
        self.text_config, vision = config.text_config, config.vision_config
        self._tile: int = settings["max_image_size"]["longest_edge"]
        self._longest_edge: int = min(settings["size"]["longest_edge"], LONGEST_EDGE)
        self._splits: bool = settings.get("do_image_splitting", True)
        self._resample = Image.Resampling(settings.get("resample", Image.Resampling.LANCZOS))
        self._length = (vision.image_size // vision.patch_size // config.scale_factor) ** 2
        if self._tile != vision.image_size:
            raise ModelError(f"{checkpoint.name} must resize images to tiles of its tower's size")

    def preprocess(self, part: ImagePart) -> ProcessedImage:
        tile = self._tile
        edge = tile if part.detail == "low" else self._longest_edge
        image = resize(part.image, _fit(part.image.size, edge), self._resample)
        text, crops = "", []
        if self._splits and max(image.size) > tile:
            image = image.resize(_stretch(image.size, tile), self._resample)
            for row, band in enumerate(cut(image, image.width // tile, image.height // tile), 1):
                for column, pixels in enumerate(band, 1):
                    text += f"{EDGE}<row_{row}_col_{column}>{self.placeholder}"
                    crops.append(Crop(pixels, self._length))
                text += "\n"
            text += "\n"
        overview = Crop(np.array(resize(image, (tile, tile), self._resample)), self._length)
        return ProcessedImage(
            f"{text}{EDGE}<global-img>{self.placeholder}{EDGE}", [*crops, overview]
        )

    def largest_crop(self) -> Crop:
        return Crop.blank(self._tile, self._tile, self._length)


def _fit(size: tuple[int, int], edge: int) -> tuple[int, int]:
    """Scale the long side to `edge`, up or down, and round the short side up to even."""
    short = _short_side(size, edge)
    return _oriented(size, edge, max(1, short + short % 2))


def _stretch(size: tuple[int, int], tile: int) -> tuple[int, int]:
    """Grow the long side to whole tiles, the short side with it, and that to whole tiles too."""
    long = math.ceil(max(size) / tile) * tile
    return _oriented(size, long, max(1, math.ceil(_short_side(size, long) / tile)) * tile)


def _short_side(size: tuple[int, int], long: int) -> int:
    # Token counts follow these exact floating-point steps; integer arithmetic differs at times.
    ratio = size[0] / size[1]
    return int(long / ratio if size[0] >= size[1] else long * ratio)


def _oriented(size: tuple[int, int], long: int, short: int) -> tuple[int, int]:
    return (long, short) if size[0] >= size[1] else (short, long)
