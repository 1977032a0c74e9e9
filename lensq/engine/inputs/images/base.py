"""What prompt building needs to know of a model family. None of it loads torch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from PIL import Image

from lensq.engine.request import ImagePart, Pixels, RequestError


@dataclass(frozen=True)
class Crop:
    """Pixels that are encoded on their own, into `length` consecutive prompt positions."""

    pixels: Pixels
    length: int
    columns: int | None = None  # of its grid of tokens, where positions follow that grid

    @classmethod
    def blank(cls, width: int, height: int, length: int, columns: int | None = None) -> Self:
        return cls(np.zeros((height, width, 3), np.uint8), length, columns)


@dataclass(frozen=True)
class ProcessedImage:
    """An image in a prompt: `text` holds the family's placeholder once for each crop, in order."""

    text: str
    crops: list[Crop]


class ImageProcessor(ABC):
    """Made from a `Checkpoint`, reading its configs and no weights."""

    text_config: Any  # transformers' config of the decoder
    marker: str  # what stands for an image in the chat template's output
    placeholder: str  # the control token whose positions take the encoder's rows
    joiner: str | None = None  # if the template takes one string a turn: what goes between parts
    end_tokens: tuple[str, ...] = ()  # that end a turn, whatever the checkpoint's configs say
    takes_max_pixels = False

    @abstractmethod
    def preprocess(self, part: ImagePart) -> ProcessedImage:
        """Resize and cut an image exactly as the reference does, or raise `RequestError`."""

    @abstractmethod
    def largest_crop(self) -> Crop:
        """A blank crop that costs the encoder as much memory as any."""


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
