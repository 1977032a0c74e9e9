"""Batches over a folder in S3, and watched folders, on moto's S3 and SQS."""

import json
import time

import boto3
import pytest

from lensq.infra import s3_events
from lensq.infra.s3 import S3Path, S3RefusalError
from lensq.infra.s3_events import S3Events
from lensq.infra.settings import LOCAL_TENANT
from lensq.jobs.bulk import advancing
from lensq.jobs.bulk.chunks import Result
from lensq.jobs.bulk.life import Batches
from lensq.jobs.bulk.order import Order
from lensq.jobs.bulk.repeats import Call
from lensq.jobs.bulk.watching import take_burst
from lensq.jobs.errors import JobError
from lensq.jobs.recovery import recover
from tests.bulk.buckets import Bucket, event_queue
from tests.bulk.driver import (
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


@pytest.fixture
def box(s3, bucket):
    return Bucket(s3, bucket)


class Events:
    def __init__(self, box):
        self.box, self.url, self.sqs = box, event_queue(), boto3.client("sqs")
        box.report_to(self.url)

    def take(self, jobs):
        take_burst(jobs, S3Events(self.url))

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


def totals(jobs, tenant=LOCAL_TENANT):
    return [batch.request_counts.total for batch in Batches(jobs).list(tenant)]


def start(jobs, url, recipe, tenant=LOCAL_TENANT):
    return Batches(jobs).submit(tenant, Order(input_url=url, recipe=recipe), Call())


def test_a_folder_is_answered_as_it_was_listed_and_no_foreign_object_is_replaced(jobs, box):
    for key in ("in/a", "in/deep/b", "in/c", "in/changed", "in/.DS_Store", "in/", "inner/x"):
        box.put(key, key)
    box.put("out/c.json", {"text": "theirs"})
    batch = start(jobs, f"{box.url}/in", recipe(box))
    run_tasks(jobs)
    box.put("in/changed", "new")
    settle(jobs)
    ended, (output, [error]) = view(jobs, batch), lines(jobs, batch)
    assert texts(box) == {"a": "in/a P", "deep/b": "in/deep/b P", "c": "theirs", "changed": None}
    assert (len(output), cause(error)["code"], ended.skipped.count) == (3, "image_changed", 1)
    assert "out/c.json exists" in ended.errors.data[0].message
    Batches(jobs).retry(LOCAL_TENANT, batch.id, Call())
    settle(jobs)
    assert texts(box)["changed"] == "new P"


def test_a_batch_reads_and_writes_only_what_its_tenant_was_granted(box, redis_url):
    tenants = {"t": {"api_keys": ["k"], "s3_prefixes": [f"{box.url}/t"]}}
    jobs = connect(f"{box.url}/t/store", redis_url, tenants=tenants)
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
            start(jobs, f"{box.url}/{url}", {"output": output and f"{box.url}/{output}"}, "t")
    for url in ("t", "t/a", "t/none", "t/none.jsonl"):
        start(jobs, f"{box.url}/{url}", {}, "t")
    settle(jobs)
    assert totals(jobs, "t") == [0, 0, 1, 1]
    assert [x.status for x in Batches(jobs).list("t")] == ["failed"] * 2 + ["completed"] * 2


def test_each_file_is_answered_once_whenever_and_however_it_came(jobs, box, events):
    box.put("in/before", "1")
    events.take(jobs)
    assert (totals(jobs), events.left()) == ([], 0)
    box.put("in/lensq.json", recipe(box))
    odd = {"a b.jpg": "2", "a+b.jpg": "3", "é/ü%20.jpg": "4"}
    for name, data in (odd | {".DS_Store": "", "folder/": "", "notes.json": ""}).items():
        box.put(f"in/{name}", data)
    box.put_in_parts("in/large", "5")
    box.put("inner/x", "")
    for _ in range(3):  # again while they wait, and again once they are answered
        events.take(jobs)
        run_tasks(jobs)
        for key in ("in/a+b.jpg", "in/lensq.json", "in/deleted"):
            events.repeat(key)
        if _:
            settle(jobs)
    expected = odd | {"before": "1", "large": "5"}
    assert texts(box) == {name: f"{data} P" for name, data in expected.items()}
    assert sum(totals(jobs)) == 5
    assert box.answers()["before"] == {
        "input": f"{box.url}/in/before",
        "text": "1 P",
        "error": None,
        "finish_reason": "stop",
    }


def test_a_burst_of_uploads_becomes_one_batch(jobs, box, events):
    box.put("in/lensq.json", recipe(box))
    events.take(jobs)
    settle(jobs)
    for n in range(25):
        box.put(f"in/{n}", "x")
    events.take(jobs)
    run_tasks(jobs)
    assert (totals(jobs), events.left()) == ([25], 0)


def test_the_answer_to_an_old_upload_never_replaces_that_to_a_newer(jobs, box, events):
    box.put("in/lensq.json", recipe(box))
    box.put("in/a", "old")
    events.take(jobs)
    run_tasks(jobs)
    [(ticket, slow)] = claim(jobs)
    stale = answer_row(jobs, slow, slow.rows[0])
    box.put("in/a", "new")
    events.take(jobs)
    settle(jobs)
    slow.commit([stale])
    work(jobs, [(ticket, slow)])
    assert (texts(box), totals(jobs)) == ({"a": "new P"}, [1, 1])


def test_a_recipe_that_asks_something_else_answers_all_anew_but_for_nested_folders(
    jobs, box, events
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
        events.take(jobs)
        (settle if finishes else run_tasks)(jobs)
    assert (texts(box), texts(box, "own/")) == ({"a": "x R"}, {"b": "x own"})
    statuses = [batch.status for batch in Batches(jobs).list(LOCAL_TENANT)]
    assert statuses == ["completed", "cancelled", "completed", "completed"]


def test_a_dropped_jsonl_becomes_a_batch_whose_files_land_in_the_output(jobs, box, events):
    box.put("in/rows.jsonl", jsonl([row("a"), row("a")]))
    box.put("in/lensq.json", recipe(box))
    for _ in range(2):
        events.take(jobs)
        settle(jobs)
        events.repeat("in/rows.jsonl")
    assert (totals(jobs), box.answers()["rows.jsonl"]["status"]) == ([2], "completed")
    files = [json.loads(box.get(f"out/rows.jsonl.{half}.jsonl")) for half in ("output", "errors")]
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
def test_a_broken_recipe_is_reported_beside_it_until_it_is_mended(jobs, box, events, broken, said):
    box.put("other/lensq.json", recipe(box))
    box.put("in/lensq.json", broken(box))
    box.put("in/a", "x")
    events.take(jobs)
    settle(jobs)
    assert (said in json.loads(box.get("in/lensq.error.json"))["message"], texts(box)) == (True, {})
    box.put("in/lensq.json", recipe(box))
    events.take(jobs)
    settle(jobs)
    assert (box.keys("in/"), texts(box)) == (["a", "lensq.json"], {"a": "x P"})


def test_a_folder_is_watched_for_the_one_tenant_that_it_is_granted_to(
    tmp_path, redis_url, box, events
):
    grants = {"a": ["a", "both", "out"], "b": ["both"]}
    tenants = {
        name: {"api_keys": [name], "s3_prefixes": [f"{box.url}/{x}" for x in prefixes]}
        for name, prefixes in grants.items()
    }
    jobs = connect(tmp_path, redis_url, tenants=tenants)
    for folder in ("a", "both", "nobody"):
        box.put(f"{folder}/lensq.json", recipe(box))
        box.put(f"{folder}/{folder}", "x")
    events.take(jobs)
    settle(jobs)
    assert (texts(box), totals(jobs, "a"), totals(jobs, "b")) == ({"a": "x P"}, [1], [])
    assert b"one tenant only" in box.get("both/lensq.error.json")
    assert box.keys("nobody/") == ["lensq.json", "nobody"]


def test_a_message_stays_until_its_work_is_stored(tmp_path, redis_url, box, events):
    box.put("in/lensq.json", recipe(box))
    box.put("elsewhere", "x")
    events.sqs.send_message(QueueUrl=events.url, MessageBody="not an event")
    events.take(connect("s3://no-such-bucket", redis_url))
    assert events.left() == 2


def test_a_late_answer_to_an_old_recipe_replaces_none_to_the_new(jobs, box, events):
    box.put("in/a", "x")
    box.put("in/lensq.json", recipe(box, "old"))
    events.take(jobs)
    run_tasks(jobs)
    [(ticket, slow)] = claim(jobs)
    slow.commit([answer_row(jobs, slow, slow.rows[0])])
    box.put("in/lensq.json", recipe(box, "new"))
    events.take(jobs)
    settle(jobs)
    work(jobs, [(ticket, slow)])
    assert texts(box) == {"a": "x new"}


def test_files_are_answered_once_what_broke_their_recipe_is_put_right(jobs, box, events, s3):
    later = Bucket(s3, f"{box.name}-later")
    box.put("in/lensq.json", recipe(later))
    box.put("in/a", "x")
    events.take(jobs)
    s3.create_bucket(Bucket=later.name)
    box.put("in/b", "y")
    events.take(jobs)
    settle(jobs)
    assert texts(later) == {"a": "x P", "b": "y P"}


def test_an_object_that_s3_refuses_fails_alone_in_its_burst(jobs, box, events, monkeypatch):
    def refusing(method):
        def call(path, *arguments, **options):
            if path.key == "in/locked":
                raise S3RefusalError("AccessDenied", "")
            return method(path, *arguments, **options)

        return call

    box.put("in/lensq.json", recipe(box))
    events.take(jobs)
    settle(jobs)
    for name in ("head", "read"):
        monkeypatch.setattr(S3Path, name, refusing(getattr(S3Path, name)))
    for key in ("in/a", "in/locked"):
        box.put(key, "x")
    events.take(jobs)
    settle(jobs)
    assert texts(box) == {"a": "x P", "locked": None}
    assert "AccessDenied" in box.answers()["locked"]["error"]["message"]


def test_work_that_never_ran_replaces_no_answer(jobs, box, monkeypatch):
    box.put("in/a", "x")
    box.put("rows.jsonl", jsonl([row("a")]))
    for is_late in (False, True):
        batches = [start(jobs, f"{box.url}/{x}", recipe(box)) for x in ("in", "rows.jsonl")]
        run_tasks(jobs)
        with monkeypatch.context() as patch:
            patch.setattr(
                time, "time", lambda now=time.time, late=is_late: now() + late * 8 * 86400
            )
            recover(jobs)
            run_tasks(jobs)
        settle(jobs)
    assert [view(jobs, batch).status for batch in batches] == ["expired"] * 2
    assert (box.answers()["a"]["text"], box.answers()["rows.jsonl"]["status"]) == (
        "x P",
        "completed",
    )


def test_a_document_is_written_whole_once_its_last_page_is_in(jobs, box):
    box.put("in/a", "x")
    batch = start(jobs, f"{box.url}/in", recipe(box))
    run_tasks(jobs)
    [(_, chunk)] = claim(jobs)
    for page in (3, 1, 2):
        assert texts(box) == {}
        chunk.commit([Result(chunk.rows[0], answer(f"p{page}"), page, [1, 2, 3])])
        advancing.advance(jobs, f"{LOCAL_TENANT}/{batch.id}")
    assert texts(box) == {"a": "p1\n\np2\n\np3"}


def test_rows_whose_model_is_withdrawn_before_planning_get_that_as_their_answer(jobs, box):
    box.put("in/a", "x")
    batch = start(jobs, f"{box.url}/in", recipe(box, model="m"))
    jobs.settings.models = ["other"]
    settle(jobs)
    assert view(jobs, batch).status == "completed"
    assert box.answers()["a"]["error"]["code"] == "model_not_found"


def test_a_prefix_skips_and_counts_recycle_bins(jobs, box):
    for key in ("in/a", "in/#recycle/b", "in/deep/$RECYCLE.BIN/S-1/c", "in/#snapshot/1/a"):
        box.put(key, key)
    batch = start(jobs, f"{box.url}/in", recipe(box))
    settle(jobs)
    assert texts(box) == {"a": "in/a P"}
    assert view(jobs, batch).skipped.count == 3


def test_a_watched_folder_takes_no_image_rows_or_recipe_from_a_recycle_bin(jobs, box, events):
    box.put("in/lensq.json", recipe(box))
    events.take(jobs)
    settle(jobs)
    box.put("in/a", "a")
    box.put("in/#recycle/b", "b")
    box.put("in/#recycle/rows.jsonl", jsonl([row("c")]))
    box.put("in/@Recycle/old/lensq.json", recipe(box, "Old"))
    box.put("in/@Recycle/old/d", "d")
    while events.left():
        events.take(jobs)
    settle(jobs)
    assert box.keys("out/") == ["a.json"]
