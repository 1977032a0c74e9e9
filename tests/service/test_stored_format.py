"""Stores that earlier versions wrote. Never edit one; add another beside it.

`format_1.json` has batches in every state, files, webhooks and tombstones. Commit c74dd3e wrote
`format_1_watched.json`, which has an ended and an open job, and a watched folder with its bucket.
"""

import hashlib
import json
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

from lensq.infra.s3 import S3Path
from lensq.infra.settings import LOCAL_TENANT
from lensq.protocol.batch import CreateBatchRequest
from lensq.protocol.chat import ChatRequest
from lensq.protocol.recipe import Recipe
from lensq.run.answer_cache import ANSWERS, AnswerCache, CachedAnswer
from lensq.service.batches.idempotency import Call
from lensq.service.batches.records import BatchInputSpec
from lensq.service.batches.service import BatchService
from lensq.service.jobs import JobService
from lensq.service.recovery import recover
from lensq.service.watch.batch_io import TAKEN
from lensq.service.watch.folder import WatchedFolder
from lensq.service.watch.recipes import digest_of
from tests.support.batch_driver import answer, connect, lines, request, settle
from tests.support.buckets import Bucket

WRITTEN_AT = 1798900000


def fixture_file(name):
    return json.loads(Path(__file__).with_name(name).read_text())


@pytest.fixture
def restore(tmp_path, redis_url, monkeypatch):
    def restore(records):
        monkeypatch.setattr(time, "time", lambda: WRITTEN_AT + 60)
        services = connect(tmp_path, redis_url)
        for key, text in records.items():
            services.store.put(key, text.encode())
        recover(services)
        return services

    return restore


@pytest.fixture
def services(restore):
    return restore(fixture_file("format_1.json"))


@pytest.fixture
def watched(restore):
    return restore(fixture_file("format_1_watched.json")["store"])


@pytest.fixture
def box(s3, monkeypatch):
    """The watched folder's bucket. An object's version includes the time of its upload."""
    monkeypatch.setattr("moto.s3.models.utcnow", lambda: datetime.fromtimestamp(WRITTEN_AT, UTC))
    s3.create_bucket(Bucket="format-1")
    for key, fields in fixture_file("format_1_watched.json")["bucket"].items():
        s3.put_object(Bucket="format-1", Key=key, **fields)
    return Bucket(s3, "format-1")


def test_its_open_job_runs_and_its_ended_job_keeps_its_result(watched):
    jobs = JobService(watched)
    [full_id] = watched.queue.claim("m", "worker", 9, wait=0.01)
    header, asked = jobs.start(full_id)
    assert asked == request("open", metadata={"name": "open"})
    assert jobs.submit(LOCAL_TENANT, asked, "key").id == header.id
    jobs.commit(header, answer("new"))
    results = {job.metadata["name"]: job.result for job in jobs.list(LOCAL_TENANT)}
    assert results == {"completed": answer("old"), "open": answer("new")}


def test_its_watched_folder_finishes_its_batches_and_answers_nothing_twice(box, watched):
    settle(watched)
    answers = box.answers()
    assert answers.pop("rows.jsonl")["status"] == "completed"
    texts = {name: found["text"] for name, found in answers.items()}
    assert texts == {"ended": "1 P", "answered": "old", "waiting": "3 P"}
    for entry in list(watched.store.list(TAKEN)):  # so that only the stamps prevent a repeat
        watched.store.delete(entry.key)
    WatchedFolder.open(watched, S3Path(box.name, "in/lensq.json").head()).answer_all("again")
    settle(watched)
    batches = list(BatchService(watched).list(LOCAL_TENANT))
    assert [batch.status for batch in batches] == ["completed"] * 3
    assert sorted(batch.request_counts.completed for batch in batches) == [1, 1, 2]


def test_its_batches_go_on_from_where_they_were(services):
    settle(services)
    found = {x.metadata["name"]: x for x in BatchService(services).list(LOCAL_TENANT)}
    assert {name: (x.status, *map(len, lines(services, x))) for name, x in found.items()} == {
        "ended": ("completed", 1, 1),
        "running": ("completed", 2, 0),
        "cancelling": ("cancelled", 1, 1),
        "unplanned": ("completed", 1, 0),
    }
    bodies = [line["response"]["body"] for line in lines(services, found["running"])[0]]
    assert [body["choices"][0]["message"]["content"] for body in bodies] == ["kept", "x P"]
    order = CreateBatchRequest(
        input_file_id=found["ended"].input_file_id, metadata={"name": "ended"}
    )
    assert BatchService(services).submit(LOCAL_TENANT, order, Call("key")).id == found["ended"].id


def test_its_files_webhooks_tombstones_and_kept_answers_open(services):
    files = list(services.files.list(LOCAL_TENANT))
    sizes = [len(b"".join(services.files.content(LOCAL_TENANT, file.id))) for file in files]
    assert len(files) == 6
    assert sizes == [file.bytes for file in files]
    [job] = JobService(services).list(LOCAL_TENANT)
    assert job.status == "cancelled"
    assert job.webhook.next_attempt_at == WRITTEN_AT
    assert [task.full_id for task in services.task_queue.take("notify", 9)[0]] == [
        f"{LOCAL_TENANT}/{job.id}"
    ]
    [entry] = services.store.list(ANSWERS)
    kept = CachedAnswer.model_validate_json(services.store.get(entry.key))
    assert kept.result.choices[0].message.content == "kept"


def test_its_kept_answers_are_not_used_again(services):
    kept = AnswerCache(services.store, "asked", "fp_1")
    [entry] = services.store.list(ANSWERS)
    assert entry.key.endswith(key := kept.key_of(b"image"))
    assert kept.get(key) is None


def test_a_recipe_keeps_the_digests_of_its_watched_folder_and_of_its_idempotency_key(services):
    recipe = Recipe(prompt="P", labels=["a", "b"], max_tokens=5, output="s3://b/out")
    assert digest_of(services, recipe) == "bcb57fe45171134a2433cac212714153"
    source = BatchInputSpec(recipe=recipe).model_dump_json().encode()
    assert hashlib.sha256(source).hexdigest()[:32] == "3b8f1c3f3201320e59ceb6a19c446b3d"


@pytest.mark.parametrize(
    ("given", "digest"),
    [
        ({}, "b3c0535fbc2bf15d"),
        ({"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}, "b3c0535fbc2bf15d"),
        (
            {"top_p": 0.5, "top_k": -1, "max_tokens": 5, "repetition_penalty": 1.5},
            "78d3306146e19df3",
        ),
        ({"labels": ["a", "b"]}, "d51557cead361721"),
    ],
)
def test_a_request_keeps_the_digest_of_its_idempotency_key_and_runs_as_sent(
    services, given, digest
):
    sent = ChatRequest(messages=[{"role": "user", "content": "Hi"}], **given)
    job = JobService(services).submit(LOCAL_TENANT, sent, "new key")
    header, stored = JobService(services).start(f"{LOCAL_TENANT}/{job.id}")
    assert header.digest.startswith(digest)
    assert stored.model_dump() == sent.model_dump()
