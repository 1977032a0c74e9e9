"""What bends a row's logits before a token is chosen: penalties, a bias and a mask."""

from array import array
from collections import Counter
from collections.abc import Collection
from copy import copy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lensq.engine.request import Sampling
from lensq.kernels.transfers import upload


class TokenSet:
    """Tokens whose probabilities are wanted as one sum."""

    def __init__(self, token_ids: frozenset[int]) -> None:
        self.token_ids = token_ids
        self.indices = torch.tensor(sorted(token_ids), dtype=torch.int64)


@dataclass(frozen=True)
class LogitsControls:
    allowed: bytes | None = None  # as from `TokenMask.allowed`
    penalized: Collection[int] = ()  # tokens that the repetition penalty applies to
    shifts: dict[int, float] | None = None  # added to those tokens' logits
    probes: Collection[int] = ()  # tokens whose log-probabilities are wanted
    probe_set: TokenSet | None = None

    @property
    def changes_logits(self) -> bool:
        return bool(self.allowed or self.penalized or self.shifts)


class Penalties:
    """As OpenAI defines its two and the bias, and as transformers does the repetition penalty."""

    def __init__(self, sampling: Sampling, prompt: list[int]) -> None:
        self.shifts = dict(sampling.logit_bias)
        # An array goes to the device without a Python loop. A repeat in it does no harm.
        self.penalized = array(
            "i", set(prompt if sampling.repetition_penalty not in (None, 1) else ())
        )
        self._sampling = sampling
        self._counts = Counter[int]()

    def count(self, token_id: int) -> None:
        self._counts[token_id] += 1
        first = self._counts[token_id] == 1
        if cost := self._sampling.frequency_penalty + first * self._sampling.presence_penalty:
            self.shifts[token_id] = self.shifts.get(token_id, 0) - cost
        if self.penalized:
            self.penalized.append(token_id)

    def after(self, token_id: int) -> "Penalties":
        """A copy that has counted one more token."""
        other = copy(self)
        other.shifts, other.penalized = self.shifts.copy(), self.penalized[:]
        other._counts = self._counts.copy()
        other.count(token_id)
        return other


def process_logits(
    scores: Tensor, settings: list[Sampling], controls: list[LogitsControls]
) -> None:
    """Change `scores` in place. Each kind of change is one operation over all rows."""
    device = scores.device
    if any(x.penalized for x in controls):
        rows, tokens = indices_of([x.penalized for x in controls], device)
        factor = upload([s.repetition_penalty or 1 for s in settings], device, scores.dtype)[rows]
        old = scores[rows, tokens]
        scores[rows, tokens] = torch.where(old > 0, old / factor, old * factor)
    if any(shifts := [x.shifts or {} for x in controls]):
        amounts = upload([x for row in shifts for x in row.values()], device, scores.dtype)
        scores[indices_of(shifts, device)] += amounts
    if mask := next((x.allowed for x in controls if x.allowed), None):
        free = b"\xff" * len(mask)
        joined = bytearray().join(x.allowed or free for x in controls)
        packed = upload(torch.frombuffer(joined, dtype=torch.uint8), device).int()
        barred = upload(_BARRED, device).index_select(0, packed).view(len(controls), -1)
        scores += barred[:, : scores.shape[1]]


def indices_of(
    tokens: list[Collection[int]] | list[dict[int, float]], device: torch.device
) -> tuple[Tensor, Tensor]:
    """The row and the column of each of each row's tokens."""
    rows = np.arange(len(tokens)).repeat([len(own) for own in tokens])
    columns = b"".join(own if isinstance(own, array) else array("i", own) for own in tokens)
    placed = upload(np.stack([rows, np.frombuffer(columns, np.int32)], dtype=np.int32), device)
    return placed[0], placed[1]


# For each byte of a mask, what to add to the logits of its eight tokens.
_BARRED = (torch.arange(256)[:, None] >> torch.arange(8) & 1).float().log()
