"""One cross-attention layer, from any number of patches to a fixed number of rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lensq.engine.layers.rope import periods
from lensq.engine.layers.vision.tower_layer import Norm
from lensq.engine.layers.weights import Weights

HEAD_SIZE = 128
THETA = 10_000


class Resampler:
    def __init__(self, weights: Weights, rows: int, inputs: int, width: int) -> None:
        self._widen = weights.linear({"kv_proj": width}, inputs)
        self._norm = Norm(weights.under("ln_kv"), width)
        matrices = weights.take("attn.in_proj_weight", 3 * width, width).chunk(3)
        biases = weights.take("attn.in_proj_bias", 3 * width).chunk(3)
        to_queries, self._keys, self._values = (
            weights.kernels.linear(matrix.clone(), bias)
            for matrix, bias in zip(matrices, biases, strict=True)
        )
        queries = Norm(weights.under("ln_q"), width)(weights.take("query", rows, width))
        self._queries = _heads(to_queries(queries))
        self._out = weights.linear({"attn.out_proj": width}, width, True)
        self._last_norm = Norm(weights.under("ln_post"), width)
        self._project = weights.kernels.linear(weights.take("proj", width, width).T.contiguous())
        self._frequencies = (1 / periods(THETA, width // 4)).to(weights.device)

    def __call__(self, features: Tensor, grids: list[tuple[int, int]]) -> list[Tensor]:
        """`features` holds each crop's patches row by row; `grids` are their rows and columns."""
        x = self._norm(self._widen(features))
        positions = torch.cat([self._positions_of(*grid) for grid in grids])
        lengths = [rows * columns for rows, columns in grids]
        keys, values = self._keys((x + positions).to(x.dtype)), self._values(x)
        attended = [
            F.scaled_dot_product_attention(self._queries, _heads(k), _heads(v))[0].transpose(0, 1)
            for k, v in zip(keys.split(lengths), values.split(lengths), strict=True)
        ]
        rows = self._project(
            self._last_norm(self._out(torch.cat(attended).flatten(1).contiguous()))
        )
        return list(rows.chunk(len(grids)))

    def _positions_of(self, rows: int, columns: int) -> Tensor:
        """Sines and cosines of each patch's column, and then of its row."""
        patch = torch.arange(rows * columns, device=self._frequencies.device)[:, None]
        angles = [place * self._frequencies for place in (patch % columns, patch // columns)]
        return torch.cat([wave for x in angles for wave in (x.sin(), x.cos())], dim=1)


def _heads(x: Tensor) -> Tensor:
    return x.view(1, len(x), -1, HEAD_SIZE).transpose(1, 2)
