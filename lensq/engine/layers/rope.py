"""Rotary positions of the decoder: plain, M-RoPE and LongRoPE are one scheme.

A token has a place on three axes (time, row, column), which for text are equal. Each frequency
reads one axis. Where there are two tables of frequencies, a sequence's length chooses.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from lensq.engine.request import ModelError


@dataclass(frozen=True)
class RopeConfig:
    theta: float
    axes: tuple[int, ...]  # of each frequency
    tables: tuple[tuple[float, ...], ...]  # what each frequency is divided by
    scale: float = 1.0
    switch: float = math.inf  # a longer sequence has the second table, at all its positions

    @classmethod
    def of(cls, text: Any, head_size: int) -> Self:
        """From a text config of transformers."""
        rope, pairs = text.rope_parameters, head_size // 2
        kind = rope["rope_type"] if rope.get("partial_rotary_factor", 1) == 1 else "partial"
        if kind == "default":
            return cls(rope["rope_theta"], (0,) * pairs, ((1.0,) * pairs,))
        if kind != "longrope":
            raise ModelError(
                f"the decoder has {kind} RoPE; lensq supports default, mrope, longrope"
            )
        switch = text.original_max_position_embeddings
        stretch = max(1, rope.get("factor") or text.max_position_embeddings / switch)
        scale = rope.get("attention_factor") or math.sqrt(1 + math.log(stretch, switch))
        tables = (tuple(rope["short_factor"]), tuple(rope["long_factor"]))
        return cls(rope["rope_theta"], (0,) * pairs, tables, scale, switch)

    def table_for(self, length: int) -> int:
        return int(length > self.switch)


class Rope:
    def __init__(self, config: RopeConfig, device: torch.device) -> None:
        tables = torch.tensor(config.tables) * periods(config.theta, len(config.axes))
        self._frequencies = (1 / tables).to(device)
        self._axes = torch.tensor(config.axes, device=device)
        self._scale = config.scale

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """From [tokens, 4] (three axes, then the table) to cosines and sines [tokens, pairs]."""
        frequencies = self._frequencies.index_select(0, positions[:, 3])
        angles = positions.index_select(1, self._axes) * frequencies
        return angles.cos() * self._scale, angles.sin() * self._scale


def periods(theta: float, count: int) -> Tensor:
    """The inverses of `count` frequencies, from 1 up to nearly `theta`."""
    return theta ** (torch.arange(count) / count)
