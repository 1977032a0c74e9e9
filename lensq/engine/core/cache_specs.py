"""What a layer keeps between steps. Each layer declares its own."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from lensq.kernels.blocks import cache_shape


@dataclass(frozen=True)
class FullKV:
    """A key and a value for every token of the sequence."""

    kv_heads: int
    head_size: int

    def shape(self, blocks: int) -> tuple[int, ...]:
        return cache_shape(blocks, self.kv_heads, self.head_size)


def block_values(specs: Iterable[FullKV]) -> int:
    """How many numbers one block holds over all layers."""
    return sum(math.prod(spec.shape(1)) for spec in specs)
