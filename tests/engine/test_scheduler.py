"""The scheduler and the block pool against a model of what each KV slot holds."""

import pickle
from itertools import cycle, takewhile

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from lensq.engine.core.block_pool import BlockPool
from lensq.engine.core.cache_manager import KVCacheManager
from lensq.engine.core.plan import PENDING
from lensq.engine.core.scheduler import Scheduler
from lensq.engine.core.sequence import Sequence
from lensq.engine.request import ImageSpan, Prompt, Request

IMAGE = 9


def sequence_of(parts, tenant="", bulk=False):
    """A part is (name, length). A name in bytes is an image."""
    token_ids, spans = [], []
    for name, length in parts:
        if isinstance(name, bytes):
            spans.append(ImageSpan(len(token_ids), length, np.zeros(0, np.uint8), name * 32))
        token_ids += [IMAGE if isinstance(name, bytes) else name] * length
    return Sequence(Request("", Prompt(token_ids, tuple(spans)), tenant=tenant, bulk=bulk))


def history(sequence, tokens):
    """For each position, a hash of everything that its keys and values may depend on."""
    inputs = list(tokens)
    for span in sequence.request.prompt.spans:
        if span.start < len(inputs):
            inputs[span.start : span.end] = [(span.digest, row) for row in range(span.length)]
    hashes = [hash(sequence.request.tenant)]
    for item in inputs[: len(tokens)]:
        hashes.append(hash((hashes[-1], item)))
    return hashes[1:]


class WholeImages(KVCacheManager):
    """As a model needs whose attention sees all of an image: no chunk ends inside one."""

    def allocate(self, sequence, end):
        cut = [span.start for span in sequence.spans_in(end - 1, end) if span.end > end]
        return super().allocate(sequence, max(min([end, *cut]), sequence.computed))


class Simulation:
    """The model always answers 7. Drafts are 7 or 8."""

    def __init__(self, blocks, step_tokens, step_sequences, overlap, drafts, manager):
        self.cache = manager(blocks)
        self.scheduler = Scheduler(self.cache, step_tokens, step_sequences, 0.4 * overlap, 10)
        self.overlap, self.unread, self.drafts = overlap, {}, cycle(drafts)
        self.limits = step_tokens, step_sequences
        self.slots = {}
        self.open = {}  # each sequence's final length

    def add(self, sequence, answer):
        if (final := len(sequence.token_ids) + answer) <= self.cache.capacity:
            self.open[sequence] = final
            if not sequence.request.bulk:
                sequence.propose = lambda *_: next(self.drafts)[: final - sequence.length - 1]
            self.scheduler.add(sequence)

    def remove(self, sequence):
        del self.open[sequence]
        self.scheduler.remove(sequence)

    def step(self, fails=False):
        plan = self.scheduler.plan()
        assert plan or self.unread or not self.open, "a step with work pending makes progress"
        assert sum(scheduled.length for scheduled in plan.values()) <= self.limits[0]
        assert len(plan) <= self.limits[1]
        assert len(plan) <= 1 or not any(sequence.alone for sequence in plan)
        histories = []
        for sequence, scheduled in plan.items():
            assert scheduled.token_ids
            before, own = sequence.token_ids[: scheduled.start], scheduled.token_ids
            if own == [PENDING]:
                source, drafts = [*self.unread.items()][scheduled.source]
                assert source is sequence
                before, own = [*before, *right(drafts)], [7]
            if isinstance(self.cache, WholeImages):
                assert all(x.end <= len(before + own) for x in scheduled.spans)
            hashes = history(sequence, before + own + scheduled.drafts)
            for position in range(len(before), len(hashes)):
                self.slots[slot(scheduled, position)] = "garbage" if fails else hashes[position]
            histories.append(hashes)
        self.collect()
        if fails:
            self.scheduler.undo(plan)
            return
        for scheduled, hashes in zip(plan.values(), histories, strict=True):
            assert [self.slots[slot(scheduled, n)] for n in range(len(hashes))] == hashes
        self.unread = {x: plan[x].drafts for x in plan if x in self.open and x.caught_up}
        for source, (sequence, drafts) in enumerate(self.unread.items()):
            # Bulk rows stand for those that wait for each token, as labels do.
            goes_on = sequence.length + len(drafts) + 1 < self.open[sequence]
            sequence.expect(len(drafts), goes_on and not sequence.request.bulk, source)
        if not self.overlap:
            self.collect()

    def collect(self):
        while self.unread:
            sequence, drafts = self.unread.popitem()
            sequence.settle(len(drafts) - len(right(drafts)))
            if sequence in self.open:
                sequence.token_ids += [*right(drafts), 7]
                if len(sequence.token_ids) >= self.open[sequence]:
                    self.remove(sequence)

    def held(self):
        running = self.scheduler._running
        return {block for sequence in running for block in self.cache.block_table(sequence)}


def right(drafts):
    return [*takewhile((7).__eq__, drafts)]


def slot(scheduled, position):
    return scheduled.block_table[position // 16], position % 16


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
    st.lists(st.lists(st.sampled_from([7, 7, 8]), max_size=8), min_size=1, max_size=5),
    st.sampled_from([KVCacheManager, WholeImages]),
    st.lists(events, min_size=8, max_size=40),
)
def test_every_sequence_ends_reads_only_its_own_history_and_leaks_no_block(
    blocks, step_tokens, step_sequences, overlap, drafts, manager, script
):
    step_tokens += 32 * (manager is WholeImages)
    simulation = Simulation(blocks, step_tokens, step_sequences, overlap, drafts, manager)
    pool = simulation.scheduler.cache.pool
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
    scheduler = Scheduler(KVCacheManager(20), step_tokens=500, step_sequences=8)
    for question in (1, 2, 3):
        scheduler.add(sequence_of([(b"a", 64), (question, 5)]))
    assert [scheduled.length for scheduled in scheduler.plan().values()] == [5, 5, 69]


def test_single_jobs_overtake_bulk_rows_three_at_a_time_but_not_one_that_was_preempted():
    scheduler = Scheduler(KVCacheManager(20), step_tokens=500, step_sequences=1)
    scheduler.add(sequence_of([(1, 5)], "P", bulk=True))
    scheduler.plan()
    for name in "BBBssssssss":
        scheduler.add(sequence_of([(1, 5)], name, bulk=name == "B"))
    scheduler.preempt_youngest()
    order = ""
    while plan := scheduler.plan():
        [sequence] = plan
        order += sequence.request.tenant
        scheduler.remove(sequence)
    assert order == "PsssBsssBssB"


def test_admission_waits_for_a_share_of_the_seats():
    scheduler = Scheduler(KVCacheManager(20), step_tokens=500, step_sequences=4, admit_share=0.5)
    for n in range(8):
        scheduler.add(sequence_of([(n, 5)]))
    sizes = []
    for _ in range(4):
        sizes.append(len(plan := scheduler.plan()))
        for sequence in plan:
            sequence.token_ids.append(7)
        scheduler.remove(next(iter(plan)))
    assert sizes == [4, 3, 4, 3]


def test_a_plan_is_data_that_later_steps_leave_alone():
    scheduler = Scheduler(KVCacheManager(20), step_tokens=500, step_sequences=8)
    scheduler.add(sequence := sequence_of([(1, 16)]))
    plan = [*scheduler.plan().values()]
    sent = pickle.dumps(plan)
    sequence.token_ids += [7] * 40
    scheduler.plan()
    scheduler.remove(sequence)
    assert pickle.loads(sent) == plan


def test_tenants_share_no_block():
    scheduler = Scheduler(KVCacheManager(20), step_tokens=500, step_sequences=8)
    for tenant in "xy":
        scheduler.add(sequence_of([(b"a", 64), (1, 5)], tenant))
    assert [scheduled.length for scheduled in scheduler.plan().values()] == [69, 69]


def test_the_least_recently_used_tail_is_evicted_first():
    pool = BlockPool(3)
    for keys in ([b"old head", b"old tail"], [b"new"]):
        blocks = pool.take([], len(keys))
        for block, key in zip(blocks, keys, strict=True):
            pool.publish(block, key)
        pool.release(blocks)
    pool.take([], 1)
    assert [pool.find(key) for key in (b"old head", b"old tail", b"new")] == [0, None, 2]
