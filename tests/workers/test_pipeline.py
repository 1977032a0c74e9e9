"""The one path for a row, with the instant model."""

import asyncio
import gc
from pathlib import Path

import pytest

from benchmarks import instant
from lensq.grammar import trial
from lensq.infra.settings import LOCAL_TENANT
from lensq.infra.store.base import StoreError
from lensq.protocol.chat import ChatRequest
from lensq.protocol.errors import JobError
from lensq.service.batches.service import BatchService
from lensq.workers import child
from lensq.workers import pipeline as pipeline_module
from lensq.workers.claimed_chunk import ClaimedChunk
from lensq.workers.model_choice import ModelChoice
from lensq.workers.pipeline import Row, open_pipeline
from tests.support import batch_driver
from tests.support.schema_trials import FRAGILE_COMPILER, fresh_trials
from tests.support.waiting import eventually


@pytest.fixture(autouse=True)
def instant_children(monkeypatch):
    monkeypatch.setattr(child, "command_for", child.command_for)  # restored after the test
    monkeypatch.setenv("PYTHONPATH", str(Path(instant.__file__).parents[1]))
    instant.replace_children()


class Unfetchable:
    outcome = None

    def __init__(self, error):
        self.error = error

    async def fetch(self):
        raise self.error

    async def commit(self, outcome, page):
        self.outcome = outcome


async def run(pipeline, item, bulk):
    if not bulk:
        return await pipeline.start(item)
    async with asyncio.TaskGroup() as group:
        return await pipeline.feed([item], group)


@pytest.mark.parametrize("bulk", [False, True])
def test_a_fetch_error_fails_the_row_unless_the_store_is_at_fault(bulk):
    refused = Unfetchable(JobError("image_unavailable", "gone"))
    buggy, outage = Unfetchable(KeyError("secret")), Unfetchable(StoreError("down"))

    async def scenario():
        async with open_pipeline(ModelChoice(model="instant")) as pipeline:
            for item in (refused, buggy, outage):
                await run(pipeline, item, bulk)

    with pytest.raises(StoreError):
        asyncio.run(scenario())
    assert refused.outcome.code == "image_unavailable"
    assert buggy.outcome.code == "engine_error"
    assert buggy.outcome.message == "lensq failed on this job: KeyError"
    assert outage.outcome is None


class TextRow:
    outcome = None

    def __init__(self, tiles=0, title=None):
        form = title and {"type": "json_schema", "json_schema": {"schema": {"title": title}}}
        self.request = ChatRequest(
            messages=[{"role": "user", "content": "Hi"}],
            chat_template_kwargs={"tiles": tiles},
            response_format=form,
        )

    async def fetch(self):
        return Row("id", "tenant", self.request, [])

    async def commit(self, outcome, page):
        self.outcome = outcome


def run_jobs(*waves):
    async def scenario():
        async with open_pipeline(ModelChoice(model="instant")) as pipeline:
            for rows in waves:
                await asyncio.gather(*map(pipeline.start, rows))

    asyncio.run(scenario())


@pytest.mark.parametrize("word", ["hang", "crash"])
def test_a_schema_that_brings_its_compiler_down_fails_alone_and_is_tried_once(
    tmp_path, monkeypatch, word
):
    fresh_trials(tmp_path, monkeypatch)
    (tmp_path / "sitecustomize.py").write_text(FRAGILE_COMPILER)
    good, *bad = rows = [TextRow(title=title) for title in ("fine", *[word] * 20)]
    run_jobs(rows)
    assert good.outcome.choices
    assert {row.outcome.code for row in bad} == {"invalid_schema"}
    assert (tmp_path / "tried").read_text().count(word) == 1


def test_a_row_fails_if_no_retry_gives_a_verdict_and_the_next_tries_again(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline_module, "TRIAL_PAUSES", [0])
    fresh_trials(tmp_path, monkeypatch)
    (tmp_path / "sitecustomize.py").write_text(FRAGILE_COMPILER)
    rows = [TextRow(title="killed"), TextRow(title="killed")]
    run_jobs(rows[:1], rows[1:])
    assert {row.outcome.code for row in rows} == {"engine_error"}
    assert (tmp_path / "tried").read_text().count("killed") == 2 * 2 * trial.TRIES


def shared_memory_held():
    """The descriptors of prompts that the supervisor holds."""
    paths = Path("/proc/self/fd").iterdir()
    return sum("memfd:lensq" in path.resolve().name for path in paths)


def test_shared_memory_is_freed_when_its_row_ends_or_is_cancelled_with_no_help_from_the_collector():
    async def scenario():
        async with open_pipeline(ModelChoice(model="instant-0.05")) as pipeline:
            tasks = [pipeline.start(row) for row in rows]
            await asyncio.to_thread(eventually, lambda: shared_memory_held() >= 10, 30)
            for task in tasks[5:]:
                task.cancel()
            await asyncio.wait(tasks)
            del tasks, task
            await asyncio.to_thread(eventually, lambda: not shared_memory_held(), 10)

    rows = [TextRow(tiles=1) for _ in range(30)]
    gc.collect()
    gc.disable()
    try:
        asyncio.run(scenario())
    finally:
        gc.enable()
    assert rows[0].outcome.choices[0].message.content.startswith("512x512 ")


def test_a_low_limit_on_open_files_admits_fewer_rows(monkeypatch):
    monkeypatch.setattr(pipeline_module, "raise_open_file_limit", lambda: 40)

    async def scenario():
        async with open_pipeline(ModelChoice(model="instant")) as pipeline:
            return await pipeline.bulk_room()

    assert asyncio.run(scenario()) == 10


def test_a_sandbox_that_fails_to_start_is_tried_again_and_does_not_condemn_the_schema(monkeypatch):
    monkeypatch.setattr(pipeline_module, "TRIAL_PAUSES", [0])
    # Both tries of the first row fail, and the first try of the second.
    ask, failures = trial._sandboxes.ask, [BlockingIOError("no more processes")] * 3

    def flaky(*arguments):
        if failures:
            raise failures.pop()
        return ask(*arguments)

    monkeypatch.setattr(trial._sandboxes, "ask", flaky)
    first, second = TextRow(title="unlucky"), TextRow(title="unlucky")

    async def scenario():
        async with open_pipeline(ModelChoice(model="instant")) as pipeline:
            for item in (first, second):
                await pipeline.start(item)

    asyncio.run(scenario())
    assert "no more processes" in first.outcome.message
    assert second.outcome.object == "chat.completion"


def test_a_chunk_of_a_batch_that_has_ended_is_dropped_unanswered(tmp_path, redis_url, monkeypatch):
    monkeypatch.setattr("lensq.service.batches.advancing.STOP_SECONDS", 0)
    services = batch_driver.connect(tmp_path, redis_url)
    batch = batch_driver.submit(services, batch_driver.jsonl([batch_driver.row(1)]))
    batch_driver.run_tasks(services)
    [(full_id, _)] = batch_driver.claim(services)
    BatchService(services).cancel(LOCAL_TENANT, batch.id)
    batch_driver.run_tasks(services)
    assert batch_driver.view(services, batch).status == "cancelled"
    services.queue.add("m", full_id, "batches")  # as if the task had died before it dequeued it

    async def scenario():
        async with open_pipeline(ModelChoice(model="instant")) as pipeline:
            await (chunk := ClaimedChunk(services, full_id, pipeline)).start()
            return chunk.results

    assert asyncio.run(scenario()) == []
    assert services.queue.unknown([full_id]) == [full_id]
