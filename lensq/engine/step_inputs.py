"""A plan as tensors."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lensq.engine.scheduler import Plan
from lensq.kernels.blocks import BLOCK_TOKENS
from lensq.kernels.groups import find_groups, group_rows
from lensq.kernels.layout import NO_SLOT, Pages
from lensq.kernels.transfers import upload


@dataclass(frozen=True)
class StepInputs:
    token_ids: Tensor
    places: Tensor  # [tokens, 4]: RoPE's three axes, then its table
    pages: Pages

    @classmethod
    def of(cls, plan: Plan, device: torch.device, sampled: Tensor | None = None) -> Self:
        """Everything goes to the device in one copy. Pending tokens are taken from `sampled`."""
        lengths = [stretch.length for stretch in plan]
        tables = np.zeros((len(plan), max(len(s.sequence.blocks) for s in plan)), np.int32)
        token_ids, positions, gaps, sources = (list[int]() for _ in range(4))
        for table, (sequence, start, end) in zip(tables, plan, strict=True):
            table[: len(sequence.blocks)] = sequence.blocks
            token_ids += sequence.token_ids[start:end]
            positions += range(start, end)
            if sequence.pending is not None and len(token_ids) < len(positions):
                gaps.append(len(token_ids))
                sources.append(sequence.pending)
                token_ids.append(0)
        indices, offsets = np.divmod(positions, BLOCK_TOKENS)
        slots = tables[np.arange(len(plan)).repeat(lengths), indices] * BLOCK_TOKENS + offsets
        starts, contexts = [0, *accumulate(lengths)], [stretch.end for stretch in plan]
        decodes = lengths.count(1)
        groups = find_groups(tables[:decodes], contexts[:decodes])
        parts: list[Any] = [
            token_ids,
            _places(plan, positions).ravel(),
            starts,
            contexts,
            tables.ravel(),
            slots,
            gaps,
            sources,
        ]
        if groups:
            parts.append(group_rows(groups, len(plan)).ravel())
        joined = np.concatenate([np.asarray(part, np.int32) for part in parts])
        placed = upload(joined, device).split([len(part) for part in parts])
        if sampled is not None and gaps:
            placed[0][placed[6]] = sampled.index_select(0, placed[7]).int()
        pages = Pages(
            query_starts=placed[2],
            context_lengths=placed[3],
            block_tables=placed[4].view(tables.shape),
            slots=placed[5],
            decodes=decodes,
            longest_query=max(lengths),
            groups=placed[8].view(len(plan), -1) if groups else None,
        )
        return cls(placed[0], placed[1].view(-1, 4), pages)

    @classmethod
    def padding(cls, sequences: int, width: int, device: torch.device) -> Self:
        """A decode step that reads and writes no block."""

        def filled(value: int, *shape: int) -> Tensor:
            return torch.full(shape, value, dtype=torch.int32, device=device)

        pages = Pages(
            query_starts=torch.arange(sequences + 1, dtype=torch.int32, device=device),
            context_lengths=filled(0, sequences),
            block_tables=filled(0, sequences, width),
            slots=filled(NO_SLOT, sequences),
            decodes=sequences,
            longest_query=1,
        )
        return cls(filled(0, sequences), filled(0, sequences, 4), pages)

    def first(self, count: int, groups: Tensor | None) -> Self:
        """The first sequences of a decode step, in the same memory."""
        pages = Pages(
            query_starts=self.pages.query_starts[: count + 1],
            context_lengths=self.pages.context_lengths[:count],
            block_tables=self.pages.block_tables[:count],
            slots=self.pages.slots[:count],
            decodes=count,
            longest_query=1,
            groups=None if groups is None else groups[:count],
        )
        return type(self)(self.token_ids[:count], self.places[:count], pages)


def _places(plan: Plan, positions: list[int]) -> npt.NDArray[np.int32]:
    """An answer's tokens count on from the place of the prompt's last token, which is text."""
    given = [stretch.sequence.request.prompt.places for stretch in plan]
    shifts = [0 if own is None else own.item(-1, 0) + 1 - len(own) for own in given]
    lengths = [stretch.length for stretch in plan]
    places = np.empty((len(positions), 4), np.int32)
    places[:, :3] = (positions + np.repeat(shifts, lengths))[:, None]
    places[:, 3] = np.repeat([stretch.sequence.rope_table for stretch in plan], lengths)
    for (_, start, end), own, offset in zip(plan, given, accumulate([0, *lengths]), strict=False):
        if own is not None and start < len(own):
            known = own[start:end]
            places[offset : offset + len(known), :3] = known
    return places
