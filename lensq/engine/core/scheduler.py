"""Decide what each step computes.

There are no phases: in order of admission, each sequence's computed tokens catch up with its known
tokens, under a token budget. The oldest sequence can always take blocks from the younger ones, so
every sequence that fits the pool by itself ends.
"""

from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from lensq.engine.core.block_pool import BlockPool
from lensq.engine.core.sequence import Sequence
from lensq.kernels.blocks import BLOCK_TOKENS, blocks_for

OVERTAKES = 3  # so bulk rows get at least one admission in four
GROW_STEPS = 200  # after memory ran out, steps double again at this interval


class ScheduledSequence(NamedTuple):
    """Positions `start` to `end - 1` of a sequence, to be computed in one step."""

    sequence: Sequence
    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start


SchedulerOutput = list[ScheduledSequence]  # shortest first, so that decodes lead


class WaitingQueue:
    """The waiting sequences. Those that have run before lead, then single jobs, then bulk rows."""

    def __init__(self) -> None:
        self._resuming, self._single, self._bulk = (deque[Sequence]() for _ in range(3))
        self._overtaken = 0  # single jobs admitted since a waiting bulk row last was

    def __iter__(self) -> Iterator[Sequence]:
        return chain(self._resuming, self._single, self._bulk)

    def add(self, sequence: Sequence, first: bool) -> None:
        if first:
            self._resuming.appendleft(sequence)
        else:
            (self._bulk if sequence.request.bulk else self._single).append(sequence)

    def remove(self, sequence: Sequence) -> None:
        own = self._bulk if sequence.request.bulk else self._single
        (self._resuming if sequence in self._resuming else own).remove(sequence)

    def peek(self) -> Sequence | None:
        return lane[0] if (lane := self._lane()) else None

    def pop(self) -> Sequence:
        if (lane := self._lane()) is not self._resuming:
            self._overtaken = self._overtaken + 1 if lane is self._single and self._bulk else 0
        return lane.popleft()

    def _lane(self) -> deque[Sequence]:
        bulk_is_due = self._bulk and self._overtaken >= OVERTAKES
        return self._resuming or (self._bulk if bulk_is_due else self._single or self._bulk)


class Scheduler:
    def __init__(
        self, pool: BlockPool, step_tokens: int, step_sequences: int, admit_share: float = 0
    ) -> None:
        """Admission waits until `admit_share` of the seats are free, so most steps only decode."""
        self.pool, self._admit_share = pool, admit_share
        self.preemptions = 0
        self._step_tokens, self._step_sequences = self._most = step_tokens, step_sequences
        self._steps = 0  # since they last shrank
        self._waiting = WaitingQueue()
        self._running: list[Sequence] = []

    def add(self, sequence: Sequence, first: bool = False) -> None:
        self._waiting.add(sequence, first)

    def remove(self, sequence: Sequence) -> None:
        """Drop a sequence that ended or was cancelled."""
        (self._running if sequence.blocks else self._waiting).remove(sequence)
        self._release(sequence)

    def plan(self) -> SchedulerOutput:
        """Plan a step, and count it as done. If it then fails, call `undo`.

        Blocks are published as soon as they are planned, so sequences that arrive together share
        them. That is sound because each layer stores a whole step's keys before it attends.
        """
        self._steps += 1
        if self._steps % GROW_STEPS == 0:
            self._step_tokens = min(2 * self._step_tokens, self._most[0])
            self._step_sequences = min(2 * self._step_sequences, self._most[1])
        plan: SchedulerOutput = []
        budget, seat = self._step_tokens, 0
        admits = len(self._running) <= (1 - self._admit_share) * self._step_sequences
        while budget and (seat < len(self._running) or (admits and self._admit())):
            sequence, seat = self._running[seat], seat + 1
            if sequence.caught_up:  # what it does next depends on a step that is still running
                continue
            if not self._make_room(sequence):
                break
            plan.append(self._advance(sequence, budget))
            budget -= plan[-1].length
        return sorted(plan, key=lambda scheduled: scheduled.length)

    def undo(self, plan: SchedulerOutput) -> None:
        """After a failed step, run its sequences singly."""
        self._start_over()
        for scheduled in plan:
            scheduled.sequence.alone = True

    def shrink(self, plan: SchedulerOutput) -> bool:
        """After a step that ran out of memory, take half as much. False if it was the least."""
        tokens = sum(scheduled.length for scheduled in plan)
        if len(plan) == 1 and tokens <= BLOCK_TOKENS:
            return False
        self._start_over()
        self._step_tokens, self._steps = max(tokens // 2, BLOCK_TOKENS), 0
        self._step_sequences = max(len(plan) // 2, 1)
        return True

    def preempt_youngest(self) -> None:
        """Take back its blocks. It keeps its tokens, and is the next to be admitted."""
        sequence = self._running.pop()
        self._release(sequence)
        self._waiting.add(sequence, first=True)
        self.preemptions += 1

    def _start_over(self) -> None:
        """Trust nothing that a failed step may have written."""
        while self._running:
            self.preempt_youngest()
        self.pool.forget()

    def _admit(self) -> bool:
        """Start the first waiting sequence, if there are blocks for all its known tokens."""
        sequence = self._waiting.peek()
        if sequence is None or len(self._running) == self._step_sequences:
            return False
        if self._running and (sequence.alone or self._running[0].alone):
            return False
        cached = self._cached_prefix(sequence)
        blocks = self.pool.take(cached, blocks_for(sequence.length) - len(cached))
        if blocks is None:
            return False
        sequence.blocks, sequence.computed = blocks, len(cached) * BLOCK_TOKENS
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self._running.append(self._waiting.pop())
        return True

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        """The last token is always computed, since the next one comes from its logits."""
        cached = []
        for index in range((len(sequence.token_ids) - 1) // BLOCK_TOKENS):
            block = self.pool.find(sequence.block_key(index))
            if block is None:
                break
            cached.append(block)
        return cached

    def _make_room(self, sequence: Sequence) -> bool:
        """Hold blocks for all its known tokens. False if it had to give way itself."""
        while missing := blocks_for(sequence.length) - len(sequence.blocks):
            if fresh := self.pool.take([], missing):
                sequence.blocks += fresh
                break
            self.preempt_youngest()
            if not sequence.blocks:
                return False
        return True

    def _advance(self, sequence: Sequence, budget: int) -> ScheduledSequence:
        """A block that a pending token fills is published one step later, when it is known."""
        start = sequence.computed
        sequence.computed = min(sequence.length, start + budget)
        known = min(sequence.computed, len(sequence.token_ids))
        for index in range(max(start - 1, 0) // BLOCK_TOKENS, known // BLOCK_TOKENS):
            self.pool.publish(sequence.blocks[index], sequence.block_key(index))
        return ScheduledSequence(sequence, start, sequence.computed)

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0
