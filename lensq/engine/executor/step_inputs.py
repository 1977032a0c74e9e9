"""A plan as tensors.

Attention works on rows. A long chunk is one row. Each token of a short chunk, and each draft, is a
row of its own with its sequence's block table. So a step with drafts or forced tokens looks like
any other step of decodes, and replays the same graphs.
"""

from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from lensq.engine.core.plan import PENDING, Plan
from lensq.kernels.blocks import BLOCK_TOKENS
from lensq.kernels.layout import NO_SLOT, AttentionMetadata
from lensq.kernels.shared_prefixes import Integers, find_shared_prefixes, prefix_table
from lensq.kernels.transfers import upload


class Feedback(NamedTuple):
    """What a step tells the next one without the host, for each sequence that it sampled."""

    token_ids: Tensor  # the token that follows the accepted drafts
    rejected: Tensor | None = None  # how many drafts; None where the step had none
    most_drafts: int = 0


@dataclass(frozen=True)
class StepInputs:
    token_ids: Tensor
    positions: Tensor  # [tokens, 4]: RoPE's three axes, then its table
    metadata: AttentionMetadata

    @classmethod
    def of(
        cls, plan: Plan, short: int, device: torch.device, feedback: Feedback | None = None
    ) -> tuple[Self, list[int]]:
        """The first `short` sequences get a row for each token. Everything goes up in one copy.

        Also returns the row of each sequence's last known token. Those of its drafts follow it.
        """
        starts, known, drafts, sources, block_tables, *_ = zip(*plan, strict=True)
        drafted = np.array([len(own) for own in drafts])
        lengths = drafted + [len(own) for own in known]
        ends, owners = lengths.cumsum(), np.arange(len(plan)).repeat(lengths)  # owners: by token
        indices = np.arange(ends[-1]) + (starts - ends + lengths)[owners]
        decodes = int(ends[short - 1]) if short else 0
        query_starts = np.concatenate([np.arange(decodes + 1), ends[short:]])
        last = query_starts[1:] - 1
        width = max(map(len, block_tables)) * block_tables[0].itemsize
        padded = b"".join([table.tobytes().ljust(width, b"\0") for table in block_tables])
        tables = np.frombuffer(padded, np.int32).reshape(len(plan), -1)
        slots = tables[owners, indices // BLOCK_TOKENS] * BLOCK_TOKENS + indices % BLOCK_TOKENS
        tables, contexts = tables[owners[last]], indices[last] + 1
        least_contexts = contexts[:decodes] - (feedback.most_drafts if feedback else 0)
        shared_prefixes = find_shared_prefixes(tables[:decodes], least_contexts.tolist())
        placed = _upload_all(
            device,
            token_ids=np.fromiter(chain(*map(list.__add__, known, drafts)), np.int32),
            positions=_positions_of(plan, indices, owners, ends - lengths),
            query_starts=query_starts,
            contexts=contexts,
            tables=tables,
            slots=slots,
            sources=np.array(sources)[owners[:decodes]],
            shared_prefixes=prefix_table(shared_prefixes, len(last) if shared_prefixes else 0),
        )
        metadata = AttentionMetadata(
            query_starts=placed["query_starts"],
            context_lengths=placed["contexts"],
            block_tables=placed["tables"],
            slots=placed["slots"],
            decodes=decodes,
            longest_query=int(lengths[short:].max(initial=1)),
            shared_prefixes=placed["shared_prefixes"] if shared_prefixes else None,
        )
        inputs = cls(placed["token_ids"], placed["positions"], metadata)
        if feedback and max(sources) >= 0:
            inputs._follow(feedback, placed["sources"])
        return inputs, [*(ends - 1 - drafted)[:short].tolist(), *range(decodes, len(last))]

    def _follow(self, feedback: Feedback, sources: Tensor) -> None:
        """Fill in the pending tokens, and move rows back past the drafts that were rejected."""
        count, metadata = len(sources), self.metadata
        token_ids = self.token_ids[:count]
        token_ids.copy_(torch.where(token_ids == PENDING, feedback.token_ids[sources], token_ids))
        if feedback.rejected is not None:
            back = (feedback.rejected[sources] * (sources >= 0)).int()
            self.positions[:count, :3].sub_(back[:, None])
            indices = metadata.context_lengths[:count].sub_(back)[:, None].long() - 1
            blocks = metadata.block_tables[:count].gather(1, indices // BLOCK_TOKENS)
            metadata.slots[:count] = (blocks * BLOCK_TOKENS + indices % BLOCK_TOKENS).flatten()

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


def _upload_all(device: torch.device, **parts: np.ndarray) -> dict[str, Tensor]:
    joined = np.concatenate([part.ravel() for part in parts.values()], dtype=np.int32)
    placed = upload(joined, device).split([part.size for part in parts.values()])
    return {name: x.view(part.shape) for (name, part), x in zip(parts.items(), placed, strict=True)}


def _positions_of(
    plan: Plan, indices: np.ndarray, owners: np.ndarray, offsets: np.ndarray
) -> Integers:
    """An answer's tokens count on from the place of the prompt's last token, which is text."""
    given = [scheduled.positions for scheduled in plan]
    shifts = np.array([0 if own is None else own.item(-1, 0) + 1 - len(own) for own in given])
    positions = np.empty((len(indices), 4), np.int32)
    positions[:, :3] = (indices + shifts[owners])[:, None]
    positions[:, 3] = np.array([scheduled.rope_table for scheduled in plan])[owners]
    for scheduled, own, offset in zip(plan, given, offsets.tolist(), strict=True):
        if own is not None and scheduled.start < len(own):
            known = own[scheduled.start : scheduled.start + scheduled.length]
            positions[offset : offset + len(known), :3] = known
    return positions
