"""AWQ's GEMM format: 4-bit weights, with a scale and a zero for each group of inputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

# Where in a word each of eight consecutive output columns lies.
SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)


@dataclass(frozen=True)
class AwqWeight:
    words: Tensor  # int32 [inputs, outputs / 8]
    zeros: Tensor  # int32 [groups, outputs / 8]
    scales: Tensor  # float16 [groups, outputs], whatever the model's dtype

    @property
    def group_size(self) -> int:
        return len(self.words) // len(self.scales)

    def unpacked(self) -> Tensor:
        """Float32 [inputs, outputs]."""
        groups = _nibbles(self.words).view(len(self.scales), self.group_size, -1)
        return ((groups - _nibbles(self.zeros)[:, None]) * self.scales.float()[:, None]).flatten(
            0, 1
        )


def _nibbles(words: Tensor) -> Tensor:
    return torch.stack([words >> shift & 15 for shift in SHIFTS], dim=-1).flatten(1)
