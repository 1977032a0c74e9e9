import json
import os
import time
from itertools import count

import pytest
import redis

from lensq.infra.redis.work_queue import WorkQueue
from lensq.infra.settings import Settings
from lensq.infra.store.base import StoreError
from lensq.protocol.errors import JobError, Problem
from lensq.service.jobs import JobService
from lensq.service.recovery import recover
from lensq.service.retention import sweep
from lensq.service.services import Services
from tests.support.batch_driver import request
from tests.support.mortal import KilledError, mortal

FIRST, SECOND = Problem(code="first", message=""), Problem(code="second", message="")


def connect(store, redis_url, **settings):
    return Services.connect(
        Settings(store=str(store), redis_url=redis_url, models=["m"], **settings)
    )


@pytest.fixture(params=["folder", "s3"])
def services(request, tmp_path, redis_url):
    store = tmp_path if request.param == "folder" else f"s3://{request.getfixturevalue('bucket')}/x"
    return connect(store, redis_url)


def take(services):
    """What a worker does: claim what there is, and return the jobs still to be done."""
    started = map(JobService(services).start, services.queue.claim("m", "worker", 10, wait=0.01))
    return [header for header, _ in filter(None, started)]


def stored(services, folder):
    return [entry.key for entry in services.store.list(folder)]


def test_a_job_is_queued_then_running_then_ended_and_closed(services):
    job = JobService(services).submit("t", request(metadata={"a": "b"}))
    assert job.status == "queued"
    assert JobService(services).get("t", job.id) == job
    [header] = take(services)
    assert JobService(services).get("t", job.id).status == "running"
    JobService(services).commit(header, FIRST)
    ended = JobService(services).get("t", job.id)
    assert ended.status == "failed"
    assert ended.error == FIRST
    assert ended.metadata == {"a": "b"}
    assert stored(services, "open") == []
    assert services.queue.unknown([header.full_id]) == [header.full_id]


def test_a_result_once_written_never_changes(services):
    job = JobService(services).submit("t", request())
    [header] = take(services)
    JobService(services).commit(header, FIRST)
    JobService(services).commit(header, SECOND)
    assert JobService(services).cancel("t", job.id).error == FIRST


def test_a_cancel_beats_a_later_commit(services):
    job = JobService(services).submit("t", request())
    [header] = take(services)
    assert JobService(services).cancel("t", job.id).status == "cancelled"
    JobService(services).commit(header, FIRST)
    assert JobService(services).get("t", job.id).status == "cancelled"


def test_a_deleted_job_never_returns_and_leaves_nothing_of_the_callers(services):
    asked = request("secret", metadata={"note": "secret"})
    job = JobService(services).submit("t", asked, "key")
    [header] = take(services)
    JobService(services).delete("t", job.id)
    JobService(services).commit(header, Problem(code="late", message="secret"))
    with pytest.raises(JobError, match="no such job"):
        JobService(services).get("t", job.id)
    with pytest.raises(JobError, match="was deleted"):
        JobService(services).submit("t", asked, "key")
    assert stored(services, "open") == []
    assert list(JobService(services).list("t")) == []
    assert b"secret" not in services.store.get(f"results/{header.full_id}")


def test_an_idempotency_key_means_one_job_for_its_tenant_before_and_after_it_ends(services):
    job = JobService(services).submit("t", request(metadata={"a": "1", "b": "2"}), "key")
    for ended in (False, True):
        again = JobService(services).submit("t", request(metadata={"b": "2", "a": "1"}), "key")
        assert again.id == job.id
        assert again.ended == ended
        with pytest.raises(JobError, match="another request"):
            JobService(services).submit("t", request("Other"), "key")
        headers = take(services)
        assert len(headers) == (not ended)
        for header in headers:
            JobService(services).commit(header, FIRST)
    assert JobService(services).submit("u", request(), "key").id != job.id


def test_the_largest_metadata_can_be_read_back(services):
    metadata = {chr(n + 1) * 64: "\x01" * 512 for n in range(16)}
    job = JobService(services).submit("t", request("x" * 100_000, metadata=metadata))
    assert JobService(services).get("t", job.id).metadata == metadata


def test_recovery_puts_back_what_redis_lost_and_only_that(services, redis_url):
    ids = [JobService(services).submit("t", request()).id for _ in range(3)]
    JobService(services).cancel("t", ids.pop())
    services.store.put(f"open/t/job_{'0' * 32}", b"not a record")
    redis.Redis.from_url(redis_url).flushall()
    for _ in range(2):
        recover(services)
    assert sorted(header.id for header in take(services)) == sorted(ids)


def test_a_job_is_accepted_while_redis_is_down(tmp_path, redis_url):
    cut_off = connect(tmp_path, f"unix://{tmp_path}/nothing")
    job = JobService(cut_off).submit("t", request())
    assert JobService(cut_off).get("t", job.id).status == "queued"
    services = connect(tmp_path, redis_url)
    recover(services)
    assert [header.id for header in take(services)] == [job.id]


def test_a_kill_at_any_step_leaves_one_result_or_no_job(tmp_path, redis_url):
    for last in count():
        redis.Redis.from_url(redis_url).flushall()
        services, calls, accepted = connect(tmp_path / str(last), redis_url), count(), False
        doomed = mortal(services, calls, last)
        try:
            accepted = bool(JobService(doomed).submit("t", request()))
            JobService(doomed).commit(*take(doomed), FIRST)
            break
        except KilledError:
            written = bool(stored(services, "results"))
        time.sleep(0.003)
        services.queue = WorkQueue(
            redis_url, claim_seconds=0.001
        )  # the dead worker's claim has lapsed
        recover(services)
        for header in take(services):
            JobService(services).commit(header, SECOND)
        errors = [job.error for job in JobService(services).list("t")]
        assert errors == [FIRST if written else SECOND] or (errors, accepted) == ([], False)
        assert stored(services, "open") == []
    assert last >= 8


def test_nothing_is_accepted_if_the_store_refuses(redis_url, s3):
    services = connect("s3://no-such-bucket", redis_url)
    with pytest.raises(StoreError):
        JobService(services).submit("t", request())
    assert services.queue.claim("m", "worker", 10, wait=0.01) == []


@pytest.mark.parametrize("noticed_by", ["recovery", "commit", "poll"])
def test_a_job_past_its_deadline_expires(tmp_path, redis_url, monkeypatch, noticed_by):
    services = connect(tmp_path, redis_url, deadline_seconds=100)
    job = JobService(services).submit("t", request())
    [header] = take(services)
    monkeypatch.setattr(time, "time", lambda: header.deadline + 5)
    {
        "recovery": lambda: recover(services),
        "commit": lambda: JobService(services).commit(header, FIRST),
        "poll": lambda: JobService(services).get("t", job.id),
    }[noticed_by]()
    assert stored(services, "open") == []
    assert JobService(services).get("t", job.id).status == "expired"


def test_retention_removes_old_results_but_none_of_open_work(tmp_path, redis_url):
    services = connect(tmp_path, redis_url, deadline_seconds=100, retention_seconds=100)
    old, recent, unclosed = (
        JobService(services).cancel("t", JobService(services).submit("t", request()).id).id
        for _ in range(3)
    )
    services.store.put(f"open/t/{unclosed}", b"{}")
    draft = f"drafts/lensq-{'0' * 32}"
    services.store.put(draft, b"")
    ages = {f"results/t/{old}": 210, f"results/t/{recent}": 190, f"results/t/{unclosed}": 210}
    for key, age in (ages | {draft: 210}).items():
        os.utime(tmp_path / key, (time.time() - age,) * 2)
    sweep(services)
    assert stored(services, "results") == sorted(f"results/t/{x}" for x in (recent, unclosed))
    assert stored(services, "drafts") == []


def test_other_files_in_the_stores_folder_are_left_alone(tmp_path, redis_url):
    services = connect(tmp_path, redis_url)
    theirs = ["results/t/.DS_Store", "results/2025/run.csv", "drafts/thesis.docx", "open/t/a.txt"]
    for key in theirs:
        services.store.put(key, b"precious")
        os.utime(tmp_path / key, (0, 0))
    services.store.put(f"results/t/job_{'0' * 32}", b"damaged")
    job = JobService(services).submit("t", request())
    recover(services)
    sweep(services)
    assert list(JobService(services).list("t")) == [job]
    assert [services.store.get(key) for key in theirs] == [b"precious"] * len(theirs)


def test_records_of_format_1_open(tmp_path, redis_url):
    services, job_id = connect(tmp_path, redis_url), "job_" + "0" * 32
    header = {"format": 1, "id": job_id, "tenant": "t", "model": "m", "created_at": 5}
    header |= {"deadline": 1e12, "digest": "d", "metadata": {"a": "b"}}
    body = '{"messages":[{"role":"user","content":[{"type":"text","text":"Hi"}]}],"seed":3}'
    services.store.put(f"open/t/{job_id}", f"{json.dumps(header)}\n{body}".encode())
    assert JobService(services).start(f"t/{job_id}")[1] == request(seed=3)
    message = {"role": "assistant", "content": "Yes"}
    result = {"id": job_id, "object": "chat.completion", "created": 6, "model": "m"}
    result["choices"] = [
        {"index": 0, "message": message, "finish_reason": "stop", "logprobs": None}
    ]
    result["usage"] = {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5}
    result["usage"]["prompt_tokens_details"] = {"cached_tokens": 0}
    final = {"header": header, "status": "completed", "result": result, "error": None}
    services.store.put(f"results/t/{job_id}", json.dumps(final).encode())
    assert JobService(services).get("t", job_id).result.model_dump() == result
