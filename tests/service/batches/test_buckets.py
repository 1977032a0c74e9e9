"""Batches over a folder in S3, and watched folders, on moto's S3 and SQS."""

import io
import json
import time

import boto3
import pytest

from lensq.data.sources.formats import TABLES
from lensq.infra import s3_events
from lensq.infra.s3 import S3Path, S3RefusalError
from lensq.infra.s3_events import S3Events
from lensq.infra.settings import LOCAL_TENANT
from lensq.protocol.batch import CreateBatchRequest
from lensq.protocol.errors import JobError
from lensq.protocol.row import InputRow
from lensq.service.batches.chunks import RowResult
from lensq.service.batches.idempotency import Call
from lensq.service.batches.service import BatchService
from lensq.service.recovery import recover
from lensq.service.watch.events import take_burst
from tests.support.batch_driver import (
    advance,
    answer,
    answer_row,
    cause,
    claim,
    connect,
    jsonl,
    lines,
    row,
    run_tasks,
    settle,
    view,
    work,
)
from tests.support.buckets import Bucket, event_queue


@pytest.fixture
def box(s3, bucket):
    return Bucket(s3, bucket)


class Events:
    def __init__(self, box):
        self.box, self.url, self.sqs = box, event_queue(), boto3.client("sqs")
        box.report_to(self.url)

    def take(self, services):
        take_burst(services, S3Events(self.url))

    def repeat(self, key):
        about = {"bucket": {"name": self.box.name}, "object": {"key": key, "eTag": "old"}}
        record = {"eventVersion": "2.6", "eventName": "ObjectCreated:Put", "s3": about}
        self.sqs.send_message(QueueUrl=self.url, MessageBody=json.dumps({"Records": [record]}))

    def left(self):
        found = self.sqs.get_queue_attributes(QueueUrl=self.url, AttributeNames=["All"])
        return sum(int(x) for name, x in found["Attributes"].items() if "NumberOfMessages" in name)


@pytest.fixture
def events(box, monkeypatch):
    monkeypatch.setattr(s3_events, "QUIET_SECONDS", 0)
    return Events(box)


def recipe(box, prompt="P", **more):
    return {"prompt": prompt, "output": f"{box.url}/out", **more}


def texts(box, prefix="out/"):
    return {name: answer["text"] for name, answer in box.answers(prefix).items()}


def totals(services, tenant=LOCAL_TENANT):
    return [batch.request_counts.total for batch in BatchService(services).list(tenant)]


def start(services, url, recipe, tenant=LOCAL_TENANT):
    return BatchService(services).submit(
        tenant, CreateBatchRequest(input_url=url, recipe=recipe), Call()
    )


def test_a_folder_is_answered_as_it_was_listed_and_no_foreign_object_is_replaced(services, box):
    for key in ("in/a", "in/deep/b", "in/c", "in/changed", "in/.DS_Store", "in/", "inner/x"):
        box.put(key, key)
    box.put("out/c.json", {"text": "theirs"})
    batch = start(services, f"{box.url}/in", recipe(box))
    run_tasks(services)
    box.put("in/changed", "new")
    settle(services)
    ended, (output, [error]) = view(services, batch), lines(services, batch)
    assert texts(box) == {"a": "in/a P", "deep/b": "in/deep/b P", "c": "theirs", "changed": None}
    assert len(output) == 3
    assert cause(error)["code"] == "image_changed"
    assert ended.skipped.count == 1
    assert "out/c.json exists" in ended.errors.data[0].message
    BatchService(services).retry(LOCAL_TENANT, batch.id, Call())
    settle(services)
    assert texts(box)["changed"] == "new P"


def test_a_batch_reads_and_writes_only_what_its_tenant_was_granted(box, redis_url):
    tenants = {"t": {"api_keys": ["k"], "s3_prefixes": [f"{box.url}/t"]}}
    services = connect(f"{box.url}/t/store", redis_url, tenants=tenants)
    box.put("t/a", "a")
    box.put("t/watched/lensq.json", {})
    for url, output, said in [
        ("t2", None, "outside"),
        ("t/../u", None, "outside"),
        ("t/store/open", None, "outside"),
        ("t/a", "u", "outside"),
        ("t/a", "t/store/results", "outside"),
        ("t/in", "t/in/out", "inside the input"),
        ("t/in", "t/watched/out", "a watched folder"),
    ]:
        with pytest.raises(JobError, match=said):
            start(services, f"{box.url}/{url}", {"output": output and f"{box.url}/{output}"}, "t")
    for url in ("t", "t/a", "t/none", "t/none.jsonl"):
        start(services, f"{box.url}/{url}", {}, "t")
    settle(services)
    assert totals(services, "t") == [0, 0, 1, 1]
    assert [x.status for x in BatchService(services).list("t")] == ["failed"] * 2 + [
        "completed"
    ] * 2


def test_each_file_is_answered_once_whenever_and_however_it_came(services, box, events):
    box.put("in/before", "1")
    events.take(services)
    assert totals(services) == []
    assert events.left() == 0
    box.put("in/lensq.json", recipe(box))
    odd = {"a b.jpg": "2", "a+b.jpg": "3", "é/ü%20.jpg": "4"}
    for name, data in (odd | {".DS_Store": "", "folder/": "", "notes.json": ""}).items():
        box.put(f"in/{name}", data)
    box.put_in_parts("in/large", "5")
    box.put("inner/x", "")
    for _ in range(3):  # again while they wait, and again once they are answered
        events.take(services)
        run_tasks(services)
        for key in ("in/a+b.jpg", "in/lensq.json", "in/deleted"):
            events.repeat(key)
        if _:
            settle(services)
    expected = odd | {"before": "1", "large": "5"}
    assert texts(box) == {name: f"{data} P" for name, data in expected.items()}
    assert sum(totals(services)) == 5
    assert box.answers()["before"] == {
        "input": f"{box.url}/in/before",
        "text": "1 P",
        "error": None,
        "finish_reason": "stop",
    }


def test_a_burst_of_uploads_becomes_one_batch(services, box, events):
    box.put("in/lensq.json", recipe(box))
    events.take(services)
    settle(services)
    for n in range(25):
        box.put(f"in/{n}", "x")
    events.take(services)
    run_tasks(services)
    assert totals(services) == [25]
    assert events.left() == 0


def test_the_answer_to_an_old_upload_never_replaces_that_to_a_newer(services, box, events):
    box.put("in/lensq.json", recipe(box))
    box.put("in/a", "old")
    events.take(services)
    run_tasks(services)
    [(full_id, slow)] = claim(services)
    stale = answer_row(services, slow, slow.rows[0])
    box.put("in/a", "new")
    events.take(services)
    settle(services)
    slow.commit([stale])
    work(services, [(full_id, slow)])
    assert texts(box) == {"a": "new P"}
    assert totals(services) == [1, 1]


def test_a_recipe_that_asks_something_else_answers_all_anew_but_for_nested_folders(
    services, box, events
):
    box.put("in/own/lensq.json", recipe(box, "own", output=f"{box.url}/own"))
    for key in ("in/a", "in/own/b"):
        box.put(key, "x")
    for prompt, spaces, finishes in [
        ("P", 0, True),
        ("Q", 0, False),
        ("R", 0, True),
        ("R", 1, True),
    ]:
        box.put("in/lensq.json", json.dumps(recipe(box, prompt)) + " " * spaces)
        events.take(services)
        (settle if finishes else run_tasks)(services)
    assert texts(box) == {"a": "x R"}
    assert texts(box, "own/") == {"b": "x own"}
    statuses = [batch.status for batch in BatchService(services).list(LOCAL_TENANT)]
    assert statuses == ["completed", "cancelled", "completed", "completed"]


def test_a_dropped_jsonl_becomes_a_batch_whose_files_land_in_the_output(services, box, events):
    box.put("in/rows.jsonl", jsonl([row("a"), row("a")]))
    box.put("in/lensq.json", recipe(box))
    for _ in range(2):
        events.take(services)
        settle(services)
        events.repeat("in/rows.jsonl")
    assert totals(services) == [2]
    assert box.answers()["rows.jsonl"]["status"] == "completed"
    files = [
        json.loads(box.get(f"out/rows.jsonl.{output_kind}.jsonl"))
        for output_kind in ("output", "errors")
    ]
    assert [line["line"] for line in files] == [1, 2]


@pytest.mark.parametrize(
    ("broken", "said"),
    [
        (lambda _: "{", "EOF while parsing"),
        (lambda _: {"prompt": "P"}, 'needs an "output"'),
        (lambda box: recipe(box, model="gpt"), "not served"),
        (lambda box: recipe(box, schema={"type": "strng"}), "schema cannot be enforced"),
        (lambda box: recipe(box, output=f"{box.url}/in/out"), "inside the input"),
        (lambda box: recipe(box, output=f"{box.url}/other/out"), "a watched folder"),
        (lambda box: recipe(box, output="s3://no-such-bucket"), "NoSuchBucket"),
    ],
)
def test_a_broken_recipe_is_reported_beside_it_until_it_is_mended(
    services, box, events, broken, said
):
    box.put("other/lensq.json", recipe(box))
    box.put("in/lensq.json", broken(box))
    box.put("in/a", "x")
    events.take(services)
    settle(services)
    assert said in json.loads(box.get("in/lensq.error.json"))["message"]
    assert texts(box) == {}
    box.put("in/lensq.json", recipe(box))
    events.take(services)
    settle(services)
    assert box.keys("in/") == ["a", "lensq.json"]
    assert texts(box) == {"a": "x P"}


def test_a_folder_is_watched_for_the_one_tenant_that_it_is_granted_to(
    tmp_path, redis_url, box, events
):
    grants = {"a": ["a", "both", "out"], "b": ["both"]}
    tenants = {
        name: {"api_keys": [name], "s3_prefixes": [f"{box.url}/{x}" for x in prefixes]}
        for name, prefixes in grants.items()
    }
    services = connect(tmp_path, redis_url, tenants=tenants)
    for folder in ("a", "both", "nobody"):
        box.put(f"{folder}/lensq.json", recipe(box))
        box.put(f"{folder}/{folder}", "x")
    events.take(services)
    settle(services)
    assert texts(box) == {"a": "x P"}
    assert totals(services, "a") == [1]
    assert totals(services, "b") == []
    assert b"one tenant only" in box.get("both/lensq.error.json")
    assert box.keys("nobody/") == ["lensq.json", "nobody"]


def test_a_message_stays_until_its_work_is_stored(tmp_path, redis_url, box, events):
    box.put("in/lensq.json", recipe(box))
    box.put("elsewhere", "x")
    events.sqs.send_message(QueueUrl=events.url, MessageBody="not an event")
    events.take(connect("s3://no-such-bucket", redis_url))
    assert events.left() == 2


def test_a_late_answer_to_an_old_recipe_replaces_none_to_the_new(services, box, events):
    box.put("in/a", "x")
    box.put("in/lensq.json", recipe(box, "old"))
    events.take(services)
    run_tasks(services)
    [(full_id, slow)] = claim(services)
    slow.commit([answer_row(services, slow, slow.rows[0])])
    box.put("in/lensq.json", recipe(box, "new"))
    events.take(services)
    settle(services)
    work(services, [(full_id, slow)])
    assert texts(box) == {"a": "x new"}


def test_files_are_answered_once_what_broke_their_recipe_is_put_right(services, box, events, s3):
    later = Bucket(s3, f"{box.name}-later")
    box.put("in/lensq.json", recipe(later))
    box.put("in/a", "x")
    events.take(services)
    s3.create_bucket(Bucket=later.name)
    box.put("in/b", "y")
    events.take(services)
    settle(services)
    assert texts(later) == {"a": "x P", "b": "y P"}


def test_an_object_that_s3_refuses_fails_alone_in_its_burst(services, box, events, monkeypatch):
    def refusing(method):
        def call(path, *arguments, **options):
            if path.key == "in/locked":
                raise S3RefusalError("AccessDenied", "")
            return method(path, *arguments, **options)

        return call

    box.put("in/lensq.json", recipe(box))
    events.take(services)
    settle(services)
    for name in ("head", "read"):
        monkeypatch.setattr(S3Path, name, refusing(getattr(S3Path, name)))
    for key in ("in/a", "in/locked"):
        box.put(key, "x")
    events.take(services)
    settle(services)
    assert texts(box) == {"a": "x P", "locked": None}
    assert "AccessDenied" in box.answers()["locked"]["error"]["message"]


def test_work_that_never_ran_replaces_no_answer(services, box, monkeypatch):
    box.put("in/a", "x")
    box.put("rows.jsonl", jsonl([row("a")]))
    for is_late in (False, True):
        batches = [start(services, f"{box.url}/{x}", recipe(box)) for x in ("in", "rows.jsonl")]
        run_tasks(services)
        with monkeypatch.context() as patch:
            patch.setattr(
                time, "time", lambda now=time.time, late=is_late: now() + late * 8 * 86400
            )
            recover(services)
            run_tasks(services)
        settle(services)
    assert [view(services, batch).status for batch in batches] == ["expired"] * 2
    assert box.answers()["a"]["text"] == "x P"
    assert box.answers()["rows.jsonl"]["status"] == "completed"


def test_a_document_is_written_whole_once_its_last_page_is_in(services, box):
    box.put("in/a", "x")
    batch = start(services, f"{box.url}/in", recipe(box))
    run_tasks(services)
    [(_, chunk)] = claim(services)
    for page in (3, 1, 2):
        assert texts(box) == {}
        chunk.commit([RowResult(chunk.rows[0], answer(f"p{page}"), page, [1, 2, 3])])
        advance(services, f"{LOCAL_TENANT}/{batch.id}")
    assert texts(box) == {"a": "p1\n\np2\n\np3"}


def test_rows_whose_model_is_withdrawn_before_planning_get_that_as_their_answer(services, box):
    box.put("in/a", "x")
    batch = start(services, f"{box.url}/in", recipe(box, model="m"))
    services.settings.models = ["other"]
    settle(services)
    assert view(services, batch).status == "completed"
    assert box.answers()["a"]["error"]["code"] == "model_not_found"


def test_a_prefix_skips_and_counts_recycle_bins(services, box):
    for key in ("in/a", "in/#recycle/b", "in/deep/$RECYCLE.BIN/S-1/c", "in/#snapshot/1/a"):
        box.put(key, key)
    batch = start(services, f"{box.url}/in", recipe(box))
    settle(services)
    assert texts(box) == {"a": "in/a P"}
    assert view(services, batch).skipped.count == 3


def test_a_watched_folder_takes_no_image_rows_or_recipe_from_a_recycle_bin(services, box, events):
    box.put("in/lensq.json", recipe(box))
    events.take(services)
    settle(services)
    box.put("in/a", "a")
    box.put("in/#recycle/b", "b")
    box.put("in/#recycle/rows.jsonl", jsonl([row("c")]))
    box.put("in/@Recycle/old/lensq.json", recipe(box, "Old"))
    box.put("in/@Recycle/old/d", "d")
    while events.left():
        events.take(services)
    settle(services)
    assert box.keys("out/") == ["a.json"]


def test_a_retry_of_a_watched_batch_stamps_its_answers(services, box, events):
    box.put("in/a", "x")
    box.put("in/lensq.json", recipe(box))
    events.take(services)
    run_tasks(services)
    [(_, chunk)] = claim(services)
    chunk.commit([RowResult(chunk.rows[0], JobError("engine_error", "").problem)])
    advance(services, chunk.key.batch)
    assert texts(box) == {"a": None}
    BatchService(services).retry(LOCAL_TENANT, chunk.key.batch.partition("/")[2], Call())
    settle(services)
    assert texts(box) == {"a": "x P"}
    assert S3Path(box.name, "out/a.json").head().metadata["lensq-stamp"]


def read_urls(file):
    for line, url in enumerate(file.read().decode().split(), 1):
        yield InputRow(custom_id=url, image_url=url).numbered(line)


def test_a_new_input_format_needs_only_its_reader_and_an_entry(services, box, events, monkeypatch):
    monkeypatch.setitem(TABLES, ".urls", read_urls)
    table = f"{box.url}/a {box.url}/b".encode()
    for key, data in {"a": "1", "b": "2", "in/t.urls": table, "in/lensq.json": recipe(box)}.items():
        box.put(key, data)
    events.take(services)
    start(services, f"{box.url}/in/t.urls", {})
    file = services.files.upload(LOCAL_TENANT, io.BytesIO(table), "t.urls", "batch", 3600)
    request = CreateBatchRequest(input_file_id=file.id, recipe={})
    BatchService(services).submit(LOCAL_TENANT, request, Call())
    settle(services)
    batches = BatchService(services).list(LOCAL_TENANT)
    assert [batch.request_counts.completed for batch in batches] == [2, 2, 2]
