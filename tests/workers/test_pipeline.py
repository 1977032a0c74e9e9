"""The one path for a row, with the instant model."""

import asyncio

import pytest

from benchmarks import instant
from lensq.infra.store.base import StoreError
from lensq.protocol.errors import JobError
from lensq.workers import child
from lensq.workers.model_choice import ModelChoice
from lensq.workers.pipeline import open_pipeline


@pytest.fixture(autouse=True)
def instant_children(monkeypatch):
    monkeypatch.setattr(child, "command_for", child.command_for)  # restored after the test
    instant.replace_children()


class Unfetchable:
    by_page, outcome = False, None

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
        async with open_pipeline(ModelChoice("instant")) as pipeline:
            for item in (refused, buggy, outage):
                await run(pipeline, item, bulk)

    with pytest.raises(StoreError):
        asyncio.run(scenario())
    assert refused.outcome.code == "image_unavailable"
    assert buggy.outcome.code == "engine_error"
    assert buggy.outcome.message == "lensq failed on this job: KeyError"
    assert outage.outcome is None
