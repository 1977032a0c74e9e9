"""Decide what each step computes.

There are no phases: in order of admission, each sequence's computed tokens catch up with its known
tokens, under a token budget. The oldest sequence can always take room from the younger ones, so
every sequence that fits the cache by itself ends.
"""

from collections import deque
from collections.abc import Iterator
from itertools import chain

from lensq.engine.core.cache_manager import KVCacheManager
from lensq.engine.core.plan import PENDING, SHORT_CHUNK, ScheduledSequence
from lensq.engine.core.sequence import Sequence

OVERTAKES = 3  # so bulk rows get at least one admission in four
GROW_STEPS = 200  # after memory ran out, steps double again at this interval
FEWEST_TOKENS = 16  # that steps shrink to

SchedulerOutput = dict[Sequence, ScheduledSequence]  # its values are the plan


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
        self,
        cache: KVCacheManager,
        step_tokens: int,
        step_sequences: int,
        admit_share: float = 0,
        step_cost: int = 0,
    ) -> None:
        """Admission waits until `admit_share` of the seats are free, so most steps only decode.

        `step_cost` is what a step costs before its first token, in tokens. At 0, no draft pays.
        """
        self.cache, self._admit_share, self._step_cost = cache, admit_share, step_cost
        self.preemptions = 0
        self._step_tokens, self._step_sequences = self._most = step_tokens, step_sequences
        self._steps = 0  # since they last shrank
        self._waiting = WaitingQueue()
        self._running: list[Sequence] = []

    def add(self, sequence: Sequence, first: bool = False) -> None:
        self._waiting.add(sequence, first)

    def remove(self, sequence: Sequence) -> None:
        """Drop a sequence that ended or was cancelled."""
        if sequence in self._running:
            self._running.remove(sequence)
            self._release(sequence)
        else:
            self._waiting.remove(sequence)

    def plan(self) -> SchedulerOutput:
        """Plan a step, and count it as done but for its drafts. If it then fails, call `undo`."""
        self._steps += 1
        if self._steps % GROW_STEPS == 0:
            self._step_tokens = min(2 * self._step_tokens, self._most[0])
            self._step_sequences = min(2 * self._step_sequences, self._most[1])
        lengths: dict[Sequence, int] = {}
        budget, seat = self._step_tokens, 0
        admits = len(self._running) <= (1 - self._admit_share) * self._step_sequences
        while budget and (seat < len(self._running) or (admits and self._admit(budget))):
            sequence, seat = self._running[seat], seat + 1
            start, length = sequence.computed, sequence.length
            if start == length:  # what it does next depends on a step that is still running
                continue
            if (end := self._make_room(sequence, min(length, start + budget))) is None:
                break
            if end > start:
                sequence.computed, lengths[sequence] = end, end - start
                budget -= end - start
                self.cache.commit(sequence)
        drafts = self._drafts_for(lengths, self._step_tokens - budget)
        return {
            sequence: self._snapshot(sequence, lengths[sequence], drafts.get(sequence, []))
            for sequence in sorted(lengths, key=lengths.__getitem__)
        }

    def undo(self, plan: SchedulerOutput) -> None:
        """After a failed step, run its sequences singly."""
        self._start_over()
        for sequence in plan:
            sequence.alone = True

    def shrink(self, plan: SchedulerOutput) -> bool:
        """After a step that ran out of memory, take half as much. False if it was the least."""
        tokens = sum(scheduled.length for scheduled in plan.values())
        if len(plan) == 1 and tokens <= FEWEST_TOKENS:
            return False
        self._start_over()
        self._step_tokens, self._steps = max(tokens // 2, FEWEST_TOKENS), 0
        self._step_sequences = max(len(plan) // 2, 1)
        return True

    def preempt_youngest(self) -> None:
        """Take back its part of the cache. It keeps its tokens, and is the next to be admitted."""
        sequence = self._running.pop()
        self._release(sequence)
        self._waiting.add(sequence, first=True)
        self.preemptions += 1

    def _start_over(self) -> None:
        """Trust nothing that a failed step may have written."""
        while self._running:
            self.preempt_youngest()
        self.cache.forget()

    def _admit(self, budget: int) -> bool:
        """Start the first waiting sequence, if there is room for all its known tokens."""
        sequence = self._waiting.peek()
        if sequence is None or len(self._running) == self._step_sequences:
            return False
        if self._running and (sequence.alone or self._running[0].alone):
            return False
        if (cached := self.cache.admit(sequence)) is None:
            return False
        # Where admission is grouped, a prompt that spills over would cost one more mixed step.
        crowded = self._admit_share and budget < self._step_tokens / 2
        if crowded and sequence.length - cached > budget:
            self.cache.free(sequence)
            return False
        sequence.computed = cached
        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached
        self._running.append(self._waiting.pop())
        return True

    def _make_room(self, sequence: Sequence, end: int) -> int | None:
        """Where its chunk ends. None if it had to give way itself."""
        while (reached := self.cache.allocate(sequence, end)) is None:
            gives_way = sequence is self._running[-1]
            self.preempt_youngest()
            if gives_way:
                break
        return reached

    def _drafts_for(self, lengths: dict[Sequence, int], tokens: int) -> dict[Sequence, list[int]]:
        """Drafts take only room that is left over, and never preempt.

        An accepted draft saves a token and its share of a step's cost, and a rejected one wastes a
        token. So the fuller the step, the likelier a draft must be.
        """
        drafts: dict[Sequence, list[int]] = {}
        room = min(self._step_tokens, 2 * self._step_sequences) - tokens
        for sequence, length in lengths.items() if self._step_cost else ():
            if room > 0 and sequence.propose and length <= SHORT_CHUNK and sequence.caught_up:
                own = sequence.propose(sequence.ahead, tokens / (tokens + self._step_cost))[:room]
                if own and (end := self.cache.allocate(sequence, sequence.computed + len(own))):
                    drafts[sequence] = own[: end - sequence.computed]
                    room -= len(own)
        return drafts

    def _snapshot(self, sequence: Sequence, length: int, drafts: list[int]) -> ScheduledSequence:
        start, end, request = sequence.computed - length, sequence.computed, sequence.request
        return ScheduledSequence(
            start,
            [PENDING] if sequence.ahead else sequence.token_ids[start:end],
            drafts,
            sequence.source,
            self.cache.block_table(sequence),
            sequence.rope_table,
            request.prompt.positions,
            sequence.spans_in(start, end),
            request.tenant,
        )

    def _release(self, sequence: Sequence) -> None:
        self.cache.free(sequence)
        sequence.settle(rejected=0)
        sequence.computed = 0
