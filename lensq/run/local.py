"""Answer files, or the rows of a .jsonl, on this machine with no server and no Redis."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from lensq.data.fetch import ImageFetcher
from lensq.data.sources.files import Input
from lensq.infra.settings import LOCAL_TENANT
from lensq.infra.store.base import Store
from lensq.protocol.answer_line import AnswerLine, Outcome
from lensq.protocol.completion import ChatCompletion
from lensq.protocol.errors import JobError
from lensq.protocol.recipe import Recipe
from lensq.protocol.row import BatchRow
from lensq.run.answer_cache import AnswerCache, Report
from lensq.workers.model_choice import Loaded, ModelChoice
from lensq.workers.pipeline import Pipeline, Row, open_pipeline


@dataclass(frozen=True)
class LocalRun:
    recipe: Recipe
    choice: ModelChoice
    sources: ImageFetcher
    store: Store

    async def answer(
        self, inputs: Iterable[Input | BatchRow], on_loaded: Callable[[Loaded], Report]
    ) -> None:
        """Raises `WorkerError`, `StoreError`, or what the report raises."""
        async with open_pipeline(self.choice) as pipeline, asyncio.TaskGroup() as group:
            cache = AnswerCache(self.store, self.recipe.question, pipeline.loaded.fingerprint)
            report = on_loaded(pipeline.loaded)
            items = (_Item(self, pipeline, cache, report, given) for given in inputs)
            await pipeline.feed(items, group)


@dataclass
class _Item:
    run: LocalRun
    pipeline: Pipeline
    cache: AnswerCache
    report: Report
    given: Input | BatchRow
    key: str = ""
    is_json: bool = False

    @property
    def by_page(self) -> bool:
        return isinstance(self.given, Input) or self.given.body is None

    async def fetch(self) -> Row | None:
        return await self.pipeline.fetch(self._fetch, bulk=True)

    async def pages_to_do(self, count: int) -> list[int]:
        def unanswered() -> list[int]:
            self.cache.keep_count(self.key, count)  # a run on a server cannot count them itself
            return [page for page in range(1, count + 1) if not self._resume(page)]

        self.report.expect(count - 1)
        return await self.pipeline.write(unanswered)

    async def commit(self, outcome: Outcome, page: int | None) -> None:
        def commit() -> None:
            self.cache.keep(self.key, page, outcome)
            self._report(outcome, page, resumed=False)

        await self.pipeline.write(commit)

    def _fetch(self) -> Row | None:
        if isinstance(given := self.given, Input):
            request, images = self.run.recipe.request(url=""), [given.read()]
            self.key = self.cache.key_of(*images)
        else:
            self._check(given)
            request = given.request(self.run.recipe)
            images = self.run.sources.fetch(request)
            # With its name, so that equal rows that are sampled get an answer each.
            asked = given.model_dump_json(exclude={"line"}, exclude_defaults=True).encode()
            self.key = self.cache.key_of(b"row", asked, *images)
        self.is_json = request.wants_json
        if self._resume(None):
            return None
        return Row.of(f"job_{self.key[:32]}", LOCAL_TENANT, request, images, bulk=True)

    def _check(self, row: BatchRow) -> None:
        if row.problem:
            raise JobError(row.problem.code, row.problem.message)
        model = self.run.choice.model
        if row.body and row.body.model not in (None, model, model.rpartition("@")[0]):
            raise JobError("model_not_found", f"the row asks for another model than {model}")

    def _resume(self, page: int | None) -> bool:
        if result := (found := self.cache.get(self.key, page)) and found.result:
            self._report(result, page, resumed=True)
        return result is not None

    def _report(self, outcome: Outcome, page: int | None, resumed: bool) -> None:
        if isinstance(given := self.given, Input):
            line = AnswerLine.of(given.name, page, outcome, self.is_json)
        else:
            line = AnswerLine.of(given.custom_id, page, outcome, self.is_json)
            line.line = given.line
            line.response = outcome if isinstance(outcome, ChatCompletion) else None
        self.report.write(line, resumed)
