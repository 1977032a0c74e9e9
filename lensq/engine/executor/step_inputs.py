"""A plan as tensors."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lensq.engine.core.scheduler import SchedulerOutput
from lensq.kernels.blocks import BLOCK_TOKENS
from lensq.kernels.layout import NO_SLOT, AttentionMetadata
from lensq.kernels.shared_prefixes import find_shared_prefixes, prefix_table
from lensq.kernels.transfers import upload


@dataclass(frozen=True)
class StepInputs:
    token_ids: Tensor
    positions: Tensor  # [tokens, 4]: RoPE's three axes, then its table
    metadata: AttentionMetadata

    @classmethod
    def of(cls, plan: SchedulerOutput, device: torch.device, sampled: Tensor | None = None) -> Self:
        """Everything goes to the device in one copy. Pending tokens are taken from `sampled`."""
        lengths = [scheduled.length for scheduled in plan]
        tables = np.zeros((len(plan), max(len(s.sequence.blocks) for s in plan)), np.int32)
        token_ids, token_indices, gaps, sources = (list[int]() for _ in range(4))
        for table, (sequence, start, end) in zip(tables, plan, strict=True):
            table[: len(sequence.blocks)] = sequence.blocks
            token_ids += sequence.token_ids[start:end]
            token_indices += range(start, end)
            if sequence.pending is not None and len(token_ids) < len(token_indices):
                gaps.append(len(token_ids))
                sources.append(sequence.pending)
                token_ids.append(0)
        indices, offsets = np.divmod(token_indices, BLOCK_TOKENS)
        slots = tables[np.arange(len(plan)).repeat(lengths), indices] * BLOCK_TOKENS + offsets
        starts, contexts = [0, *accumulate(lengths)], [scheduled.end for scheduled in plan]
        decodes = lengths.count(1)
        shared_prefixes = find_shared_prefixes(tables[:decodes], contexts[:decodes])
        parts: list[Any] = [
            token_ids,
            _positions_of(plan, token_indices).ravel(),
            starts,
            contexts,
            tables.ravel(),
            slots,
            gaps,
            sources,
        ]
        if shared_prefixes:
            parts.append(prefix_table(shared_prefixes, len(plan)).ravel())
        joined = np.concatenate([np.asarray(part, np.int32) for part in parts])
        placed = upload(joined, device).split([len(part) for part in parts])
        if sampled is not None and gaps:
            placed[0][placed[6]] = sampled.index_select(0, placed[7]).int()
        metadata = AttentionMetadata(
            query_starts=placed[2],
            context_lengths=placed[3],
            block_tables=placed[4].view(tables.shape),
            slots=placed[5],
            decodes=decodes,
            longest_query=max(lengths),
            shared_prefixes=placed[8].view(len(plan), -1) if shared_prefixes else None,
        )
        return cls(placed[0], placed[1].view(-1, 4), metadata)

    @classmethod
    def padding(cls, sequences: int, width: int, device: torch.device) -> Self:
        """A decode step that reads and writes no block."""

        def filled(value: int, *shape: int) -> Tensor:
            return torch.full(shape, value, dtype=torch.int32, device=device)

        metadata = AttentionMetadata(
            query_starts=torch.arange(sequences + 1, dtype=torch.int32, device=device),
            context_lengths=filled(0, sequences),
            block_tables=filled(0, sequences, width),
            slots=filled(NO_SLOT, sequences),
            decodes=sequences,
            longest_query=1,
        )
        return cls(filled(0, sequences), filled(0, sequences, 4), metadata)

    def first(self, count: int, shared_prefixes: Tensor | None) -> Self:
        """The first sequences of a decode step, in the same memory."""
        metadata = AttentionMetadata(
            query_starts=self.metadata.query_starts[: count + 1],
            context_lengths=self.metadata.context_lengths[:count],
            block_tables=self.metadata.block_tables[:count],
            slots=self.metadata.slots[:count],
            decodes=count,
            longest_query=1,
            shared_prefixes=None if shared_prefixes is None else shared_prefixes[:count],
        )
        return type(self)(self.token_ids[:count], self.positions[:count], metadata)


def _positions_of(plan: SchedulerOutput, token_indices: list[int]) -> npt.NDArray[np.int32]:
    """An answer's tokens count on from the place of the prompt's last token, which is text."""
    given = [scheduled.sequence.request.prompt.positions for scheduled in plan]
    shifts = [0 if own is None else own.item(-1, 0) + 1 - len(own) for own in given]
    lengths = [scheduled.length for scheduled in plan]
    positions = np.empty((len(token_indices), 4), np.int32)
    positions[:, :3] = (token_indices + np.repeat(shifts, lengths))[:, None]
    positions[:, 3] = np.repeat([scheduled.sequence.rope_table for scheduled in plan], lengths)
    for (_, start, end), own, offset in zip(plan, given, accumulate([0, *lengths]), strict=False):
        if own is not None and start < len(own):
            known = own[start:end]
            positions[offset : offset + len(known), :3] = known
    return positions
