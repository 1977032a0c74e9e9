import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import pytest
import redis

from lensq.infra.settings import LOCAL_TENANT
from lensq.infra.store.folder import TEMP_FOLDER
from lensq.protocol.batch import CreateBatchRequest
from lensq.protocol.chat import ChatRequest
from lensq.protocol.errors import JobError, Problem
from lensq.service.autoscale.backlog import backlog
from lensq.service.batches import advancing
from lensq.service.batches.batch_io import BatchIO
from lensq.service.batches.chunks import Chunk, ChunkKey, RowResult, write_chunk
from lensq.service.batches.idempotency import Call
from lensq.service.batches.service import BatchService
from lensq.service.jobs import JobService
from lensq.service.recovery import recover
from lensq.service.retention import sweep
from tests.support.batch_driver import (
    advance,
    answer,
    cause,
    claim,
    connect,
    jsonl,
    lines,
    plan,
    row,
    run_tasks,
    settle,
    submit,
    view,
    work,
)
from tests.support.mortal import FAILURES, mortal

BAD = Problem(code="invalid_image", message="damaged")


def rows(many):
    return jsonl(row(n) for n in range(many))


def names(found):
    return sorted(line["custom_id"] for line in found)


def full_id(batch):
    return f"{LOCAL_TENANT}/{batch.id}"


def stored_text(folder):
    return "".join(path.read_text() for path in folder.rglob("*") if path.is_file())


def test_each_row_has_one_line_and_bad_rows_fail_alone(services):
    batch = submit(services, rows(30) + b"{\n" + jsonl([row(0), row("x", model="gpt")]))
    assert batch.status == "validating"
    settle(services)
    ended, (output, errors) = view(services, batch), lines(services, batch)
    assert names(output) == sorted(map(str, range(30)))
    assert [(x["line"], cause(x)["code"]) for x in errors] == [
        (31, "invalid_json_line"),
        (32, "duplicate_custom_id"),
        (33, "model_not_found"),
    ]
    assert ended.status == "completed"
    assert ended.usage.total_tokens == 150
    assert dict(ended.request_counts) == {"total": 33, "completed": 30, "failed": 3, "cut_off": 0}
    assert [x.key for x in services.store.list("batches/open")] == []


def test_a_file_with_no_rows_fails_and_one_with_only_bad_rows_completes(services):
    empty, bad = submit(services, b"\n\n"), submit(services, b"x\n")
    settle(services)
    empty, bad = view(services, empty), view(services, bad)
    assert empty.status == "failed"
    assert empty.errors.data[0].code == "empty_file"
    assert bad.status == "completed"
    assert (bad.output_file_id) is None
    assert bool(bad.error_file_id)


def test_finished_rows_can_be_read_once_each_while_it_runs_with_a_rate(services):
    batch = submit(services, rows(100))
    run_tasks(services)
    [(_, chunk)], cursor = claim(services, 1), 0
    for done, some in enumerate(chunk.rows[:3], 1):
        chunk.commit([RowResult(some, answer(f"answer {done}"))])
        advance(services, full_id(batch))
        parts, cursor = BatchService(services).rows(LOCAL_TENANT, batch.id, "output", cursor)
        [line] = b"".join(parts).splitlines()
        assert f"answer {done}".encode() in line
    running = view(services, batch)
    assert running.status == "in_progress"
    assert running.request_counts.completed == 3
    assert running.seconds_left == pytest.approx(97 / running.rows_per_second, abs=1, rel=0.02)


def test_only_a_window_is_queued_so_a_small_batch_does_not_wait_for_a_large_one(services):
    large = submit(services, rows(3000))
    run_tasks(services)
    small = submit(services, rows(10))
    run_tasks(services)
    for _ in range(advancing.LEAST_WAITING + 2):
        work(services, claim(services, 1))
    assert view(services, small).status == "completed"
    assert view(services, large).request_counts.completed == 128


def test_the_window_grows_with_the_workers(services):
    batch, held = submit(services, rows(3000)), []
    run_tasks(services)
    for _ in range(4):
        held += claim(services)
        advance(services, full_id(batch))
    assert len(held) == 16


def test_of_two_workers_on_one_chunk_the_first_to_write_each_row_wins(services):
    batch = submit(services, rows(3))
    run_tasks(services)
    [(name, first)] = claim(services)
    second = Chunk.load(services.store, first.key)
    first.commit([RowResult(first.rows[0], answer("first"))])
    second.commit([RowResult(x, answer("second")) for x in second.rows[:2]])
    work(services, [(name, first)])
    texts = [
        x["response"]["body"]["choices"][0]["message"]["content"] for x in lines(services, batch)[0]
    ]
    assert texts[:2] == ["first", "second"]
    assert len(texts) == 3


def test_tasks_that_race_agree(services):
    batch = submit(services, rows(200))
    run_tasks(services)
    with ThreadPoolExecutor(4) as threads:
        while not view(services, batch).ended:
            for name, chunk in claim(services):
                if chunk:
                    chunk.commit([RowResult(x, answer()) for x in chunk.rows])
                services.queue.remove(name)
            list(threads.map(advance, [services] * 4, [full_id(batch)] * 4))
    assert names(lines(services, batch)[0]) == sorted(map(str, range(200)))


@pytest.mark.parametrize("status", ["cancelled", "expired"])
def test_a_stopped_batch_keeps_what_is_done_and_its_retry_does_the_rest(
    services, status, monkeypatch
):
    monkeypatch.setattr(advancing, "MOST_CLOSED", 3)
    batch = submit(services, rows(100))
    run_tasks(services)
    [(_, chunk)] = claim(services, 1)
    chunk.commit([RowResult(chunk.rows[0], answer()), RowResult(chunk.rows[1], BAD)])
    with monkeypatch.context() as patch:
        if status == "cancelled":
            assert BatchService(services).cancel(LOCAL_TENANT, batch.id).status == "cancelling"
        else:
            patch.setattr(time, "time", lambda now=time.time: now() + 8 * 86400)
        recover(services)
        run_tasks(services)
    chunk.commit([RowResult(chunk.rows[2], answer())])  # too late
    output, errors = lines(services, batch)
    assert view(services, batch).status == status
    assert names(output) == ["0"]
    assert claim(services) == []
    assert [cause(x)["code"] for x in errors] == ["invalid_image"] + [f"batch_{status}"] * 98
    again = BatchService(services).retry(LOCAL_TENANT, batch.id, Call())
    settle(services)
    assert again.retry_of == batch.id
    assert names(lines(services, again)[0]) == names(errors)
    with pytest.raises(JobError, match="no failed rows"):
        BatchService(services).retry(LOCAL_TENANT, again.id, Call())


def test_a_batch_cancelled_before_it_is_planned_ends(services):
    batch = submit(services, rows(3))
    BatchService(services).cancel(LOCAL_TENANT, batch.id)
    settle(services)
    assert view(services, batch).status == "cancelled"
    assert lines(services, batch) == [[], []]


def test_a_document_counts_a_row_for_each_page_and_only_its_failed_pages_are_retried(services):
    batch = submit(services, b'{"custom_id": "a.pdf", "image_url": "data:,x"}', recipe={})
    run_tasks(services)
    [(_, chunk)] = claim(services)
    chunk.commit([RowResult(chunk.rows[0], answer(), 2, [1, 2, 3])])
    Chunk.load(services.store, chunk.key).commit(
        [RowResult(chunk.rows[0], BAD)]
    )  # it became unreadable
    advance(services, full_id(batch))
    output, errors = lines(services, batch)
    assert (names(output), names(errors)) == (["a.pdf#page=2"], ["a.pdf#page=1", "a.pdf#page=3"])
    assert view(services, batch).request_counts.total == 3
    BatchService(services).retry(LOCAL_TENANT, batch.id, Call())
    run_tasks(services)
    assert [x.pages for _, chunk in claim(services) for x in chunk.rows] == [[1, 3]]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["killed", "unanswered"])
def test_a_failure_at_any_step_leaves_one_result_for_each_row_and_changes_none(
    tmp_path, redis_url, how
):
    for last in count():
        redis.Redis.from_url(redis_url).flushall()
        services, batch, calls = connect(tmp_path / str(last), redis_url), None, count()
        doomed = mortal(services, calls, last, how)
        with suppress(*FAILURES):
            batch = submit(doomed, rows(2) + b"x")
            settle(doomed)
        if next(calls) <= last:
            break
        seen = lines(services, batch) if batch else [[], []]
        redis.Redis.from_url(redis_url).flushall()
        recover(services)
        settle(services)
        found = list(BatchService(services).list(LOCAL_TENANT))
        assert len(found) == 1 or (found, batch) == ([], None)
        for ended in found:
            output, errors = lines(services, ended)
            assert ended.status == "completed"
            assert names(output) == ["0", "1"]
            assert len(errors) == 1
            assert [output[: len(seen[0])], errors[: len(seen[1])]] == seen
        assert list(services.store.list("batches/open")) == []
    assert last > 60


def test_a_delete_that_is_cut_off_is_finished_by_recovery_or_did_nothing(tmp_path, redis_url):
    for last in count():
        services = connect(tmp_path / str(last), redis_url)
        batch = submit(services, rows(1))
        settle(services)
        with suppress(*FAILURES):
            BatchService(mortal(services, count(), last)).delete(LOCAL_TENANT, batch.id)
            break
        recover(services)
        settle(services)
        is_there = bool([*BatchService(services).list(LOCAL_TENANT)])
        assert ("chat.completion" in stored_text(tmp_path / str(last))) == is_there
    assert last > 8


def test_a_second_planner_that_cannot_read_the_input_spoils_nothing(services, monkeypatch):
    def overtaken(*_):
        monkeypatch.undo()
        plan(services, full_id(batch))
        raise JobError("input_unavailable", "it is gone")

    batch = submit(services, rows(3))
    monkeypatch.setattr(BatchIO, "source", overtaken)
    settle(services)
    assert view(services, batch).status == "completed"
    assert len(lines(services, batch)[0]) == 3


@pytest.mark.parametrize("early", [False, True])
def test_deleting_a_batchs_files_removes_its_copies_of_them(services, tmp_path, early):
    batch = submit(services, jsonl([row("a", "secret")]) + b"x")
    (run_tasks if early else settle)(services)
    BatchService(services).delete_file(LOCAL_TENANT, batch.input_file_id)
    settle(services)
    BatchService(services).delete_file(LOCAL_TENANT, view(services, batch).output_file_id)
    assert [word in stored_text(tmp_path) for word in ("secret", "choices")] == [False, False]
    with pytest.raises(JobError, match="a retry needs"):
        BatchService(services).retry(LOCAL_TENANT, batch.id, Call())


@pytest.mark.slow
@pytest.mark.parametrize("how", ["killed", "unanswered"])
@pytest.mark.parametrize("removal", ["file", "file first", "cancelled", "batch", "retention"])
def test_the_rows_of_an_attempt_at_planning_that_was_cut_off_go_with_the_rest(
    tmp_path, redis_url, monkeypatch, how, removal
):
    for last in count():
        redis.Redis.from_url(redis_url).flushall()
        services, calls = connect(folder := tmp_path / str(last), redis_url), count()
        batch, batches = (
            submit(services, jsonl(row(n, "secret") for n in range(9))),
            BatchService(services),
        )
        with suppress(*FAILURES):
            plan(mortal(services, calls, last, how), full_id(batch))
        if next(calls) <= last:
            break
        if removal == "file first":
            batches.delete_file(LOCAL_TENANT, batch.input_file_id)
        elif removal == "cancelled":
            batches.cancel(LOCAL_TENANT, batch.id)
        settle(services)
        if removal in ("file", "cancelled"):
            batches.delete_file(LOCAL_TENANT, batch.input_file_id)
        elif removal == "batch":
            batches.delete(LOCAL_TENANT, batch.id)
            services.files.delete(LOCAL_TENANT, batch.input_file_id)
        elif removal == "retention":
            with monkeypatch.context() as patch:
                patch.setattr(time, "time", lambda now=time.time: now() + 7200)
                sweep(services)
        assert "secret" not in stored_text(folder), last
    assert last > 8


def test_the_sweep_removes_what_a_late_or_killed_planner_left_and_keeps_the_real_plan(
    services, tmp_path
):
    batch = submit(services, jsonl([row("a", "real")]))
    settle(services)
    write_chunk(services.store, ChunkKey(full_id(batch), "0123abcd", 0), None, [b"stray"])
    (temp := tmp_path / TEMP_FOLDER / f"lensq-{'0' * 32}").write_text("stray")
    os.utime(temp, (time.time() - 7200,) * 2)
    sweep(services)
    assert "stray" not in stored_text(tmp_path)
    assert BatchService(services).row(LOCAL_TENANT, batch.id, 0, 1)[0].custom_id == "a"


def test_a_file_in_utf16_fails_its_batch_once(services):
    batch = submit(services, rows(3).decode().encode("utf-16"))
    settle(services)
    assert view(services, batch).status == "failed"
    assert [x.code for x in view(services, batch).errors.data] == ["invalid_encoding"]


def test_a_call_that_is_sent_again_gives_the_same_batch_and_a_new_call_a_new_one(services):
    order = CreateBatchRequest(
        input_file_id=submit(services, rows(1)).input_file_id, metadata={"a": "b"}
    )

    def send(call, order=order):
        return BatchService(services).submit(LOCAL_TENANT, order, call).id

    first, second = send(Call()), send(Call())
    assert first != second == send(Call(is_retry=True))
    assert send(Call(is_retry=True, at=time.time() + 3600)) != second
    assert send(Call("key")) == send(Call("key")) not in (first, second)
    other, slow = order.model_copy(update={"metadata": None, "completion_window": "1h"}), Call()
    assert send(Call(is_retry=True), other) == send(slow, other)
    with pytest.raises(JobError, match="another request"):
        send(Call("key"), other)


@pytest.mark.parametrize("ended", [False, True])
def test_a_deleted_batch_leaves_nothing_of_the_callers(services, tmp_path, ended):
    batch = submit(services, jsonl(row(n, "secret") for n in range(20)), metadata={"a": "secret"})
    run_tasks(services)
    [(name, chunk), *others] = claim(services)
    chunk.commit([RowResult(chunk.rows[0], answer("secret")), RowResult(chunk.rows[1], BAD)])
    advance(services, full_id(batch))
    if ended:
        work(services, [(name, chunk), *others])
        settle(services)
    services.files.delete(LOCAL_TENANT, batch.input_file_id)
    BatchService(services).delete(LOCAL_TENANT, batch.id)
    assert "secret" not in stored_text(tmp_path)
    assert claim(services) == []
    chunk.commit([RowResult(chunk.rows[2], answer("secret"))])  # a worker that had stalled
    advance(services, full_id(batch))
    sweep(services)
    assert "secret" not in stored_text(tmp_path)
    assert [*BatchService(services).list(LOCAL_TENANT)] == []


def test_retention_removes_ended_batches_and_files_but_no_open_work(
    services, tmp_path, monkeypatch
):
    submit(services, rows(2) + b"x")
    settle(services)
    running = submit(services, rows(20), completion_window="30d")
    run_tasks(services)
    work(services, claim(services, 1))
    (theirs := tmp_path / "files" / "a" / "notes.txt").parent.mkdir()
    theirs.touch()
    os.utime(theirs, (0, 0))
    for days in (31, 62):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda days=days, now=time.time: now() + days * 86400)
            sweep(services)
    left = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in left if running.id[6:] not in str(path)] == [theirs]
    settle(services)
    assert len(lines(services, running)[0]) == 20


def test_the_backlog_counts_open_jobs_and_the_rows_that_are_left(services):
    batch = submit(services, rows(100))
    JobService(services).submit(LOCAL_TENANT, ChatRequest(**row("")["body"]))
    run_tasks(services)
    work(services, claim(services, 1))
    assert backlog(services)["m"].rows == 1 + 92
    assert view(services, batch).workers == 0
    services.fleet.report_worker("m", "worker", 0.5, seconds=60)
    services.fleet.report_worker("m", "gone", 0.5, seconds=-1)
    settle(services)
    left = backlog(services)["m"]
    assert left.rows == 1
    assert left.workers == 1
    assert left.oldest_seconds > 0
