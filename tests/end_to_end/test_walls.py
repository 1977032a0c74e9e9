"""The real roles, under a cap on memory, and what they write to their logs."""

import json
import resource

import psutil
import pytest
from PIL import Image

from benchmarks import bulk
from benchmarks.instant_service import instant_service
from lensq.infra.logs import _Json
from lensq.protocol.chat import ChatRequest
from tests.support.documents import pdf_of
from tests.support.http_mock import SECRET, MockServer, Reply
from tests.support.samples import data_url, encoded
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

MORE_MEMORY = 600 * 2**20


def asking(*urls, **more):
    content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"messages": [{"role": "user", "content": content or "Hi"}], **more}


def with_schema(schema):
    return asking(response_format={"type": "json_schema", "json_schema": {"schema": schema}})


def test_what_is_past_a_limit_is_refused_within_a_cap_on_memory_and_time():
    huge = encoded(Image.new("1", (20_000, 20_000)), "PNG")
    deep = json.loads('{"items":' * 80 + "{}" + "}" * 80)
    cases = [
        (b" " * (65 * 2**20), "64 MiB"),
        (b'{"messages": [' + b"[]," * 20_000_000 + b"[]]}", "commas and brackets"),
        (b'{"messages": ' + b"[" * 100_000, "recursion"),
        ({"messages": asking()["messages"] * 100_000}, "at most 2048"),
        (asking(*["data:,"] * 1001), "1,000 images"),
        (with_schema({"description": "x" * 2**20}), "256 KiB"),
        (with_schema(deep), "may nest"),
        (asking(data_url(huge)), "pixels"),
        (asking(data_url(pdf_of(*[""] * 10_001))), "10,000"),
    ]
    with instant_service() as service:
        service.api.post("/v1/chat/completions", json=bulk.request(0)).raise_for_status()
        roles = [psutil.Process(role.pid) for role in service.roles.values()]
        for process in [*roles, *(child for role in roles for child in role.children())]:
            process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + MORE_MEMORY,) * 2)
        for body, said in cases:
            content = body if isinstance(body, bytes) else json.dumps(body)
            answer = service.api.post("/v1/chat/completions", content=content, timeout=30)
            assert answer.status_code in (400, 413), said
            assert said in answer.text, said
        assert service.api.post("/v1/chat/completions", json=bulk.request(1)).is_success


def test_logs_name_jobs_and_hold_no_prompt_image_key_or_signed_url(capfd):
    image = bulk.request(0)["messages"][0]["content"][0]["image_url"]["url"]
    routes = {"/hook": Reply(500), "/a": lambda _: [b"HTTP/1.1 200 OK\r\nbroken header\r\n\r\n"]}
    tenants = json.dumps({"acme": {"api_keys": ["secret-key"], "webhook_secret": SECRET}})
    with (
        MockServer(routes) as web,
        instant_service(tenants=tenants, trusted_hosts=f'["{web.host}"]', log_format="json") as x,
    ):
        x.api.headers["Authorization"] = "Bearer secret-key"
        hook = {"webhook_url": f"http://me:secret@{web.host}/hook?signature=secret"}
        bodies = [asking(url, **hook) for url in (image, f"{web.url}/a?signature=secret")]
        bodies[0]["messages"].append({"role": "user", "content": "a secret prompt"})
        jobs = [x.api.post("/v1/jobs", json=body).json()["id"] for body in bodies]
        x.api.post("/v1/jobs", json={"messages": "secret"})
        eventually(lambda: "webhook_failures_total 2" in x.api.get("/metrics").text)
    text = capfd.readouterr().err
    lines = [json.loads(line) for line in text.splitlines()]
    assert {(x["tenant"], x["job"]) for x in lines if "job" in x} == {("acme", x) for x in jobs}
    assert [word for word in ("secret", image[-30:], SECRET) if word in text] == []


def test_an_unexpected_error_is_logged_by_its_place_and_kind_alone():
    given = {"messages": "secret"}
    with pytest.raises(ValueError, match="secret") as raised:
        ChatRequest(**given)
    text = _Json().formatException((raised.type, raised.value, raised.tb))
    assert "test_walls.py" in text
    assert "ValidationError" in text
    assert "secret" not in text
