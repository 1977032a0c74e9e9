"""Which blocks each sequence holds, and which of them other sequences may find."""

from array import array
from dataclasses import dataclass

from lensq.engine.core.block_pool import BlockPool
from lensq.engine.core.sequence import Sequence
from lensq.kernels.blocks import BLOCK_TOKENS, blocks_for


@dataclass(slots=True)
class _Holding:
    blocks: "array[int]"  # replaced when it grows, so a plan can refer to it without a copy
    published: int  # how many of them


class KVCacheManager:
    """The scheduler speaks to it in tokens, and knows nothing of blocks."""

    def __init__(self, blocks: int) -> None:
        self.pool = BlockPool(blocks)
        self._holdings: dict[Sequence, _Holding] = {}

    @property
    def capacity(self) -> int:
        """The longest sequence that an empty cache holds."""
        return self.pool.size * BLOCK_TOKENS

    @property
    def usage(self) -> float:
        return 1 - self.pool.free / self.pool.size

    def admit(self, sequence: Sequence) -> int | None:
        """Make room for all its known tokens, and return how many of them are cached already.

        None if there is no room. The last token is never a hit, since its logits are needed.
        """
        cached = []
        for index in range((len(sequence.token_ids) - 1) // BLOCK_TOKENS):
            if (block := self.pool.find(sequence.block_key(index))) is None:
                break
            cached.append(block)
        blocks = self.pool.take(cached, blocks_for(len(sequence.token_ids)) - len(cached))
        if blocks is None:
            return None
        self._holdings[sequence] = _Holding(array("i", blocks), len(cached))
        return len(cached) * BLOCK_TOKENS

    def allocate(self, sequence: Sequence, end: int) -> int | None:
        """Make room for its tokens up to `end`, or return None.

        Returns where the chunk ends. A cache that cannot resume at `end` may name an earlier place.
        """
        holding = self._holdings[sequence]
        if end > len(holding.blocks) * BLOCK_TOKENS:
            if not (fresh := self.pool.take([], blocks_for(end) - len(holding.blocks))):
                return None
            holding.blocks = holding.blocks + array("i", fresh)
        return end

    def commit(self, sequence: Sequence) -> None:
        """Publish the full blocks of its confirmed tokens, and so never a draft or a pending token.

        This happens when they are planned, so sequences that arrive together share them. That is
        sound because each layer stores a whole step's keys before it attends.
        """
        holding = self._holdings[sequence]
        full = min(sequence.computed, len(sequence.token_ids)) // BLOCK_TOKENS
        while holding.published < full:
            index = holding.published
            self.pool.publish(holding.blocks[index], sequence.block_key(index))
            holding.published += 1

    def block_table(self, sequence: Sequence) -> "array[int]":
        return self._holdings[sequence].blocks

    def free(self, sequence: Sequence) -> None:
        self.pool.release(self._holdings.pop(sequence).blocks.tolist())

    def forget(self) -> None:
        """Empty the prefix cache."""
        self.pool.forget()
