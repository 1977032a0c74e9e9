"""The API over real HTTP, with no worker."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest

from lensq.api import dependencies, waiting
from tests.support.waiting import eventually

HI = {"messages": [{"role": "user", "content": "Hi"}]}
OTHER = {"Authorization": "Bearer other-key"}


def sdk(api, key="acme-key"):
    return openai.OpenAI(
        base_url=f"{api.base_url}/v1", api_key=key, _strict_response_validation=True
    )


def refusal(response):
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return response.status_code, error["code"]


def listed(api):
    return api.get("/v1/jobs").json()["data"]


def test_a_job_can_be_submitted_read_cancelled_and_deleted(api):
    submitted = api.post("/v1/jobs", json=HI | {"metadata": {"file": "a.jpg"}})
    job = submitted.json()
    url = f"/v1/jobs/{job['id']}"
    assert submitted.status_code == 202
    assert api.get(url).json() == job
    assert job | {"id": "", "created_at": 0} == {
        "id": "",
        "object": "job",
        "status": "queued",
        "created_at": 0,
        "model": "a/b@r1",
        "metadata": {"file": "a.jpg"},
        "result": None,
        "error": None,
    }
    assert api.post(f"{url}/cancel").json() == job | {"status": "cancelled"}
    assert api.delete(url).json() == {"id": job["id"], "object": "job", "deleted": True}
    assert refusal(api.get(url)) == refusal(api.delete(url)) == (404, "job_not_found")


def test_jobs_are_listed_in_pages(api):
    ids = sorted(api.post("/v1/jobs", json=HI).json()["id"] for _ in range(5))
    api.post(f"/v1/jobs/{ids[1]}/cancel")
    api.delete(f"/v1/jobs/{ids.pop(2)}")
    first = api.get("/v1/jobs", params={"limit": 3}).json()
    second = api.get("/v1/jobs", params={"limit": 3, "after": first["last_id"]}).json()
    assert [job["id"] for job in first["data"] + second["data"]] == ids
    assert (first["has_more"]) is True
    assert (second["has_more"]) is False


def test_another_tenants_job_does_not_exist(api):
    url = f"/v1/jobs/{api.post('/v1/jobs', json=HI).json()['id']}"
    for method, path in [("GET", url), ("DELETE", url), ("POST", f"{url}/cancel")]:
        assert refusal(api.request(method, path, headers=OTHER)) == (404, "job_not_found")
    assert api.get("/v1/jobs", headers=OTHER).json()["data"] == []
    assert api.get(url, headers={"Authorization": "bearer acme-key-2"}).json()["status"] == "queued"


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer wrong", "Basic acme-key"])
def test_every_route_but_health_needs_a_key(api, header):
    routes = api.get("/openapi.json").json()["paths"]
    assert len(routes) >= 8
    for path, methods in routes.items():
        for method in methods:
            response = api.request(method, path, headers={"Authorization": header})
            assert response.status_code == (
                200 if path in ("/healthz", "/readyz", "/metrics") else 401
            ), path


def test_without_keys_only_local_callers_are_served(serve):
    api = serve()
    assert api.post("/v1/jobs", json=HI, headers={"Origin": str(api.base_url)}).status_code == 202
    assert api.get("/v1/jobs", headers={"Host": "[::1]:80"}).status_code == 200
    for headers in ({"Host": "site.example"}, {"Host": "["}, {"Origin": "https://site.example"}):
        assert refusal(api.post("/v1/jobs", json=HI, headers=headers)) == (403, "foreign_origin")


def test_an_idempotency_key_gives_one_job_and_a_409_for_another_body(api):
    def post(body):
        return api.post("/v1/jobs", json=body, headers={"Idempotency-Key": "k"})

    with ThreadPoolExecutor(6) as threads:
        assert len({x.json()["id"] for x in threads.map(post, [HI] * 6)}) == 1
    assert refusal(post(HI | {"seed": 1})) == (409, "idempotency_conflict")


def test_prefer_wait_returns_when_the_job_ends_or_the_time_is_up(api, monkeypatch):
    monkeypatch.setattr(waiting, "POLL_SECONDS", 600)  # so only a wake-up can end the wait
    job = api.post("/v1/jobs", json=HI, headers={"Prefer": "respond-async, wait=1"})
    assert job.json()["status"] == "queued"
    assert job.elapsed.total_seconds() >= 1
    url = f"/v1/jobs/{job.json()['id']}"
    cancel = threading.Timer(0.3, api.post, [f"{url}/cancel"])
    cancel.start()
    assert api.get(url, headers={"Prefer": "wait=600"}).json()["status"] == "cancelled"
    cancel.join()


@pytest.mark.parametrize(
    ("key", "status"), [({}, "cancelled"), ({"Idempotency-Key": "k"}, "queued")]
)
def test_hanging_up_on_a_chat_completion_cancels_it_unless_it_has_a_key(api, key, status):
    with pytest.raises(httpx2.ReadTimeout):
        api.post("/v1/chat/completions", json=HI, headers=key, timeout=1)
    [job] = eventually(lambda: listed(api))
    assert api.get(f"/v1/jobs/{job['id']}", headers={"Prefer": "wait=1"}).json()["status"] == status


def test_an_api_that_stops_answers_those_who_wait(api, tmp_path):
    with ThreadPoolExecutor(2) as threads:
        job = threads.submit(api.post, "/v1/jobs", json=HI, headers={"Prefer": "wait=600"})
        chat = threads.submit(api.post, "/v1/chat/completions", json=HI)
        eventually(lambda: len(listed(api)) == 2)
        api.server.should_exit = True
    assert job.result().status_code == 202
    assert refusal(chat.result()) == (503, "api_stopping")
    assert [path.name for path in tmp_path.glob("open/*/*")] == [job.result().json()["id"]]


def test_the_openapi_document_describes_the_request(api):
    document = api.get("/openapi.json").json()
    body = document["paths"]["/v1/jobs"]["post"]["requestBody"]["content"]["application/json"]
    name = body["schema"]["properties"]["messages"]["items"]["$ref"].rpartition("/")[2]
    assert document["components"]["schemas"][name]["required"] == ["role", "content"]


def test_the_sdk_lists_models_and_gets_its_own_errors(api):
    client = sdk(api)
    assert [model.id for model in client.models.list()] == ["a/b@r1", "c"]
    assert client.models.retrieve("a/b").id == "a/b@r1"
    with pytest.raises(openai.NotFoundError, match="try a/b@r1, c"):
        client.chat.completions.create(model="gpt", **HI)
    with pytest.raises(openai.AuthenticationError):
        sdk(api, "wrong").models.list()


def part(**content):
    return {"messages": [{"role": "user", "content": [content]}]}


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"stream": True}, "stream"),
        ({"webhook_url": "https://example.invalid"}, "webhook_url"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"max_token": 5}, "max_token"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 5, "max_completion_tokens": 6}, "max_completion_tokens"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_logprobs": 3}, "logprobs"),
        ({"stop": ""}, "stop"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": "x", "name": "y"}]}, "messages[0].name"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "JSON"),
        (part(type="input_audio"), "input_audio"),
        (part(type="image_url", image_url={"url": "a.jpg"}), "messages[0].content[0]"),
        (
            part(type="image_url", image_url={"url": "", "detail": "x"}),
            "content[0].image_url.detail",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(api, body, named):
    response = api.post("/v1/jobs", content=json.dumps(HI | body))
    assert refusal(response)[0] == 400
    assert named in response.json()["error"]["message"]
    assert listed(api) == []


def test_parameters_that_ask_for_nothing_are_accepted(api):
    echoed = {"role": "assistant", "content": "x", "refusal": None, "annotations": []}
    neutral = {"n": 1, "stream": False, "presence_penalty": 0.0, "stop": None, "temperature": 1}
    body = {"messages": [{"role": "developer", "content": "y"}, echoed], **neutral}
    assert api.post("/v1/jobs", json=body).status_code == 202


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff\xfe", b"[" * 100_000], ids=len)
def test_a_body_that_is_no_request_is_a_400(api, body):
    assert refusal(api.post("/v1/jobs", content=body)) == (400, "invalid_request")


def test_a_body_over_the_limit_is_a_413_with_or_without_a_length(api, monkeypatch):
    monkeypatch.setattr(dependencies, "MAX_BODY_BYTES", 100)
    for content in (b" " * 101, iter([b" " * 60] * 2)):
        assert refusal(api.post("/v1/jobs", content=content)) == (413, "request_too_large")


def test_odd_paths_get_errors_in_openais_shape(api):
    assert refusal(api.get("/v1/nothing")) == (404, "invalid_route")
    assert refusal(api.get("/v1/jobs/%2E%2E")) == (404, "job_not_found")
    assert refusal(api.get("/v1/jobs?after=../other")) == (400, "invalid_request")


def test_without_its_store_the_api_is_alive_but_accepts_nothing(serve, s3):
    api = serve(store="s3://no-such-bucket")
    assert api.get("/healthz").status_code == 200
    for response in (api.get("/readyz"), api.post("/v1/jobs", json=HI)):
        assert refusal(response) == (503, "store_unavailable")


def test_a_tenant_with_too_much_open_work_is_told_to_wait_and_no_other_is(serve):
    tenants = {name: {"api_keys": [f"{name}-key"]} for name in ("acme", "other")}
    api, once = (
        serve(tenants=tenants, max_open_jobs=2, max_open_batches=2),
        {"Idempotency-Key": "k"},
    )
    file = api.post("/v1/files", data={"purpose": "batch"}, files={"file": b""}).json()
    for url, body in [("/v1/batches", {"input_file_id": file["id"]}), ("/v1/jobs", HI)]:
        first, _ = (api.post(url, json=body, headers=x).raise_for_status() for x in (once, {}))
        refused = api.post(url, json=body)
        assert refusal(refused) == (429, "too_many_open")
        assert refused.headers["Retry-After"] == "10"
        assert api.post(url, json=body, headers=once).json() == first.json()
        api.delete(f"{url}/{first.json()['id']}")
        assert api.post(url, json=body).is_success
    assert api.post("/v1/jobs", json=HI, headers=OTHER).is_success


def test_no_request_reads_a_local_path(api, tmp_path):
    (path := tmp_path / "a.json").write_text("{}")
    schema = {"$ref": path.as_uri()}
    for url, body in [
        *(
            ("/v1/jobs", part(type="image_url", image_url={"url": x}))
            for x in (str(path), path.as_uri())
        ),
        ("/v1/jobs", part(type="file", file={"file_id": f"file-/../../{path.name}"})),
        ("/v1/jobs", HI | {"model": str(tmp_path)}),
        ("/v1/batches", {"input_url": str(path), "recipe": {}}),
        ("/v1/batches", {"input_file_id": f"../../{path.name}"}),
    ]:
        assert api.post(url, json=body).status_code in (400, 404), body
    file = api.post("/v1/files", data={"purpose": "batch"}, files={"file": b""}).json()
    order = {"input_file_id": file["id"], "recipe": {"schema": schema}}
    assert refusal(api.post("/v1/batches", json=order)) == (400, "invalid_schema")
