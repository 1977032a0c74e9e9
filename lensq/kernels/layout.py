"""How the tokens of many sequences or tiles lie in one flat tensor."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor

from lensq.kernels.transfers import upload

NO_SLOT = -1


@dataclass(frozen=True)
class AttentionMetadata:
    """Where one step's sequences are, in the flat tokens and in the KV cache.

    The tensors are contiguous int32. A sequence's queries are the last tokens of its context.
    A padding sequence has one query, a context of 0 and `NO_SLOT`.
    """

    query_starts: Tensor  # [sequences + 1]
    context_lengths: Tensor  # [sequences], this step's tokens included
    block_tables: Tensor  # [sequences, width]; entries past a context are valid but arbitrary
    slots: Tensor  # [tokens]: block * BLOCK_TOKENS + offset, or NO_SLOT
    decodes: int  # this many sequences come first and have one query each; the rest may have more
    longest_query: int
    # Decodes that share a prefix, as `group_rows` lists them. Kernels are free to ignore it.
    shared_prefixes: Tensor | None = None

    def as_decodes(self) -> Self:
        """For attention from each sequence's last query alone."""
        count = len(self.context_lengths)
        starts = torch.arange(count + 1, dtype=torch.int32, device=self.slots.device)
        return replace(self, query_starts=starts, decodes=count, longest_query=1)


@dataclass(frozen=True)
class Segments:
    """Runs of tower tokens, each of which attends to all of itself and to nothing else."""

    lengths: tuple[int, ...]
    starts: Tensor  # [segments + 1] int32

    @classmethod
    def of(cls, lengths: tuple[int, ...], device: torch.device) -> Self:
        return cls(lengths, upload([0, *accumulate(lengths)], device, torch.int32))
