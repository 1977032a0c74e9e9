"""From 8-bit pixels on the device to rows of patches."""

import torch
from torch import Tensor

from lensq.engine.layers.weights import Weights


class Normaliser:
    def __init__(self, weights: Weights, mean: list[float], std: list[float]) -> None:
        self._mean, self._std = (torch.tensor(x, device=weights.device) for x in (mean, std))
        self._dtype = weights.dtype

    def __call__(self, pixels: Tensor) -> Tensor:
        """[..., 3] from 0 to 255, to the model's range and dtype."""
        return (pixels / 255).sub_(self._mean).div_(self._std).to(self._dtype)


def group_cells(grids: Tensor, side: int) -> Tensor:
    """Join each `side` x `side` cell of [..., rows, columns, channels], in row-major order.

    As in a convolution, what is left over at the bottom and the right is dropped.
    """
    *lead, rows, columns, channels = grids.shape
    rows, columns = rows // side, columns // side
    whole = grids[..., : rows * side, : columns * side, :]
    cells = whole.reshape(*lead, rows, side, columns, side * channels).transpose(-3, -2)
    return cells.reshape(*lead, rows, columns, side * side * channels)
