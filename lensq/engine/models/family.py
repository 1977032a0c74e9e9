"""What the engine needs to know of a model family."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import cast

from torch import Tensor

from lensq.engine.checkpoint import Checkpoint
from lensq.engine.layers.decoder import Decoder, DecoderConfig
from lensq.engine.layers.vision.tower_layer import TowerConfig
from lensq.engine.layers.weights import Weights
from lensq.engine.registry import image_processor_of, instantiate

# From crops (8-bit, [height, width, 3], on the device) to each one's rows [length, levels * width].
# A crop's rows must not depend on the others in the list.
Encoder = Callable[[list[Tensor]], list[Tensor]]


class Family(ABC):
    """Made from a `Checkpoint`, reading its configs and no weights."""

    decoder: DecoderConfig
    tower: TowerConfig
    overflows_float16 = False

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.image_processor = image_processor_of(checkpoint)

    @abstractmethod
    def load(self, weights: Weights) -> tuple[Encoder, Decoder]: ...


def family_of(checkpoint: Checkpoint) -> Family:
    return cast(Family, instantiate(checkpoint, "lensq.engine.models"))
