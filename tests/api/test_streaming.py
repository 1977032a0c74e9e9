"""Streams over real HTTP and Redis, with the test in the worker's place."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx2
import pytest
import redis

from lensq.api import streaming
from lensq.api.app import Server
from lensq.infra.redis.token_stream import Publisher, publisher_for
from lensq.infra.settings import Settings
from lensq.protocol.completion import ChatCompletion, StreamDelta
from lensq.protocol.errors import Problem
from lensq.service.jobs import JobService
from lensq.service.services import Services
from tests.support.waiting import eventually

BODY = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}
USAGE = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}


class Service:
    def __init__(self, services, client, threads):
        self.services, self.client, self.threads = services, client, threads
        self.redis = redis.Redis.from_url(services.settings.redis_url)

    def open(self, **headers):
        return Call(self, headers)


class Call:
    def __init__(self, service, headers):
        self.services, client = service.services, service.client
        request = client.build_request("POST", "/v1/chat/completions", json=BODY, headers=headers)
        self.response = service.threads.submit(client.send, request, stream=True).result
        [self.full_id] = eventually(
            lambda: self.services.queue.claim("m", "test", 1, 0.1), seconds=10
        )
        self.header, _ = JobService(self.services).start(self.full_id)
        self._lines = None

    def say(self, serial, text, attempt="first", **more):
        piece = StreamDelta(attempt=attempt, serial=serial, index=0, text=text, logprobs=[], **more)
        publisher_for(self.services.settings.redis_url).send(self.full_id, piece.model_dump_json())

    def commit(self, text, reasoning=None):
        choice = {
            "message": {"content": text, "reasoning_content": reasoning},
            "finish_reason": "stop",
        }
        usage = USAGE | {"prompt_tokens_details": {"cached_tokens": 0}}
        result = ChatCompletion(id="", created=0, model="m", choices=[choice], usage=usage)
        result.system_fingerprint = "fp_1"
        JobService(self.services).commit(self.header, result)

    def read(self, count=None):
        """Each event in a word: its text, finish reason or error code."""
        self._lines = self._lines or filter(None, self.response().iter_lines())
        lines = self._lines if count is None else [next(self._lines) for _ in range(count)]
        return [gist(line.removeprefix("data: ")) for line in lines]


def gist(event):
    if not event.startswith("{"):
        return event
    if error := json.loads(event).get("error"):
        return error["code"]
    [choice] = json.loads(event)["choices"]
    if "reasoning_content" in choice["delta"]:
        return choice["delta"]
    return choice["finish_reason"] or choice["delta"].get("role") or choice["delta"]["content"]


@pytest.fixture(scope="module")
def service(tmp_path_factory, redis_server):
    store = str(tmp_path_factory.mktemp("store"))
    services = Services.connect(Settings(store=store, redis_url=redis_server, models=["m"]))
    server, listener = Server(services), socket.create_server(("127.0.0.1", 0))
    with ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(40))
        threads.submit(server.run, [listener])
        stack.callback(setattr, server, "should_exit", True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        yield Service(
            services, stack.enter_context(httpx2.Client(base_url=url, timeout=10)), threads
        )


@pytest.fixture
def call(service, redis_url):
    call = service.open()
    call.say(0, "a\u2028\n")
    assert call.read(2) == ["assistant", "a\u2028\n"]
    return call


def test_pieces_run_ahead_and_done_comes_only_after_the_commit(call, monkeypatch):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.1)
    call.say(1, "🦜")
    assert call.read(2) == ["🦜", ": keep-alive"]
    call.commit("a\u2028\n🦜!")
    assert [x for x in call.read() if x != ": keep-alive"] == ["!", "stop", "[DONE]"]
    assert call.response().headers["content-type"].startswith("text/event-stream")


@pytest.mark.parametrize(
    "strays", [[(2, "X"), (1, "X")], [(0, "X"), (1, "X")], [(1, "X", "second")]]
)
@pytest.mark.parametrize(
    ("result", "rest"), [("a\u2028\nbc", ["bc", "stop", "[DONE]"]), ("z", ["stream_interrupted"])]
)
def test_after_a_gap_or_restart_the_result_gives_the_rest_or_an_error(
    call, monkeypatch, strays, result, rest
):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.1)
    call.say(1, "")
    assert call.read(1) == [""]
    for serial, *more in strays:
        call.say(serial and serial + 1, *more)
    assert call.read(1) == [": keep-alive"]
    call.commit(result)
    assert [x for x in call.read() if x != ": keep-alive"] == rest


@pytest.mark.parametrize(
    ("reasoning", "rest"),
    [
        ("Hm, so", [{"reasoning_content": ", so", "content": "a"}, "stop", "[DONE]"]),
        ("Hm", ["a", "stop", "[DONE]"]),
        ("Well", ["stream_interrupted"]),
        (None, ["stream_interrupted"]),
    ],
)
def test_reasoning_runs_ahead_and_the_result_gives_its_rest_or_an_error(
    service, redis_url, reasoning, rest
):
    call = service.open()
    call.say(0, "", reasoning="Hm")
    assert call.read(2) == ["assistant", {"reasoning_content": "Hm"}]
    call.commit("a", reasoning)
    assert call.read() == rest


@pytest.mark.parametrize("pieces", [0, 1])
def test_every_chunk_has_the_fingerprint(service, redis_url, pieces):
    call = service.open()
    if pieces:
        call.say(0, "a", system_fingerprint="fp_1")
        call.response()
    call.commit("ab")
    events = [x.removeprefix("data: ") for x in call.response().iter_lines() if "{" in x]
    assert [json.loads(x)["system_fingerprint"] for x in events] == ["fp_1"] * (3 + pieces)


def test_an_error_is_a_status_before_the_first_token_and_an_event_after(service, call):
    early = service.open()
    for failing in (early, call):
        JobService(service.services).commit(
            failing.header, Problem(code="invalid_image", message="no")
        )
    early.response().read()
    error = early.response().json()["error"]
    assert early.response().status_code == 400
    assert error["code"] == "invalid_image"
    assert call.read() == ["invalid_image"]


def test_hanging_up_cancels_the_job_unless_it_has_a_key(service, call):
    keyed = service.open(**{"Idempotency-Key": "k"})
    keyed.say(0, "a")
    for leaving in (keyed, call):
        leaving.response().close()
    eventually(lambda: not service.redis.pubsub_channels("lensq:live:*"), seconds=10)
    statuses = [
        JobService(service.services).get(x.header.tenant, x.header.id).status for x in (keyed, call)
    ]
    assert statuses == ["running", "cancelled"]


def test_streams_share_one_connection_hear_only_their_job_and_outlive_its_loss(service, redis_url):
    calls = [service.open() for _ in range(20)]
    for n, own in enumerate(calls):
        own.say(0, str(n))
    assert [own.read(2)[1] for own in calls] == [str(n) for n in range(20)]
    [line] = [x for x in service.redis.client_list() if int(x["sub"]) > 1]
    assert line["sub"] == "21"  # one channel for each stream, and one for ended jobs
    service.redis.client_kill_filter(_id=line["id"])
    eventually(lambda: len(service.redis.pubsub_channels("lensq:live:*")) == 20, seconds=10)
    calls[0].say(1, "+")
    assert calls[0].read(1) == ["+"]
    for n, own in enumerate(calls):
        own.commit(f"{n}+")
    assert [own.read() for own in calls[1:]] == [["+", "stop", "[DONE]"]] * 19


def test_lines_wait_a_moment_for_a_late_follower(redis_url):
    publisher, client = Publisher(redis_url), redis.Redis.from_url(redis_url)

    def published():
        return client.info("commandstats").get("cmdstat_publish", {}).get("calls", 0)

    before = published()
    publisher.send("t/j", "one")
    eventually(lambda: published() > before)
    with client.pubsub(ignore_subscribe_messages=True) as line:
        line.subscribe("lensq:live:t/j")
        assert eventually(line.get_message, seconds=10)["data"] == b"one"


def test_a_silent_redis_holds_up_no_sender():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        publisher = Publisher(f"redis://127.0.0.1:{silent.getsockname()[1]}")
        publisher.send("t/j", "one")
        with silent.accept()[0]:
            sender = threading.Thread(target=publisher.send, args=("t/j", "two"))
            sender.start()
            sender.join(timeout=2)
            assert not sender.is_alive()
