"""Phi-3-vision and Phi-3.5-vision: CLIP tiles stitched into one map, then an overview."""

from dataclasses import replace
from itertools import count, takewhile

import torch
import torch.nn.functional as F
from torch import Tensor

from lensq.engine.checkpoint import Checkpoint
from lensq.engine.inputs.images.phi3_vision import TILE
from lensq.engine.layers.decoder import Decoder, DecoderConfig
from lensq.engine.layers.vision.patches import Normaliser, group_cells
from lensq.engine.layers.vision.tower_layer import TowerConfig
from lensq.engine.layers.vision.towers import ClipTower
from lensq.engine.layers.weights import Weights
from lensq.engine.models.family import Encoder, Family

CLIP_L = TowerConfig(1024, 4096, 24, 16, patch=14, activation="quick_gelu", eps=1e-5, side=24)


class Phi3Vision(Family):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config, settings = self.image_processor.text_config, checkpoint.image_settings
        checkpoint.require("tile order", config.embd_layer.get("hd_transform_order"), "sub_glb")
        self.decoder = DecoderConfig.of(config, config.tie_word_embeddings, stored_joined=True)
        width = config.img_processor["image_dim_out"]
        self.tower = replace(CLIP_L, width=width, heads=width // CLIP_L.head_size)
        self._mean, self._std = settings["image_mean"], settings["image_std"]

    def load(self, weights: Weights) -> tuple[Encoder, Decoder]:
        normalise = Normaliser(weights, self._mean, self._std)
        own = weights.under("model.vision_embed_tokens")
        own.skip("wte.")
        clip = own.under("img_processor.vision_model")
        tower = ClipTower(self._tower_in(clip), clip)
        joined, width = 4 * self.tower.width, self.decoder.width
        row_end = own.take("sub_GN", 1, 1, 1, joined)[0]
        divider = own.take("glb_GN", 1, 1, joined)[0]
        first = own.linear({"img_projection.0": width}, joined, True, "gelu")
        second = own.linear({"img_projection.2": width}, width, True)

        def lines(grid: Tensor) -> Tensor:
            return torch.cat([grid, row_end.expand(len(grid), 1, -1)], dim=1).flatten(0, 1)

        def stitched(cells: Tensor, columns: int) -> Tensor:
            """From the overview's cells and then each tile's, to the order of the prompt."""
            grid = cells[1:].unflatten(0, (-1, columns)).transpose(1, 2).flatten(2, 3).flatten(0, 1)
            return torch.cat([lines(grid), divider, lines(cells[0])])

        def encode(crops: list[Tensor]) -> list[Tensor]:
            tiles = [normalise(_tiles(crop)) for crop in crops]
            cells = group_cells(tower(torch.cat(tiles)), 2).split([len(x) for x in tiles])
            rows = [
                stitched(x, crop.shape[1] // TILE) for x, crop in zip(cells, crops, strict=True)
            ]
            return list(second(first(torch.cat(rows))).split([len(x) for x in rows]))

        return encode, Decoder(self.decoder, weights.under("model"), weights)

    def _tower_in(self, clip: Weights) -> TowerConfig:
        """The config gives only the tower's width. Any but CLIP-L's is sized by its tensors."""
        if self.tower == CLIP_L:
            return CLIP_L
        shapes = (clip.shape(f"encoder.layers.{n}.mlp.fc1.bias") for n in count())
        inners = list(takewhile(bool, shapes))
        return replace(self.tower, layers=len(inners), inner=inners[0][0]) if inners else self.tower


def _tiles(crop: Tensor) -> Tensor:
    """The overview, then the tiles. The overview is torch's bicubic, unrounded and unclamped."""
    pixels = crop.float()
    overview = F.interpolate(pixels.permute(2, 0, 1)[None], (TILE, TILE), mode="bicubic")
    return torch.cat(
        [overview.permute(0, 2, 3, 1), group_cells(pixels, TILE).view(-1, TILE, TILE, 3)]
    )
