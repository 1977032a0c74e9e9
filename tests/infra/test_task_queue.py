import pytest
import redis

from lensq.infra.redis.task_queue import FIRST_LIMIT, TENANT_LIMITS, Task, TaskQueue
from tests.support.waiting import eventually

TENANT_LIMIT = TENANT_LIMITS["notify"]
A = Task("notify", "a", "key")


@pytest.fixture
def task_queue(redis_url):
    return TaskQueue(redis_url, hold_seconds=60)


def take(task_queue, room=99):
    return task_queue.take("notify", room)[0]


def test_a_task_comes_at_the_earliest_time_asked_and_leaves_nothing(task_queue, redis_url):
    task_queue.schedule(A, 100)
    assert task_queue.take("notify", 9) == ([], pytest.approx(100, abs=5))
    for seconds in (0, 100):
        task_queue.schedule(A, seconds)
    assert take(task_queue) == [A]
    assert take(task_queue) == []
    assert task_queue.unknown("notify", ["a", "b"]) == ["b"]
    task_queue.finish(A, went_well=True)
    assert take(task_queue) == []
    assert redis.Redis.from_url(redis_url).keys() == [b"lensq:agenda:wake"]


def test_a_task_wanted_while_it_runs_runs_again_afterwards(task_queue):
    task_queue.schedule(A)
    take(task_queue)
    task_queue.schedule(A)
    assert take(task_queue) == []
    task_queue.finish(A, went_well=True)
    assert take(task_queue) == [A]


def test_a_task_comes_again_unless_its_hold_is_renewed(task_queue, redis_url):
    brief, other = TaskQueue(redis_url, hold_seconds=0.2), Task("notify", "b", "key")
    brief.schedule(A)
    brief.schedule(other)
    take(brief)
    task_queue.renew(other)
    assert eventually(lambda: take(task_queue)) == [A]


def test_a_keys_limit_drops_after_a_failure_grows_with_success_and_holds_up_no_other(task_queue):
    for n in range(100):
        task_queue.schedule(Task("notify", str(n), "dead"))
    task_queue.schedule(A)
    *dead, alive = take(task_queue)
    assert len(dead) == FIRST_LIMIT
    assert alive == A
    limits = []
    for went_well in (False, True, True, True):
        for task in dead:
            task_queue.finish(task, went_well)
        limits.append(len(dead := take(task_queue)))
    assert limits == [1, 2, 4, 8]


def test_what_finds_no_room_comes_next_time(task_queue):
    tasks = [Task("notify", str(n), str(n % 2)) for n in range(5)]
    for task in tasks:
        task_queue.schedule(task)
    assert {task for _ in range(3) for task in take(task_queue, 2)} == set(tasks)


def test_one_tenants_many_keys_leave_room_for_another(task_queue):
    for n in range(3 * TENANT_LIMIT):
        task_queue.schedule(Task("notify", str(n), f"greedy host-{n}"))
    task_queue.schedule(A)
    taken = take(task_queue, 2 * TENANT_LIMIT) + take(task_queue, 2 * TENANT_LIMIT)
    assert len(taken) == TENANT_LIMIT + 1
    assert taken[-1] == A
