"""A step's plan as plain data. It stays true while the sequences that it came from move on."""

from array import array
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from lensq.engine.request import ImageSpan

PENDING = -1  # stands for a token that is still on the device
SHORT_CHUNK = 8  # tokens; only so short a chunk has drafts


class ScheduledSequence(NamedTuple):
    """Tokens of one sequence, from position `start`, to be computed in one step."""

    start: int  # if its token is pending: as if the step before accepts every draft
    token_ids: list[int]
    drafts: list[int]  # guesses at the tokens after them
    source: int  # for a pending token: its place among the sequences that the step before sampled
    block_table: "array[int]"
    rope_table: int
    positions: npt.NDArray[np.int32] | None  # the prompt's
    spans: tuple[ImageSpan, ...]  # those that the tokens touch
    tenant: str

    @property
    def length(self) -> int:
        return len(self.token_ids) + len(self.drafts)


Plan = list[ScheduledSequence]  # fewest known tokens first, so that decodes lead
