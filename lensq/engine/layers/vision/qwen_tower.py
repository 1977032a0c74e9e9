"""The tower of the Qwen-VL line: a whole image of any shape, with 2-D RoPE, merged 2x2."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lensq.engine.layers.rope import periods
from lensq.engine.layers.vision.patches import group_cells
from lensq.engine.layers.vision.tower_layer import LayerNames, Norm, TowerConfig, TowerLayer
from lensq.engine.layers.weights import Weights
from lensq.kernels.layout import Segments
from lensq.kernels.transfers import upload

MERGE = 2  # a token stands for this many patches each way
FRAMES = 2  # the tower is made for video, and sees an image as this many frames
THETA = 10_000


@dataclass(frozen=True)
class QwenTowerConfig:
    tower: TowerConfig
    mlp: tuple[tuple[str, ...], str]  # the names of a layer's up and down matmuls
    merger: tuple[str, str, str] = ("ln_q", "mlp.0", "mlp.2")
    patch_bias: bool = False
    window: int | None = None  # in tokens, for all layers but `whole_layers`
    whole_layers: tuple[int, ...] = ()
    taps: tuple[int, ...] = ()  # layers whose outputs become further levels of the rows


class Merger:
    def __init__(
        self, config: QwenTowerConfig, weights: Weights, out: int, late_norm: bool
    ) -> None:
        """The norm is over each patch, or if `late_norm` over a token's patches together."""
        tower, (norm, first, second) = config.tower, config.merger
        self._joined = tower.width * MERGE**2
        self._normed = self._joined if late_norm else tower.width
        self._norm = Norm(weights.under(norm), self._normed, tower.eps, tower.rms_norms)
        self._first = weights.linear({first: self._joined}, self._joined, True, "gelu")
        self._second = weights.linear({second: out}, self._joined, True)

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        normed = self._norm(x.view(-1, self._normed), residual.view(-1, self._normed).clone())
        return self._second(self._first(normed.view(-1, self._joined)))


class QwenTower:
    def __init__(self, config: QwenTowerConfig, weights: Weights, out: int) -> None:
        self._config, tower = config, config.tower
        width, embedding = tower.width, weights.under("patch_embed.proj")
        convolution = embedding.take("weight", width, 3, FRAMES, tower.patch, tower.patch)
        self._embed = weights.kernels.linear(
            convolution.permute(0, 2, 3, 4, 1).flatten(1),
            embedding.take("bias", width) if config.patch_bias else None,
        )
        self._table = None
        if tower.side:
            table = weights.take("pos_embed.weight", tower.side**2, width, dtype=torch.float32)
            self._table = table.T.reshape(1, width, tower.side, tower.side)
        self._frequencies = (1 / periods(THETA, tower.head_size // 4)).to(weights.device)
        names = LayerNames(("norm1", "norm2"), ("attn.qkv",), "attn.proj", *config.mlp)
        blocks, tapped = weights.under("blocks"), weights.under("deepstack_merger_list")
        self._layers = [TowerLayer(tower, names, blocks.under(str(n))) for n in range(tower.layers)]
        self._merger = Merger(config, weights.under("merger"), out, late_norm=False)
        self._taps = {
            layer: Merger(config, tapped.under(str(n)), out, late_norm=True)
            for n, layer in enumerate(config.taps)
        }

    def __call__(self, crops: list[Tensor]) -> list[Tensor]:
        """From normalised images to each one's rows [tokens, levels * out], row by row."""
        grids = [group_cells(crop, self._config.tower.patch) for crop in crops]
        order, window_lengths = self._windows(grids)
        device = grids[0].device
        order = upload(order, device)

        def arranged(per_patch: list[Tensor]) -> Tensor:
            """A token's patches side by side, and the tokens window by window."""
            tokens = torch.cat([group_cells(grid, MERGE).flatten(0, 1) for grid in per_patch])
            return tokens[order].view(-1, per_patch[0].shape[-1])

        x = self._embed(arranged(grids).repeat(1, FRAMES))
        if self._table is None:
            residual = torch.zeros_like(x, dtype=torch.float32)
        else:
            residual = arranged([_resampled(self._table, grid) for grid in grids])
        positions = arranged([_coordinates(grid) for grid in grids])
        angles = (positions[:, :, None] * self._frequencies).flatten(1)
        rotation = angles.cos(), angles.sin()
        whole = Segments.of(tuple(len(grid) * grid.shape[1] for grid in grids), device)
        windows, levels, by_row = Segments.of(window_lengths, device), [], order.argsort()
        del grids, angles  # the layers need the room
        for n, layer in enumerate(self._layers):
            x = layer(x, residual, whole if n in self._config.whole_layers else windows, rotation)
            if n in self._taps:
                levels.append(self._taps[n](x, residual)[by_row])
        rows = torch.cat([self._merger(x, residual)[by_row], *levels], dim=1)
        return list(rows.split([length // MERGE**2 for length in whole.lengths]))

    def _windows(self, grids: list[Tensor]) -> tuple[Tensor, tuple[int, ...]]:
        """All tokens in order of window, and each window's patches. Edge windows are smaller."""
        numbers, first = [], 0
        for grid in grids:
            rows, columns = (side // MERGE for side in grid.shape[:2])
            size = self._config.window or max(rows, columns)
            down, across = torch.arange(rows) // size, torch.arange(columns) // size
            numbers.append((first + down[:, None] * (across[-1] + 1) + across).flatten())
            first = int(numbers[-1][-1]) + 1
        joined = torch.cat(numbers)
        return joined.argsort(stable=True), tuple((joined.bincount() * MERGE**2).tolist())


def _coordinates(grid: Tensor) -> Tensor:
    """[rows, columns, 2]: each patch's row and column."""
    sides = (torch.arange(side, device=grid.device) for side in grid.shape[:2])
    return torch.stack(torch.meshgrid(*sides, indexing="ij"), dim=-1)


def _resampled(table: Tensor, grid: Tensor) -> Tensor:
    stretched: Tensor = F.interpolate(table, grid.shape[:2], mode="bilinear", align_corners=True)
    return stretched[0].permute(1, 2, 0)
