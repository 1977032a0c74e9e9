import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import pytest
import redis

from lensq.infra.folder_store import DRAFTS
from lensq.infra.settings import LOCAL_TENANT
from lensq.jobs.backlog import backlog
from lensq.jobs.bulk import advancing
from lensq.jobs.bulk.advancing import advance
from lensq.jobs.bulk.chunks import Chunk, ChunkKey, Result, write_chunk
from lensq.jobs.bulk.life import Batches
from lensq.jobs.bulk.order import Order
from lensq.jobs.bulk.planning import plan
from lensq.jobs.bulk.repeats import Call
from lensq.jobs.bulk.sources import BatchInput
from lensq.jobs.errors import JobError, Problem
from lensq.jobs.recovery import recover
from lensq.jobs.request import ChatRequest
from lensq.jobs.retention import sweep
from tests.bulk.driver import (
    answer,
    cause,
    claim,
    connect,
    jsonl,
    lines,
    row,
    run_tasks,
    settle,
    submit,
    view,
    work,
)
from tests.jobs.mortal import FAILURES, mortal

BAD = Problem(code="invalid_image", message="damaged")


def rows(many):
    return jsonl(row(n) for n in range(many))


def names(found):
    return sorted(line["custom_id"] for line in found)


def ticket(batch):
    return f"{LOCAL_TENANT}/{batch.id}"


def stored_text(folder):
    return "".join(path.read_text() for path in folder.rglob("*") if path.is_file())


def test_each_row_has_one_line_and_bad_rows_fail_alone(jobs):
    batch = submit(jobs, rows(30) + b"{\n" + jsonl([row(0), row("x", model="gpt")]))
    assert batch.status == "validating"
    settle(jobs)
    ended, (output, errors) = view(jobs, batch), lines(jobs, batch)
    assert names(output) == sorted(map(str, range(30)))
    assert [(x["line"], cause(x)["code"]) for x in errors] == [
        (31, "invalid_json_line"),
        (32, "duplicate_custom_id"),
        (33, "model_not_found"),
    ]
    assert (ended.status, ended.usage.total_tokens) == ("completed", 150)
    assert dict(ended.request_counts) == {"total": 33, "completed": 30, "failed": 3, "cut_off": 0}
    assert [x.key for x in jobs.store.list("batches/open")] == []


def test_a_file_with_no_rows_fails_and_one_with_only_bad_rows_completes(jobs):
    empty, bad = submit(jobs, b"\n\n"), submit(jobs, b"x\n")
    settle(jobs)
    empty, bad = view(jobs, empty), view(jobs, bad)
    assert (empty.status, empty.errors.data[0].code) == ("failed", "empty_file")
    assert (bad.status, bad.output_file_id, bool(bad.error_file_id)) == ("completed", None, True)


def test_finished_rows_can_be_read_once_each_while_it_runs_with_a_rate(jobs):
    batch = submit(jobs, rows(100))
    run_tasks(jobs)
    [(_, chunk)], cursor = claim(jobs, 1), 0
    for done, some in enumerate(chunk.rows[:3], 1):
        chunk.commit([Result(some, answer(f"answer {done}"))])
        advance(jobs, ticket(batch))
        parts, cursor = Batches(jobs).rows(LOCAL_TENANT, batch.id, "output", cursor)
        [line] = b"".join(parts).splitlines()
        assert f"answer {done}".encode() in line
    running = view(jobs, batch)
    assert (running.status, running.request_counts.completed) == ("in_progress", 3)
    assert running.seconds_left == pytest.approx(97 / running.rows_per_second, abs=1, rel=0.02)


def test_only_a_window_is_queued_so_a_small_batch_does_not_wait_for_a_large_one(jobs):
    large = submit(jobs, rows(3000))
    run_tasks(jobs)
    small = submit(jobs, rows(10))
    run_tasks(jobs)
    for _ in range(advancing.LEAST_WAITING + 2):
        work(jobs, claim(jobs, 1))
    assert view(jobs, small).status == "completed"
    assert view(jobs, large).request_counts.completed == 128


def test_the_window_grows_with_the_workers(jobs):
    batch, held = submit(jobs, rows(3000)), []
    run_tasks(jobs)
    for _ in range(4):
        held += claim(jobs)
        advance(jobs, ticket(batch))
    assert len(held) == 16


def test_of_two_workers_on_one_chunk_the_first_to_write_each_row_wins(jobs):
    batch = submit(jobs, rows(3))
    run_tasks(jobs)
    [(name, first)] = claim(jobs)
    second = Chunk.load(jobs.store, first.key)
    first.commit([Result(first.rows[0], answer("first"))])
    second.commit([Result(x, answer("second")) for x in second.rows[:2]])
    work(jobs, [(name, first)])
    texts = [
        x["response"]["body"]["choices"][0]["message"]["content"] for x in lines(jobs, batch)[0]
    ]
    assert (texts[:2], len(texts)) == (["first", "second"], 3)


def test_tasks_that_race_agree(jobs):
    batch = submit(jobs, rows(200))
    run_tasks(jobs)
    with ThreadPoolExecutor(4) as threads:
        while not view(jobs, batch).ended:
            for name, chunk in claim(jobs):
                if chunk:
                    chunk.commit([Result(x, answer()) for x in chunk.rows])
                jobs.queue.remove(name)
            list(threads.map(advance, [jobs] * 4, [ticket(batch)] * 4))
    assert names(lines(jobs, batch)[0]) == sorted(map(str, range(200)))


@pytest.mark.parametrize("status", ["cancelled", "expired"])
def test_a_stopped_batch_keeps_what_is_done_and_its_retry_does_the_rest(jobs, status, monkeypatch):
    monkeypatch.setattr(advancing, "MOST_CLOSED", 3)
    batch = submit(jobs, rows(100))
    run_tasks(jobs)
    [(_, chunk)] = claim(jobs, 1)
    chunk.commit([Result(chunk.rows[0], answer()), Result(chunk.rows[1], BAD)])
    with monkeypatch.context() as patch:
        if status == "cancelled":
            assert Batches(jobs).cancel(LOCAL_TENANT, batch.id).status == "cancelling"
        else:
            patch.setattr(time, "time", lambda now=time.time: now() + 8 * 86400)
        recover(jobs)
        run_tasks(jobs)
    chunk.commit([Result(chunk.rows[2], answer())])  # too late
    output, errors = lines(jobs, batch)
    assert (view(jobs, batch).status, names(output), claim(jobs)) == (status, ["0"], [])
    assert [cause(x)["code"] for x in errors] == ["invalid_image"] + [f"batch_{status}"] * 98
    again = Batches(jobs).retry(LOCAL_TENANT, batch.id, Call())
    settle(jobs)
    assert (again.retry_of, names(lines(jobs, again)[0])) == (batch.id, names(errors))
    with pytest.raises(JobError, match="no failed rows"):
        Batches(jobs).retry(LOCAL_TENANT, again.id, Call())


def test_a_batch_cancelled_before_it_is_planned_ends(jobs):
    batch = submit(jobs, rows(3))
    Batches(jobs).cancel(LOCAL_TENANT, batch.id)
    settle(jobs)
    assert (view(jobs, batch).status, lines(jobs, batch)) == ("cancelled", [[], []])


def test_a_document_counts_a_row_for_each_page_and_only_its_failed_pages_are_retried(jobs):
    batch = submit(jobs, b'{"custom_id": "a.pdf", "image_url": "data:,x"}', recipe={})
    run_tasks(jobs)
    [(_, chunk)] = claim(jobs)
    chunk.commit([Result(chunk.rows[0], answer(), 2, [1, 2, 3])])
    Chunk.load(jobs.store, chunk.key).commit([Result(chunk.rows[0], BAD)])  # it became unreadable
    advance(jobs, ticket(batch))
    output, errors = lines(jobs, batch)
    assert (names(output), names(errors)) == (["a.pdf#page=2"], ["a.pdf#page=1", "a.pdf#page=3"])
    assert view(jobs, batch).request_counts.total == 3
    Batches(jobs).retry(LOCAL_TENANT, batch.id, Call())
    run_tasks(jobs)
    assert [x.pages for _, chunk in claim(jobs) for x in chunk.rows] == [[1, 3]]


@pytest.mark.parametrize("how", ["killed", "unanswered"])
def test_a_failure_at_any_step_leaves_one_result_for_each_row_and_changes_none(
    tmp_path, redis_url, how
):
    for last in count():
        redis.Redis.from_url(redis_url).flushall()
        jobs, batch, calls = connect(tmp_path / str(last), redis_url), None, count()
        doomed = mortal(jobs, calls, last, how)
        with suppress(*FAILURES):
            batch = submit(doomed, rows(2) + b"x")
            settle(doomed)
        if next(calls) <= last:
            break
        seen = lines(jobs, batch) if batch else [[], []]
        redis.Redis.from_url(redis_url).flushall()
        recover(jobs)
        settle(jobs)
        found = list(Batches(jobs).list(LOCAL_TENANT))
        assert len(found) == 1 or (found, batch) == ([], None)
        for ended in found:
            output, errors = lines(jobs, ended)
            assert (ended.status, names(output), len(errors)) == ("completed", ["0", "1"], 1)
            assert [output[: len(seen[0])], errors[: len(seen[1])]] == seen
        assert list(jobs.store.list("batches/open")) == []
    assert last > 60


def test_a_delete_that_is_cut_off_is_finished_by_recovery_or_did_nothing(tmp_path, redis_url):
    for last in count():
        jobs = connect(tmp_path / str(last), redis_url)
        batch = submit(jobs, rows(1))
        settle(jobs)
        with suppress(*FAILURES):
            Batches(mortal(jobs, count(), last)).delete(LOCAL_TENANT, batch.id)
            break
        recover(jobs)
        settle(jobs)
        is_there = bool([*Batches(jobs).list(LOCAL_TENANT)])
        assert ("chat.completion" in stored_text(tmp_path / str(last))) == is_there
    assert last > 8


def test_a_second_planner_that_cannot_read_the_input_spoils_nothing(jobs, monkeypatch):
    def overtaken(*_):
        monkeypatch.undo()
        plan(jobs, ticket(batch))
        raise JobError("input_unavailable", "it is gone")

    batch = submit(jobs, rows(3))
    monkeypatch.setattr(BatchInput, "rows", overtaken)
    settle(jobs)
    assert (view(jobs, batch).status, len(lines(jobs, batch)[0])) == ("completed", 3)


@pytest.mark.parametrize("early", [False, True])
def test_deleting_a_batchs_files_removes_its_copies_of_them(jobs, tmp_path, early):
    batch = submit(jobs, jsonl([row("a", "secret")]) + b"x")
    (run_tasks if early else settle)(jobs)
    Batches(jobs).delete_file(LOCAL_TENANT, batch.input_file_id)
    settle(jobs)
    Batches(jobs).delete_file(LOCAL_TENANT, view(jobs, batch).output_file_id)
    assert [word in stored_text(tmp_path) for word in ("secret", "choices")] == [False, False]
    with pytest.raises(JobError, match="a retry needs"):
        Batches(jobs).retry(LOCAL_TENANT, batch.id, Call())


@pytest.mark.parametrize("how", ["killed", "unanswered"])
@pytest.mark.parametrize("removal", ["file", "file first", "cancelled", "batch", "retention"])
def test_the_rows_of_an_attempt_at_planning_that_was_cut_off_go_with_the_rest(
    tmp_path, redis_url, monkeypatch, how, removal
):
    for last in count():
        redis.Redis.from_url(redis_url).flushall()
        jobs, calls = connect(folder := tmp_path / str(last), redis_url), count()
        batch, batches = submit(jobs, jsonl(row(n, "secret") for n in range(9))), Batches(jobs)
        with suppress(*FAILURES):
            plan(mortal(jobs, calls, last, how), ticket(batch))
        if next(calls) <= last:
            break
        if removal == "file first":
            batches.delete_file(LOCAL_TENANT, batch.input_file_id)
        elif removal == "cancelled":
            batches.cancel(LOCAL_TENANT, batch.id)
        settle(jobs)
        if removal in ("file", "cancelled"):
            batches.delete_file(LOCAL_TENANT, batch.input_file_id)
        elif removal == "batch":
            batches.delete(LOCAL_TENANT, batch.id)
            jobs.files.delete(LOCAL_TENANT, batch.input_file_id)
        elif removal == "retention":
            with monkeypatch.context() as patch:
                patch.setattr(time, "time", lambda now=time.time: now() + 7200)
                sweep(jobs)
        assert "secret" not in stored_text(folder), last
    assert last > 8


def test_the_sweep_removes_what_a_late_or_killed_planner_left_and_keeps_the_real_plan(
    jobs, tmp_path
):
    batch = submit(jobs, jsonl([row("a", "real")]))
    settle(jobs)
    write_chunk(jobs.store, ChunkKey(ticket(batch), "0123abcd", 0), None, [b"stray"])
    (draft := tmp_path / DRAFTS / f"lensq-{'0' * 32}").write_text("stray")
    os.utime(draft, (time.time() - 7200,) * 2)
    sweep(jobs)
    assert "stray" not in stored_text(tmp_path)
    assert Batches(jobs).row(LOCAL_TENANT, batch.id, 0, 1)[0].custom_id == "a"


def test_a_file_in_utf16_fails_its_batch_once(jobs):
    batch = submit(jobs, rows(3).decode().encode("utf-16"))
    settle(jobs)
    assert view(jobs, batch).status == "failed"
    assert [x.code for x in view(jobs, batch).errors.data] == ["invalid_encoding"]


def test_a_call_that_is_sent_again_gives_the_same_batch_and_a_new_call_a_new_one(jobs):
    order = Order(input_file_id=submit(jobs, rows(1)).input_file_id, metadata={"a": "b"})

    def send(call, order=order):
        return Batches(jobs).submit(LOCAL_TENANT, order, call).id

    first, second = send(Call()), send(Call())
    assert first != second == send(Call(is_retry=True))
    assert send(Call(is_retry=True, at=time.time() + 3600)) != second
    assert send(Call("key")) == send(Call("key")) not in (first, second)
    other, slow = order.model_copy(update={"metadata": None, "completion_window": "1h"}), Call()
    assert send(Call(is_retry=True), other) == send(slow, other)
    with pytest.raises(JobError, match="another request"):
        send(Call("key"), other)


@pytest.mark.parametrize("ended", [False, True])
def test_a_deleted_batch_leaves_nothing_of_the_callers(jobs, tmp_path, ended):
    batch = submit(jobs, jsonl(row(n, "secret") for n in range(20)), metadata={"a": "secret"})
    run_tasks(jobs)
    [(name, chunk), *others] = claim(jobs)
    chunk.commit([Result(chunk.rows[0], answer("secret")), Result(chunk.rows[1], BAD)])
    advance(jobs, ticket(batch))
    if ended:
        work(jobs, [(name, chunk), *others])
        settle(jobs)
    jobs.files.delete(LOCAL_TENANT, batch.input_file_id)
    Batches(jobs).delete(LOCAL_TENANT, batch.id)
    assert ("secret" in stored_text(tmp_path), claim(jobs)) == (False, [])
    chunk.commit([Result(chunk.rows[2], answer("secret"))])  # a worker that had stalled
    advance(jobs, ticket(batch))
    sweep(jobs)
    assert ("secret" in stored_text(tmp_path), [*Batches(jobs).list(LOCAL_TENANT)]) == (False, [])


def test_retention_removes_ended_batches_and_files_but_no_open_work(jobs, tmp_path, monkeypatch):
    submit(jobs, rows(2) + b"x")
    settle(jobs)
    running = submit(jobs, rows(20), completion_window="30d")
    run_tasks(jobs)
    work(jobs, claim(jobs, 1))
    (theirs := tmp_path / "files" / "a" / "notes.txt").parent.mkdir()
    theirs.touch()
    os.utime(theirs, (0, 0))
    for days in (31, 62):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda days=days, now=time.time: now() + days * 86400)
            sweep(jobs)
    left = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in left if running.id[6:] not in str(path)] == [theirs]
    settle(jobs)
    assert len(lines(jobs, running)[0]) == 20


def test_the_backlog_counts_open_jobs_and_the_rows_that_are_left(jobs):
    batch = submit(jobs, rows(100))
    jobs.submit(LOCAL_TENANT, ChatRequest(**row("")["body"]))
    run_tasks(jobs)
    work(jobs, claim(jobs, 1))
    assert (backlog(jobs)["m"].rows, view(jobs, batch).workers) == (1 + 92, 0)
    jobs.fleet.report_worker("m", "worker", 0.5, seconds=60)
    jobs.fleet.report_worker("m", "gone", 0.5, seconds=-1)
    settle(jobs)
    left = backlog(jobs)["m"]
    assert (left.rows, left.workers, left.oldest_seconds > 0) == (1, 1, True)
