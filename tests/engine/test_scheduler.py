"""The scheduler and the block pool against a model of what each KV slot holds."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from lensq.engine.core.block_pool import BlockPool
from lensq.engine.core.scheduler import Scheduler
from lensq.engine.core.sequence import Sequence
from lensq.engine.request import ImageSpan, Prompt, Request

IMAGE = -1


def sequence_of(parts, tenant="", bulk=False):
    """A part is (name, length). A name in bytes is an image."""
    token_ids, spans = [], []
    for name, length in parts:
        if isinstance(name, bytes):
            spans.append(ImageSpan(len(token_ids), length, np.zeros(0, np.uint8), name * 32))
        token_ids += [IMAGE if isinstance(name, bytes) else name] * length
    return Sequence(Request("", Prompt(token_ids, tuple(spans)), tenant=tenant, bulk=bulk))


def history(sequence):
    """For each position, a hash of everything that its keys and values may depend on."""
    inputs = [*sequence.token_ids, 7][: sequence.length]
    for span in sequence.request.prompt.spans:
        inputs[span.start : span.end] = [(span.digest, row) for row in range(span.length)]
    hashes = [hash(sequence.request.tenant)]
    for item in inputs:
        hashes.append(hash((hashes[-1], item)))
    return hashes[1:]


class Simulation:
    def __init__(self, blocks, step_tokens, step_sequences, overlap):
        self.scheduler = Scheduler(BlockPool(blocks), step_tokens, step_sequences, 0.4 * overlap)
        self.overlap, self.unread = overlap, []
        self.limits = step_tokens, step_sequences
        self.slots = {}
        self.open = {}  # each sequence's final length

    def add(self, sequence, answer):
        if len(sequence.token_ids) + answer <= 16 * self.scheduler.pool.size:
            self.open[sequence] = len(sequence.token_ids) + answer
            self.scheduler.add(sequence)

    def remove(self, sequence):
        del self.open[sequence]
        self.scheduler.remove(sequence)

    def step(self, fails=False):
        plan = self.scheduler.plan()
        assert plan or self.unread or not self.open, "a step with work pending makes progress"
        assert sum(scheduled.length for scheduled in plan) <= self.limits[0]
        assert len(plan) <= self.limits[1]
        assert len(plan) <= 1 or not any(scheduled.sequence.alone for scheduled in plan)
        for scheduled in plan:
            assert scheduled.length > 0
            for position, value in list(enumerate(history(scheduled.sequence)))[
                scheduled.start : scheduled.end
            ]:
                self.slots[self.slot(scheduled.sequence, position)] = "garbage" if fails else value
        if fails:
            self.collect()
            self.scheduler.undo(plan)
            return
        for scheduled in plan:
            read = [self.slots[self.slot(scheduled.sequence, n)] for n in range(scheduled.end)]
            assert read == history(scheduled.sequence)[: scheduled.end]
        self.collect()
        self.unread = [x.sequence for x in plan if x.sequence in self.open and x.sequence.caught_up]
        for row, sequence in enumerate(self.unread):
            # Bulk rows stand for those that wait for each token, as labels do.
            goes_on = sequence.length + 1 < self.open[sequence] and not sequence.request.bulk
            sequence.pending = row if goes_on else None
        if not self.overlap:
            self.collect()

    def collect(self):
        while self.unread:
            if (sequence := self.unread.pop()) in self.open:
                sequence.pending = None
                sequence.token_ids.append(7)
                if len(sequence.token_ids) == self.open[sequence]:
                    self.remove(sequence)

    def slot(self, sequence, position):
        return sequence.blocks[position // 16], position % 16

    def held(self):
        return {block for sequence in self.open for block in sequence.blocks}


parts = st.lists(
    st.tuples(st.sampled_from([7, 8, b"a", b"b"]), st.sampled_from([1, 5, 16, 21, 32])),
    min_size=1,
    max_size=3,
)
events = st.one_of(
    st.tuples(st.just("add"), parts, st.sampled_from("xy"), st.booleans(), st.integers(1, 40)),
    st.tuples(st.just("add"), parts, st.just("x"), st.booleans(), st.integers(1, 40)),
    st.tuples(st.just("steps"), st.integers(1, 12)),
    st.tuples(st.just("cancel"), st.integers(0, 20)),
    st.tuples(st.just("steps"), st.integers(1, 3), st.sampled_from([False] * 4 + [True])),
)


@settings(max_examples=300)
@given(
    st.integers(1, 12),
    st.integers(1, 70),
    st.integers(1, 6),
    st.booleans(),
    st.lists(events, min_size=8, max_size=40),
)
def test_every_sequence_ends_reads_only_its_own_history_and_leaks_no_block(
    blocks, step_tokens, step_sequences, overlap, script
):
    simulation = Simulation(blocks, step_tokens, step_sequences, overlap)
    pool = simulation.scheduler.pool
    for kind, *details in script:
        if kind == "add":
            simulation.add(sequence_of(*details[:3]), details[3])
        elif kind == "steps":
            for _ in range(details[0]):
                simulation.step(*details[1:])
        elif simulation.open:
            simulation.remove(list(simulation.open)[details[0] % len(simulation.open)])
        assert pool.free == blocks - len(simulation.held())
    # The oldest sequence gains a token on every second step, so this many are enough.
    for _ in range(2 * sum(simulation.open.values())):
        if simulation.open:
            simulation.step()
    assert not simulation.open
    assert sorted(pool.take([], blocks)) == list(range(blocks))


def test_sequences_that_arrive_together_compute_a_shared_prefix_once():
    scheduler = Scheduler(BlockPool(20), step_tokens=500, step_sequences=8)
    for question in (1, 2, 3):
        scheduler.add(sequence_of([(b"a", 64), (question, 5)]))
    assert [scheduled.length for scheduled in scheduler.plan()] == [5, 5, 69]


def test_single_jobs_overtake_bulk_rows_three_at_a_time_but_not_one_that_was_preempted():
    scheduler = Scheduler(BlockPool(20), step_tokens=500, step_sequences=1)
    scheduler.add(sequence_of([(1, 5)], "P", bulk=True))
    scheduler.plan()
    for name in "BBBssssssss":
        scheduler.add(sequence_of([(1, 5)], name, bulk=name == "B"))
    scheduler.preempt_youngest()
    order = ""
    while plan := scheduler.plan():
        order += plan[0].sequence.request.tenant
        scheduler.remove(plan[0].sequence)
    assert order == "PsssBsssBssB"


def test_admission_waits_for_a_share_of_the_seats():
    scheduler = Scheduler(BlockPool(20), step_tokens=500, step_sequences=4, admit_share=0.5)
    for n in range(8):
        scheduler.add(sequence_of([(n, 5)]))
    sizes = []
    for _ in range(4):
        sizes.append(len(plan := scheduler.plan()))
        for scheduled in plan:
            scheduled.sequence.token_ids.append(7)
        scheduler.remove(plan[0].sequence)
    assert sizes == [4, 3, 4, 3]


def test_tenants_share_no_block():
    scheduler = Scheduler(BlockPool(20), step_tokens=500, step_sequences=8)
    for tenant in "xy":
        scheduler.add(sequence_of([(b"a", 64), (1, 5)], tenant))
    assert [scheduled.length for scheduled in scheduler.plan()] == [69, 69]


def test_the_least_recently_used_tail_is_evicted_first():
    pool = BlockPool(3)
    for keys in ([b"old head", b"old tail"], [b"new"]):
        blocks = pool.take([], len(keys))
        for block, key in zip(blocks, keys, strict=True):
            pool.publish(block, key)
        pool.release(blocks)
    pool.take([], 1)
    assert [pool.find(key) for key in (b"old head", b"old tail", b"new")] == [0, None, 2]
