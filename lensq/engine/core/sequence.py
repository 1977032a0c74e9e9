"""A request inside the scheduler, and the keys under which its blocks are cached."""

import hashlib
import struct
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field

from lensq.engine.request import ImageSpan, Request
from lensq.kernels.blocks import BLOCK_TOKENS


@dataclass(eq=False, slots=True)
class Sequence:
    request: Request
    token_ids: list[int] = field(init=False)  # the prompt, then the answer so far
    computed: int = 0  # tokens whose keys and values are cached, or will be by a planned step
    ahead: int = 0  # tokens that an unread step may add: its drafts, and the one that it samples
    source: int = -1  # its place among the sequences that this step samples
    # From `ahead` and the least chance of acceptance that pays, to guesses at what follows.
    propose: Callable[[int, float], list[int]] | None = None
    cached_tokens: int | None = None  # found in the cache when it first ran
    alone: bool = False  # it was in a step that failed, so it runs with no neighbours
    rope_table: int = 0
    _keys: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.token_ids = list(self.request.prompt.token_ids)

    @property
    def length(self) -> int:
        return len(self.token_ids) + self.ahead

    @property
    def caught_up(self) -> bool:
        """Its last logits are those of its next token."""
        return self.computed == self.length

    def expect(self, drafts: int, goes_on: bool, source: int) -> None:
        """Until its step is read, count every draft as accepted."""
        self.computed += drafts
        self.ahead, self.source = drafts + goes_on, source

    def settle(self, rejected: int) -> None:
        """Its step has been read. One that was preempted meanwhile has nothing to take back."""
        if self.ahead:
            self.computed -= rejected
        self.ahead, self.source = 0, -1

    def fork(self) -> "Sequence":
        """The same tokens, with no blocks yet. It finds them in the cache."""
        other = Sequence(self.request, rope_table=self.rope_table, _keys=list(self._keys))
        other.token_ids = list(self.token_ids)
        return other

    def spans_in(self, start: int, end: int) -> tuple[ImageSpan, ...]:
        """The image spans that touch positions `start` to `end - 1`."""
        spans = self.request.prompt.spans
        if not spans or start >= spans[-1].end:
            return ()
        first = bisect_right(spans, start, key=lambda span: span.end)
        return spans[first : bisect_right(spans, end - 1, key=lambda span: span.start)]

    def switch_table(self, table: int) -> None:
        """All its keys and values are then wrong, so it must hold no block."""
        self.rope_table, self._keys = table, []

    def block_key(self, index: int) -> bytes:
        """A digest of all that a full block's keys and values depend on, and of the tenant."""
        while len(self._keys) <= index:
            start = len(self._keys) * BLOCK_TOKENS
            end = start + BLOCK_TOKENS
            parent = self._keys[-1] if start else self._root_key()
            key = hashlib.sha256(parent)
            key.update(struct.pack(f"{BLOCK_TOKENS}i", *self.token_ids[start:end]))
            for span in self.spans_in(start, end):
                key.update(span.digest + struct.pack("i", start - span.start))
            self._keys.append(key.digest())
        return self._keys[index]

    def _root_key(self) -> bytes:
        return hashlib.blake2s(f"{self.rope_table} {self.request.tenant}".encode()).digest()
