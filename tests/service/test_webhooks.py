import json
import time
from contextlib import suppress
from itertools import count, pairwise

import openai
import pytest
import redis

from lensq.infra.settings import HOUR, LOCAL_TENANT
from lensq.protocol.errors import JobError
from lensq.service.jobs import JobService
from lensq.service.recovery import recover
from lensq.service.retention import sweep
from tests.support.batch_driver import connect, request
from tests.support.http_mock import SECRET, MockServer, Reply, redirect
from tests.support.mortal import FAILURES, mortal


@pytest.fixture
def receiver():
    with MockServer({"/": Reply(204)}) as server:
        yield server


@pytest.fixture
def services(tmp_path, redis_url, receiver):
    return connect(tmp_path, redis_url, webhook_secret=SECRET, trusted_hosts=[receiver.host])


def ended_job(services, receiver):
    job = JobService(services).submit(LOCAL_TENANT, request(webhook_url=f"{receiver.url}/"))
    assert job.webhook.status == "pending"
    assert send_due(services) == 0
    return JobService(services).cancel(LOCAL_TENANT, job.id)


def send_due(services):
    tasks, _ = services.task_queue.take("notify", 9)
    for task in tasks:
        services.task_queue.finish(task, services.webhooks.deliver(task.full_id))
    return len(tasks)


def webhook(services, job):
    return JobService(services).get(LOCAL_TENANT, job.id).webhook


def test_openais_sdk_accepts_it_and_it_can_be_sent_again_with_the_same_id(services, receiver):
    job = ended_job(services, receiver)
    assert send_due(services) == 1
    assert send_due(services) == 0
    assert webhook(services, job).status == "delivered"
    assert JobService(services).notify_again(LOCAL_TENANT, job.id).webhook.status == "pending"
    send_due(services)
    client = openai.OpenAI(api_key="unused", webhook_secret=SECRET, base_url=receiver.url)
    first, second = (client.webhooks.unwrap(x.body, x.headers) for x in receiver.received)
    assert first.type == "job.cancelled"
    assert first.data.id == job.id
    assert first.id == second.id
    assert [attempt.status_code for attempt in webhook(services, job).attempts] == [204, 204]
    with pytest.raises(openai.InvalidWebhookSignatureError):
        client.webhooks.unwrap(receiver.received[0].body + b" ", receiver.received[0].headers)


def test_it_is_tried_from_five_seconds_to_three_days_whatever_redis_loses(
    services, receiver, redis_url, monkeypatch
):
    receiver.routes["/"] = Reply(500)
    job, now = ended_job(services, receiver), time.time()
    monkeypatch.setattr(time, "time", lambda: now)
    services.settings.deadline_seconds = services.settings.retention_seconds = 1
    times = []
    while webhook(services, job).status == "pending":
        now = webhook(services, job).next_attempt_at + 1
        sweep(services)
        redis.Redis.from_url(redis_url).flushall()
        recover(services)
        assert send_due(services) == 1
        assert send_due(services) == 0
        times.append(now)
    pauses = [later - earlier for earlier, later in pairwise(times)]
    assert (5 <= pauses[0] <= 7, pauses == sorted(pauses), sum(pauses) > 72 * HOUR) == (True,) * 3
    assert len({x.headers["webhook-id"] for x in receiver.received}) == 1
    assert [int(x.headers["webhook-timestamp"]) for x in receiver.received] == times
    assert webhook(services, job).attempts[-1].error == "the receiver answered 500"
    assert list(services.store.list("webhooks/due")) == []


@pytest.mark.parametrize(("reply", "status"), [(redirect("/b"), "pending"), (Reply(410), "failed")])
def test_a_redirect_is_a_failure_and_gone_is_final(services, receiver, reply, status):
    receiver.routes["/"] = reply
    job = ended_job(services, receiver)
    send_due(services)
    assert webhook(services, job).status == status
    assert len(receiver.received) == 1


def test_the_event_names_the_ending_that_won(services, receiver):
    job = JobService(services).submit(LOCAL_TENANT, request(webhook_url=f"{receiver.url}/"))
    header, _ = JobService(services).start(f"{LOCAL_TENANT}/{job.id}")
    JobService(services).cancel(LOCAL_TENANT, job.id)
    JobService(services).commit(header, JobError("late", "").problem)
    send_due(services)
    assert [json.loads(x.body)["type"] for x in receiver.received] == ["job.cancelled"]


def test_a_deleted_job_sends_none(services, receiver):
    JobService(services).delete(LOCAL_TENANT, ended_job(services, receiver).id)
    send_due(services)
    assert receiver.received == []
    assert list(services.store.list("webhooks")) == []


def test_a_url_that_could_not_be_served_is_refused_at_once(services, receiver, tmp_path, redis_url):
    unsigned = connect(tmp_path, redis_url, trusted_hosts=[receiver.host])
    with MockServer() as untrusted:
        for service, url, said in [
            (services, f"https://{untrusted.host}/", "private address"),
            (services, f"{untrusted.url}/", "must start with https"),
            (unsigned, receiver.url, "LENSQ_WEBHOOK_SECRET"),
        ]:
            with pytest.raises(JobError, match=f"webhook_url: .*{said}"):
                JobService(service).submit(LOCAL_TENANT, request(webhook_url=url))
    assert list(JobService(services).list(LOCAL_TENANT)) == []


@pytest.mark.parametrize("how", ["killed", "unanswered"])
def test_a_failure_at_any_step_loses_no_webhook(tmp_path, redis_url, receiver, how):
    for last in count():
        receiver.received.clear()
        settings = {"webhook_secret": SECRET, "trusted_hosts": [receiver.host]}
        services, calls = connect(tmp_path / str(last), redis_url, **settings), count()
        doomed = mortal(services, calls, last, how)
        with suppress(*FAILURES):
            job = JobService(doomed).submit(LOCAL_TENANT, request(webhook_url=f"{receiver.url}/"))
            JobService(doomed).cancel(LOCAL_TENANT, job.id)
            send_due(doomed)
        if next(calls) <= last:
            break
        redis.Redis.from_url(redis_url).flushall()
        recover(services)
        send_due(services)
        ended = [job for job in JobService(services).list(LOCAL_TENANT) if job.ended]
        assert [job.webhook.status for job in ended] == ["delivered"] * bool(receiver.received)
    assert last > 15
