"""The real roles around a model that takes a set time for each row."""

import asyncio
import json
import re
import subprocess
import threading
from pathlib import Path

import psutil
import pytest

from benchmarks import bulk
from benchmarks.instant_service import instant_service
from tests.support.commands import Command, lensq
from tests.support.http_mock import SECRET, MockServer, Reply
from tests.support.samples import Picture
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def receivers():
    with MockServer({"/": Reply()}) as alive, MockServer() as dead:
        yield alive, dead


@pytest.fixture(scope="module")
def service(receivers):
    hosts = json.dumps([receiver.host for receiver in receivers])
    settings = {"trusted_hosts": hosts, "webhook_secret": SECRET, "grace_seconds": "0"}
    with instant_service("instant-0.005", **settings) as running:
        yield running


def counts(api, url):
    return api.get(url).json()["request_counts"]


def test_a_job_and_a_small_batch_get_past_a_large_batch_which_keeps_its_rows_when_cancelled(
    service,
):
    api = service.api
    small, large = bulk.upload(api, 10), bulk.start(api, bulk.upload(api, 6000))
    bulk.wait_for(api, large, 100)
    api.post("/v1/chat/completions", json=bulk.request(0)).raise_for_status()
    bulk.wait_for(api, bulk.start(api, small), 10)
    seen = api.get(f"{large}/output").text
    assert api.post(f"{large}/cancel").json()["status"] == "cancelling"
    eventually(lambda: api.get(large).json()["status"] == "cancelled")
    output, errors = (api.get(f"{large}/{half}").text for half in ("output", "errors"))
    names = [int(json.loads(line)["custom_id"]) for line in (output + errors).splitlines()]
    assert output.startswith(seen)
    assert sorted(names) == list(range(6000))
    assert 100 <= counts(api, large)["completed"] == output.count("\n") < 3000


def test_a_stopped_worker_hands_in_the_rows_that_it_has_finished_at_once():
    def answered():
        return float(re.search(r"lensq_rows_total\S+ (.*)", service.api.get("/metrics").text)[1])

    with instant_service("instant-0.3", grace_seconds="0", recovery_seconds="0.2") as service:
        url = bulk.start(service.api, bulk.upload(service.api, 8))
        done = eventually(answered)  # a second into the chunk, whose first piece is due after two
        assert service.roles["worker"].stop(patience=20) == 0
        assert eventually(lambda: counts(service.api, url)["completed"] >= done, seconds=20)


def test_a_receiver_that_never_answers_delays_no_other(service, receivers):
    (alive, dead), over = receivers, threading.Event()
    dead.routes["/"] = lambda _: over.wait() and Reply()
    for receiver in [dead] * 140 + [alive]:  # more than there are threads
        body = bulk.request(0) | {"webhook_url": f"{receiver.url}/"}
        service.api.post("/v1/jobs", json=body).raise_for_status()
    eventually(lambda: alive.received, seconds=12)
    waiting = len(dead.received)
    over.set()
    assert waiting <= 4
    assert eventually(lambda: len(dead.received) == 140)


def test_run_with_a_url_killed_and_run_again_sends_only_what_changed(service, tmp_path):
    def answers():
        lines = [json.loads(line) for line in output.read_text().splitlines()]
        assert len(lines) == 400
        return {line["input"].rpartition("/")[2]: line["text"] for line in lines}

    def newest_batches():
        found = service.api.get("/v1/batches", params={"limit": 3}).json()["data"]
        return [batch["request_counts"]["total"] for batch in found]

    (photos := tmp_path / "photos").mkdir()
    for n in range(400):
        (photos / f"{n}.png").write_bytes(Picture(8, 8, n).png())
    (output := tmp_path / "out.jsonl").touch()
    arguments = ["run", photos, "--url", service.api.base_url, "--data-dir", tmp_path, "-o", output]
    with Command(*arguments, stderr=subprocess.DEVNULL):
        eventually(output.read_text)
    assert lensq(*arguments)[0] == 0
    first = answers()
    (photos / "7.png").write_bytes(Picture(9, 8).png())
    assert lensq(*arguments)[0] == 0
    second = answers()
    assert second.pop("7.png")[:3] == "9x8"
    assert first.pop("7.png")[:3] == "8x8"
    assert second == first
    assert newest_batches()[:2] == [1, 400]
    assert newest_batches().count(400) == 1


def test_500_callers_of_whom_half_hang_up_leave_no_work_and_no_memory_behind(service):
    async def call(number):
        reader, writer = await asyncio.open_connection("127.0.0.1", service.api.base_url.port)
        body = json.dumps(bulk.request(number) | {"stream": number % 4 > 1, "user": "x" * 500})
        head = (
            f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
        )
        writer.write(f"{head}\r\nConnection: close\r\n\r\n{body}".encode())
        answer = await (reader.read() if number % 2 else asyncio.sleep(number / 1000, b""))
        writer.close()
        return answer.startswith(b"HTTP/1.1 200") and b"8x8" in answer

    async def wave():
        return sum(await asyncio.gather(*map(call, range(500))))

    def resident():
        assert asyncio.run(wave()) == 250
        assert eventually(lambda: not [*Path(service.env["LENSQ_STORE"]).glob("open/*/*")])
        return sum(
            psutil.Process(service.roles[x].pid).memory_info().rss for x in ("api", "worker")
        )

    first, _, third = resident(), resident(), resident()
    assert third - first < 30e6
    assert 'lensq_backlog_rows{model="instant-0.005"} 0.0' in service.api.get("/metrics").text
