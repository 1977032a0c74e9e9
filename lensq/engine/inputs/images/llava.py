"""LLaVA-1.5 sees the middle of the image, as one square."""

import numpy as np
from PIL import Image

from lensq.engine.checkpoint import Checkpoint
from lensq.engine.inputs.images.base import Crop, ImageProcessor, ProcessedImage, require_ratio
from lensq.engine.inputs.resizing import resize
from lensq.engine.request import ImagePart

MAX_RATIO = 200  # the whole image is scaled before it is cropped, which for a strip takes gigabytes


class Processor(ImageProcessor):
    marker = placeholder = "<image>"

    def __init__(self, checkpoint: Checkpoint) -> None:
        config, settings = checkpoint.config, checkpoint.image_settings
        self._size: int = config.vision_config.image_size
        self.text_config = config.text_config
        self._length = (self._size // config.vision_config.patch_size) ** 2
        self._resample = Image.Resampling(settings.get("resample", Image.Resampling.BICUBIC))

    def preprocess(self, part: ImagePart) -> ProcessedImage:
        require_ratio(part.image, MAX_RATIO)
        size, short = self._size, min(part.image.size)
        width, height = (int(size * side / short) for side in part.image.size)
        left, top = (width - size) // 2, (height - size) // 2
        scaled = resize(part.image, (width, height), self._resample)
        pixels = np.array(scaled.crop((left, top, left + size, top + size)))
        return ProcessedImage(self.placeholder, [Crop(pixels, self._length)])

    def largest_crop(self) -> Crop:
        return Crop.blank(self._size, self._size, self._length)
