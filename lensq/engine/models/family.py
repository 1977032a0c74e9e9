"""What the engine needs to know of a model family."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image
from torch import Tensor

from lensq.engine.layers.decoder import Decoder, DecoderConfig
from lensq.engine.layers.vision.tower_layer import TowerConfig
from lensq.engine.layers.weights import Weights
from lensq.engine.request import ImagePart, Pixels, RequestError

# From crops (8-bit, [height, width, 3], on the device) to each one's rows [length, levels * width].
# A crop's rows must not depend on the others in the list.
Encoder = Callable[[list[Tensor]], list[Tensor]]


@dataclass(frozen=True)
class Crop:
    """Pixels that are encoded on their own, into `length` consecutive prompt positions."""

    pixels: Pixels
    length: int
    columns: int | None = None  # of its grid of tokens, where positions follow that grid


@dataclass(frozen=True)
class ProcessedImage:
    """An image in a prompt: `text` holds the family's placeholder once for each crop, in order."""

    text: str
    crops: list[Crop]


class Family(ABC):
    """Made from a `Checkpoint`, reading its configs and no weights."""

    marker: str  # what stands for an image in the chat template's output
    placeholder: str  # the control token whose positions take the encoder's rows
    decoder: DecoderConfig
    tower: TowerConfig
    joiner: str | None = None  # if the template takes one string a turn: what goes between parts
    end_tokens: tuple[str, ...] = ()  # that end a turn, whatever the checkpoint's configs say
    takes_max_pixels = False
    overflows_float16 = False

    @abstractmethod
    def preprocess(self, part: ImagePart) -> ProcessedImage:
        """Resize and cut an image exactly as the reference does, or raise `RequestError`."""

    @abstractmethod
    def largest_crop(self) -> Crop:
        """A blank crop that costs the encoder as much memory as any."""

    @abstractmethod
    def load(self, weights: Weights) -> tuple[Encoder, Decoder]: ...


def blank(width: int, height: int) -> Pixels:
    return np.zeros((height, width, 3), np.uint8)


def cut(image: Image.Image, columns: int, rows: int) -> list[list[Pixels]]:
    bands = np.split(np.asarray(image), rows)
    return [[cell.copy() for cell in np.split(band, columns, axis=1)] for band in bands]


def require_ratio(image: Image.Image, limit: int) -> None:
    if max(image.size) > limit * min(image.size):
        raise RequestError(
            "unsupported_image",
            f"the image is {image.width}x{image.height}; "
            f"this model takes sides in a ratio of up to {limit} to 1",
        )
