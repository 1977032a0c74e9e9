"""Each way into a batch, through `lensq up` with Redis, Celery, moto's S3 and SQS, and the SDK."""

import csv
import json

import httpx2
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from examples.local_service import local_service
from lensq.media.images import pictures_of
from tests.support.batch_driver import cause, jsonl
from tests.support.buckets import Bucket, event_queue
from tests.support.commands import lensq
from tests.support.documents import pdf_of, tiff_of
from tests.support.http_mock import SECRET, MockServer, Reply
from tests.support.samples import TOKENS, Picture, ask, data_url, encoded, expected_text, for_api
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

PICTURES = [Picture(40 + n, 30, n, "low") for n in range(3)]
RECIPE = {"prompt": "Hi", "detail": "low", "max_tokens": TOKENS}
TWO_PAGES = tiff_of(*(picture.image() for picture in PICTURES[:2]))
FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
FLAG["additionalProperties"] = False


@pytest.fixture(scope="module")
def web():
    with MockServer({"/hook": Reply(), "/a.png": Reply(200, PICTURES[2].png())}) as server:
        yield server


@pytest.fixture(scope="module")
def box(s3):
    s3.create_bucket(Bucket="batches")
    return Bucket(s3, "batches")


@pytest.fixture(scope="module")
def api(tiny, box, web, s3):
    s3.create_bucket(Bucket="batches-store")
    box.report_to(queue := event_queue())
    acme = {"api_keys": ["key"], "s3_prefixes": [box.url], "webhook_secret": SECRET}
    env = {
        "LENSQ_STORE": "s3://batches-store",
        "LENSQ_TENANTS": json.dumps({"acme": acme, "other": {"api_keys": ["other"]}}),
        "LENSQ_TRUSTED_HOSTS": json.dumps([web.host]),
        "LENSQ_S3_EVENTS_QUEUE_URL": queue,
    }
    with local_service("--model", tiny, "--dtype", "float32", env=env) as client:
        client.headers["Authorization"] = "Bearer key"
        yield client


@pytest.fixture
def sdk(api):
    options = {"webhook_secret": SECRET, "_strict_response_validation": True}
    return openai.OpenAI(base_url=f"{api.base_url}/v1", api_key="key", **options)


@pytest.fixture
def texts(tiny):
    return [expected_text(tiny, picture, "Hi") for picture in PICTURES]


def row(name, *images, **more):
    parts = [{"url": x} if isinstance(x, str) else x for x in images]
    messages = for_api(ask(*parts, "Hi"))
    for part in messages[0]["content"][:-1]:
        part["image_url"]["detail"] = "low"
    body = {"messages": messages, "max_tokens": TOKENS, **more}
    return {"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body}


def create(sdk, content, **options):
    file = sdk.files.create(file=("rows é.jsonl", content), purpose="batch")
    return sdk.batches.create(
        input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h", **options
    )


def ended(sdk, batch_id):
    eventually(lambda: sdk.batches.retrieve(batch_id).status == "completed")
    batch = sdk.batches.retrieve(batch_id)
    contents = (
        x and sdk.files.content(x).text for x in (batch.output_file_id, batch.error_file_id)
    )
    lines = [[json.loads(line) for line in (text or "").splitlines()] for text in contents]
    return batch, *lines


def text_by_name(output):
    bodies = {line["custom_id"]: line["response"]["body"] for line in output}
    return {name: body["choices"][0]["message"]["content"] for name, body in bodies.items()}


def event_for(sdk, web, subject):
    sent = eventually(lambda: [x for x in web.received if subject.encode() in x.body])
    return sdk.webhooks.unwrap(sent[0].body, sent[0].headers)


def test_the_sdk_runs_a_file_of_good_and_bad_rows_and_retries_those_that_failed(
    sdk, api, box, web, texts
):
    uploaded = sdk.files.create(file=PICTURES[1].png(), purpose="vision")
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": FLAG}}
    rows = [
        row("inline\u2028", PICTURES[0]),
        row("uploaded", uploaded.id),
        row("web", f"{web.url}/a.png"),
        row("missing", f"{box.url}/late.png"),
        row("no image", data_url(b"text")),
        row("too long", PICTURES[0], max_tokens=10**6),
        row("web", PICTURES[0]),
        row("cut off", PICTURES[0], response_format=form, max_tokens=2),
    ]
    content = b"\xef\xbb\xbf" + (jsonl(rows) + b"\n{\n").replace(b"\n", b"\r\n")
    made = create(sdk, content, extra_body={"webhook_url": f"{web.url}/hook"}, metadata={"a": "b"})
    batch, output, errors = ended(sdk, made.id)
    assert text_by_name(output) == dict(
        zip(["inline\u2028", "uploaded", "web"], texts, strict=True)
    )
    assert {line["line"]: cause(line)["code"] for line in errors} == {
        4: "image_unavailable",
        5: "unsupported_image",
        6: "context_length_exceeded",
        7: "duplicate_custom_id",
        8: "unfinished_json",
        10: "invalid_json_line",
    }
    counts = batch.request_counts
    assert counts.total == 9
    assert counts.completed == 3
    assert counts.failed == 6
    assert counts.cut_off == 4
    assert event_for(sdk, web, batch.id).type == "batch.completed"

    box.put("late.png", PICTURES[0].png())
    again, output, errors = ended(sdk, api.post(f"/v1/batches/{batch.id}/retry").json()["id"])
    assert text_by_name(output) == {"missing": texts[0]}
    assert len(errors) == 5
    assert [x.id for x in sdk.batches.list(limit=1)][:2] == [again.id, batch.id]


def test_files_are_listed_read_and_deleted_by_their_tenant_alone(sdk, api):
    expiry = {"anchor": "created_at", "seconds": 3600}
    files = [
        sdk.files.create(file=x, purpose="user_data", expires_after=expiry) for x in (b"a", b"")
    ]
    assert [(x.bytes, x.expires_at - x.created_at) for x in files] == [(1, 3600), (0, 3600)]
    for order, step in [("asc", 1), ("desc", -1)]:
        assert list(sdk.files.list(purpose="user_data", order=order, limit=1)) == files[::step]
    assert sdk.files.content(sdk.files.wait_for_processing(files[0].id).id).read() == b"a"
    batch, other = create(sdk, b""), sdk.with_options(api_key="other")
    for call in (
        lambda: other.files.content(files[0].id),
        lambda: other.files.delete(files[0].id),
        lambda: other.batches.cancel(batch.id),
        lambda: other.chat.completions.create(model=None, **row("", files[0].id)["body"]),
        lambda: sdk.files.retrieve(sdk.files.delete(files[0].id).id),
    ):
        with pytest.raises(openai.NotFoundError):
            call()
    assert list(other.files.list()) == list(other.batches.list()) == []


def test_a_retry_by_the_stock_sdk_does_not_make_a_second_batch(sdk):
    class LosesOneReply(httpx2.HTTPTransport):
        def handle_request(self, request):
            response = super().handle_request(request)
            if request.url.path == "/v1/batches" and not lost:
                lost.append(json.loads(response.read())["id"])
                raise httpx2.ReadError("the reply was lost")
            return response

    lost = []
    client = sdk.with_options(http_client=httpx2.Client(transport=LosesOneReply()))
    assert [create(client, b"").id] == lost


def test_a_prefix_gives_a_row_for_each_file_and_page(sdk, api, box, texts):
    box.put("prefix/a b+é.png", PICTURES[2].png())
    box.put("prefix/scan.tif", TWO_PAGES)
    order = {"input_url": f"{box.url}/prefix", "recipe": RECIPE}
    batch, output, _ = ended(sdk, api.post("/v1/batches", json=order).json()["id"])
    names = [f"{box.url}/prefix/{x}" for x in ("scan.tif#page=1", "scan.tif#page=2", "a b+é.png")]
    assert (text_by_name(output), batch.request_counts.total) == (dict(zip(names, texts)), 3)  # noqa: B905


def test_a_watched_folder_answers_what_was_there_and_what_is_dropped(sdk, box, web, texts):
    box.put("in/early.png", PICTURES[0].png())
    box.put(
        "in/lensq.json", RECIPE | {"output": f"{box.url}/out", "webhook_url": f"{web.url}/hook"}
    )
    eventually(box.answers)
    box.put_in_parts("in/é +.tif", TWO_PAGES)
    box.put("in/rows.jsonl", jsonl([row("a", PICTURES[2])]))
    eventually(lambda: len(box.keys("out/")) == 5)
    answers = box.answers()
    assert answers["early.png"]["text"] == texts[0]
    assert [(x["page"], x["text"]) for x in answers["é +.tif"]["pages"]] == [
        *enumerate(texts[:2], 1)
    ]
    assert text_by_name([json.loads(box.get("out/rows.jsonl.output.jsonl"))]) == {"a": texts[2]}
    assert event_for(sdk, web, answers["rows.jsonl"]["id"]).type == "batch.completed"


def test_a_job_sees_every_page_of_a_pdf_in_order_and_tells_its_webhook(sdk, api, web):
    pdf = pdf_of("", "/Rotate 90")
    pages = [data_url(encoded(page, "PNG")) for page in pictures_of(pdf)]
    whole, apart = (
        api.post(
            "/v1/jobs", json=row("", *urls, **more)["body"], headers={"Prefer": "wait=99"}
        ).json()
        for urls, more in [([data_url(pdf)], {"webhook_url": f"{web.url}/hook"}), (pages, {})]
    )
    assert whole["result"]["choices"] == apart["result"]["choices"]
    assert event_for(sdk, web, whole["id"]).type == "job.completed"
    url = f"/v1/jobs/{whole['id']}"
    eventually(lambda: api.get(url).json()["webhook"]["status"] == "delivered")
    api.post(f"{url}/webhook").raise_for_status()
    assert eventually(lambda: len(api.get(url).json()["webhook"]["attempts"]) == 2)


def test_run_with_a_url_makes_a_spreadsheet_of_local_files_and_a_prefix(api, box, tmp_path):
    box.put("run/a.png", PICTURES[0].png())
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "b.pdf").write_bytes(pdf_of("", ""))
    (tmp_path / "in" / "c.txt").write_text("text")
    (tmp_path / "schema.json").write_text(json.dumps(FLAG), "utf-8-sig")
    server = ["--url", api.base_url, "--api-key", "key", "--data-dir", "kept", "--detail", "low"]
    asked = ["in", f"{box.url}/run", "--schema", "schema.json", "-o", "out.csv"]
    code, _, err = lensq("run", *asked, *server, cwd=tmp_path)
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        found = sorted(
            (x["input"], x["page"], x["ok"], x["error"][:11]) for x in csv.DictReader(file)
        )
    assert code == 1, err
    assert "4/4 rows, 1 failed" in err, err
    assert [(name, page, ok in ("true", "false"), error) for name, page, ok, error in found] == [
        ("in/b.pdf", "1", True, ""),
        ("in/b.pdf", "2", True, ""),
        ("in/c.txt", "", False, "unsupported"),
        (f"{box.url}/run/a.png", "", True, ""),
    ]


def test_the_metrics_add_up_the_work_of_the_whole_service(api, tiny):
    def metrics():
        families = text_string_to_metric_families(api.get("/metrics").text)
        return {sample.name: sample.value for family in families for sample in family.samples}

    body = row("", PICTURES[0])["body"]
    usages = [api.post("/v1/chat/completions", json=body).json()["usage"] for _ in range(2)]
    made = sum(usage["completion_tokens"] for usage in usages)
    eventually(lambda: metrics()["lensq_output_tokens_total"] >= made)
    names = ("cached_tokens", "engine_busy_seconds", "engine_idle_seconds", "rows")
    eventually(lambda: all(metrics()[f"lensq_{name}_total"] > 0 for name in names))
    assert metrics()["lensq_workers"] == 1
    assert metrics()["lensq_fallback_workers"] == 0
