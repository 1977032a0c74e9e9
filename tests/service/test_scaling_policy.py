from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.scaling import HOUR, TICK, World, simulate, stream
from lensq.service.autoscale.backlog import Backlog
from lensq.service.autoscale.policy import Policy

AN_HOUR = int(World.rate * HOUR)  # rows, for one worker
STEADY = World(losses_an_hour=0)


def backlog(rows, answered=0, busy=0):
    return Backlog(rows, 0, 0, 0, answered, busy)


def policy(least=0, most=100):
    return Policy(least, most, drain_seconds=1000, idle_seconds=300)


@pytest.mark.parametrize(
    ("found", "count"),
    [
        (backlog(0), 0),
        (backlog(1), 1),
        (backlog(10**9), 1),  # the rate is not known yet
        (backlog(10**9, answered=1, busy=5), 1),  # nor from a first, slow answer
        (backlog(50_000, answered=1000, busy=100), 5),
        (backlog(50_001, answered=1000, busy=100), 6),
        (backlog(10**9, answered=1000, busy=100), 100),
        (backlog(128, answered=1, busy=1000), 2),  # there are only two chunks
    ],
)
def test_the_count_drains_the_backlog_in_time(found, count):
    assert policy().choose(0, found, 0) == count


def test_the_bounds_hold_at_once():
    assert policy(least=2).choose(0, backlog(0), 0) == 2
    assert policy(most=3).choose(0, backlog(10**9), 50) == 3


def test_a_new_policy_watches_before_it_lowers_anything():
    new, count, changes = policy(), 40, {}
    for now in range(0, 600, 10):
        changes.setdefault(count := new.choose(now, backlog(0), count), now)
    assert changes == {40: 0, 1: 70, 0: 310}


def test_time_without_a_look_is_not_counted_as_idle():
    blind = policy()
    blind.choose(0, backlog(0), 40)
    assert blind.choose(1000, backlog(0), 40) == 40


def test_the_rate_outlives_redis():
    same = policy()
    same.choose(0, backlog(50_000, answered=1000, busy=100), 0)
    assert same.choose(30, backlog(80_000), 5) == 8


def test_the_rate_follows_the_work_and_not_its_history():
    same = policy()
    assert same.choose(0, backlog(50_000, answered=10**8, busy=10**6), 0) == 1
    assert same.choose(30, backlog(49_970, answered=10**8 + 30, busy=10**6 + 30), 1) == 50


@settings(max_examples=25)
@given(
    arrivals=st.dictionaries(
        st.integers(0, 300).map(TICK.__mul__), st.integers(1, AN_HOUR), min_size=1, max_size=4
    ),
    most=st.integers(1, 12),
    scalers=st.integers(1, 3),
    restarts=st.sampled_from([0, 3]),
    losses=st.sampled_from([0, 2]),
    seed=st.integers(0, 99),
)
def test_open_work_always_has_a_worker_and_none_is_left(
    arrivals, most, scalers, restarts, losses, seed
):
    run = simulate(arrivals, most, World(losses_an_hour=losses), scalers, restarts, seed)
    assert all(min(rows, 1) <= x <= most for rows, x in zip(run.rows, run.counts, strict=True))
    assert run.useful_seconds == pytest.approx(sum(arrivals.values()) / World.rate)
    assert run.counts[-1] == 0


def test_workers_that_have_started_stay_until_the_batch_is_nearly_done():
    run = simulate({0: 10 * AN_HOUR}, 10, STEADY)
    assert set(run.counts[run.counts.index(10) : run.drained_at // TICK]) == {10}
    assert run.drained_at < 1.25 * HOUR


def test_a_steady_stream_gets_a_steady_count_from_scalers_that_restart():
    run = simulate(stream(150, 4 * HOUR), 100, STEADY, scalers=3, restarts_an_hour=2)
    settled = slice(2 * HOUR // TICK, 4 * HOUR // TICK)
    assert set(run.counts[settled]) <= {8, 9, 10}
    assert sum(a != b for a, b in pairwise(run.counts[settled])) <= 2
    assert max(run.rows[settled]) <= 150 * TICK


def test_a_trickle_does_not_keep_the_fleet_of_a_batch():
    run = simulate(stream(10, 3 * HOUR) | {0: 20 * AN_HOUR}, 50, STEADY)
    assert max(run.counts) >= 40
    assert run.counts[2 * HOUR // TICK] == 1
