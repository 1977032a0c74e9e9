"""`api`, `worker` and `tasks` as a deployment runs them, and `up`."""

import json
import signal
import socket
import subprocess
from contextlib import ExitStack

import httpx2
import psutil
import pytest
import redis

from examples.demo import result_of
from examples.local_service import free_port
from tests.support.commands import Command, lensq
from tests.support.samples import TOKENS, Picture, ask, for_api, reference
from tests.support.waiting import alive, eventually

pytestmark = pytest.mark.slow

CONVERSATIONS = [ask(Picture(60, 60, seed, "low"), "Hi") for seed in range(3)]


def connect(port):
    api = httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=120)

    def ready():
        try:
            return api.get("/readyz").is_success
        except httpx2.ConnectError:
            return False

    eventually(ready)
    return api


def submit(api, conversation, tokens=TOKENS):
    body = {"messages": for_api(conversation), "ignore_eos": True, "return_token_ids": True}
    return api.post("/v1/jobs", json=body | {"max_tokens": tokens}).raise_for_status().json()


def submit_long(api):
    """Returns once all are running, which they then do for a few seconds."""
    jobs = [submit(api, conversation, 1900) for conversation in CONVERSATIONS]
    eventually(lambda: all(status(api, job) == "running" for job in jobs))
    return jobs


def status(api, job):
    return api.get(f"/v1/jobs/{job['id']}").json()["status"]


def assert_answered(api, model, jobs):
    for job, conversation in zip(jobs, CONVERSATIONS, strict=False):
        token_ids = result_of(api, job)["choices"][0]["token_ids"]
        assert token_ids[:TOKENS] == reference(model, conversation).token_ids


def test_jobs_outlive_lost_redis_and_killed_or_stopped_workers(tiny, bucket, s3, redis_url):
    env = {
        "LENSQ_STORE": f"s3://{bucket}/lensq",
        "LENSQ_REDIS_URL": redis_url,
        "LENSQ_MODELS": json.dumps([tiny]),
        "LENSQ_CLAIM_SECONDS": "3",
        "LENSQ_RECOVERY_SECONDS": "0.5",
        "LENSQ_GRACE_SECONDS": "0",
    }
    port, raw = free_port(), redis.Redis.from_url(redis_url)
    with ExitStack() as stack:

        def start(*arguments):
            return stack.enter_context(Command(*arguments, env=env))

        start("api", "--port", port)
        start("tasks")
        api = connect(port)
        waiting = [submit(api, conversation) for conversation in CONVERSATIONS]
        raw.flushall()
        worker = start("worker", "--dtype", "float32")
        assert_answered(api, tiny, waiting)

        jobs = submit_long(api)
        raw.flushall()
        eventually(lambda: all(status(api, job) == "running" for job in jobs))
        worker.process.kill()
        worker = start("worker", "--dtype", "float32")
        assert_answered(api, tiny, jobs)

        jobs = submit_long(api)
        worker.process.send_signal(signal.SIGTERM)
        assert worker.process.wait() == 0
        pending = raw.xpending_range(f"lensq:jobs:{tiny}", "workers", "-", "+", 9, idle=3000)
        assert len(pending) == len(jobs), "they should be free for the next worker at once"
        for job in jobs:
            api.delete(f"/v1/jobs/{job['id']}")
        assert s3.list_objects_v2(Bucket=bucket, Prefix="lensq/open/")["KeyCount"] == 0


def test_up_stops_on_ctrl_c_or_a_kill_with_no_process_left_and_resumes(tiny, tmp_path):
    port = free_port()
    arguments = [
        "up",
        "--model",
        tiny,
        "--dtype",
        "float32",
        "--port",
        port,
        "--data-dir",
        tmp_path,
    ]
    with Command(*arguments, stderr=subprocess.PIPE) as up:
        jobs = submit_long(connect(port))
        [server] = [x for x in psutil.Process(up.process.pid).children() if "redis" in x.name()]
        up.press_ctrl_c()
        assert "Traceback" not in up.process.communicate()[1]
        assert up.process.returncode == 0
        assert (alive(server)) is False
    with Command(*arguments) as up:
        assert_answered(connect(port), tiny, jobs)
        everyone = psutil.Process(up.process.pid).children(recursive=True)
        assert any("redis" in process.name() for process in everyone)
        up.process.kill()
        assert eventually(lambda: not any(map(alive, everyone)), seconds=20)


@pytest.mark.parametrize(
    ("arguments", "env", "cause"),
    [
        (["api"], {}, "set LENSQ_STORE and LENSQ_REDIS_URL"),
        (["up", "--host", "0.0.0.0"], {}, "needs API keys"),
        (["up"], {"LENSQ_MODELS": "a/b"}, "must be JSON"),
        (["up"], {"LENSQ_TENANTS": '{"a": {"keys": ["secret"]}}'}, "LENSQ_TENANTS.a.api_keys"),
        (
            ["up"],
            {"LENSQ_TENANTS": json.dumps({x: {"api_keys": ["secret"]} for x in "ab"})},
            "share",
        ),
        (["up", "--port", free_port()], {"PATH": ""}, "install Redis"),
        (["tasks"], {"LENSQ_STORE": "s3://a", "LENSQ_REDIS_URL": "secret:6379"}, "LENSQ_REDIS_URL"),
        (["tasks"], {"LENSQ_STORE": "gs://a"}, "LENSQ_STORE"),
        (
            ["worker", "--model", "b"],
            {"LENSQ_STORE": "s3://a", "LENSQ_REDIS_URL": "unix:///none", "LENSQ_MODELS": '["a"]'},
            "not in LENSQ_MODELS",
        ),
    ],
)
def test_a_role_that_cannot_start_says_why(arguments, env, cause):
    code, _, err = lensq(*arguments, env=env)
    assert code == 2, err
    assert cause in err, err
    assert "secret" not in err, err


def test_up_does_not_start_on_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, err = lensq("up", "--port", taken.getsockname()[1])
    assert code == 2
    assert "try another --port" in err
