from pathlib import Path

import pytest
import redis

from lensq.infra.redis.work_queue import ENDED, WorkQueue
from tests.support.waiting import eventually


@pytest.fixture
def queue(redis_url):
    return WorkQueue(redis_url, claim_seconds=60)


def claim(queue, worker, count=10, model="m"):
    return queue.claim(model, worker, count, wait=0.01)


def test_tickets_come_once_in_order_in_micro_batches_and_by_model(queue):
    for model, full_id in [("m", "a"), ("m", "b"), ("m", "a"), ("other model", "x"), ("m", "c")]:
        queue.add(model, full_id)
    assert claim(queue, "w", 2) == ["a", "b"]
    assert claim(queue, "v") == ["c"]
    assert claim(queue, "w") == []
    assert [queue.is_claimed(full_id) for full_id in "ax?"] == [True, False, False]
    assert claim(queue, "w", model="other model") == ["x"]
    assert queue.unknown(["a", "x", "?"]) == ["?"]


def test_a_lapsed_claim_is_taken_over_and_its_old_holder_cannot_renew_it(redis_url):
    queue = WorkQueue(redis_url, claim_seconds=0.05)
    queue.add("m", "a")
    assert claim(queue, "stalled") == ["a"]
    assert eventually(lambda: claim(queue, "other")) == ["a"]
    assert queue.renew("stalled", ["a"]) == ["a"]
    assert queue.renew("other", ["a"]) == []


def test_what_is_handed_back_can_be_taken_at_once_unless_it_is_renewed(queue):
    for full_id in "ab":
        queue.add("m", full_id)
    queue.hand_back("w", claim(queue, "w"))
    queue.renew("w", ["a"])
    assert eventually(lambda: claim(queue, "other"), seconds=5) == ["b"]


def test_removing_an_id_ends_its_claim_wakes_waiters_and_leaves_nothing(queue, redis_url):
    queue.add("m", "a")
    claim(queue, "w")
    raw = redis.Redis.from_url(redis_url)
    with raw.pubsub() as channel:
        channel.subscribe(ENDED)
        assert eventually(channel.get_message)["type"] == "subscribe"
        queue.remove("a")
        assert eventually(channel.get_message)["data"] == b"a"
    assert queue.renew("w", ["a"]) == ["a"]
    assert raw.keys() == [b"lensq:jobs:m"]
    assert raw.xlen("lensq:jobs:m") == 0


@pytest.mark.parametrize("lost", ["lensq:jobs:m", "lensq:places"])
def test_an_id_that_redis_has_half_lost_is_unknown_and_can_be_added_again(queue, redis_url, lost):
    queue.add("m", "a")
    claim(queue, "w")
    redis.Redis.from_url(redis_url).delete(lost)
    assert queue.unknown(["a"]) == ["a"]
    queue.add("m", "a")
    assert claim(queue, "w") == ["a"]


def test_only_workers_that_hold_nothing_are_forgotten(redis_url):
    queue, raw = WorkQueue(redis_url, claim_seconds=60), redis.Redis.from_url(redis_url)
    for name in ("gone", "holding"):
        queue.add("m", name)
        claim(queue, name)
    queue.remove("gone")

    def remembered():
        WorkQueue(redis_url, claim_seconds=0.001).forget_workers("m")
        return [x["name"] for x in raw.xinfo_consumers("lensq:jobs:m", "workers")]

    assert eventually(lambda: remembered() == [b"holding"], seconds=5)


def test_the_private_redis_has_no_port_and_only_its_owner_can_reach_its_socket(redis_url):
    assert redis.Redis.from_url(redis_url).info("server")["tcp_port"] == 0
    assert Path(redis_url.removeprefix("unix://")).parent.stat().st_mode & 0o077 == 0
