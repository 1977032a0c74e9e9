"""What the engine needs to know of a model family."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from lensq.engine.models.decoder import Decoder, DecoderConfig
from lensq.engine.models.siglip import TowerConfig
from lensq.engine.models.weights import Weights
from lensq.engine.request import ImagePart, Pixels

# From views (8-bit, [height, width, 3], on the device) to each one's rows [length, width].
# A view's rows must not depend on the others in the list.
Encoder = Callable[[list[Tensor]], list[Tensor]]


@dataclass(frozen=True)
class View:
    """Pixels that are encoded on their own, into `length` consecutive prompt positions."""

    pixels: Pixels
    length: int


@dataclass(frozen=True)
class Layout:
    """An image in a prompt: `text` holds the family's placeholder once for each view, in order."""

    text: str
    views: list[View]


class Family(Protocol):
    """Built from a `Checkpoint`, reading its configs and no weights."""

    marker: str  # what the chat template writes for an image
    placeholder: str  # the control token whose positions take the encoder's rows
    decoder: DecoderConfig
    tower: TowerConfig

    def lay_out(self, part: ImagePart) -> Layout:
        """Resize and cut an image exactly as the family's reference processor does."""

    def largest_view(self) -> View:
        """A blank view that costs the encoder the most memory."""

    def load(self, weights: Weights) -> tuple[Encoder, Decoder]: ...
