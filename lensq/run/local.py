"""Answers a run's rows on this machine, with no server and no Redis."""

import asyncio
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue

from lensq.data.fetch import ImageFetcher, read_file
from lensq.grammar.trial import try_schema
from lensq.infra.settings import LOCAL_TENANT, Settings
from lensq.protocol.answer_line import Outcome
from lensq.protocol.errors import JobError
from lensq.protocol.recipe import Recipe
from lensq.run.work import Input, Observer, Work
from lensq.workers.model_choice import ModelChoice
from lensq.workers.pipeline import Pipeline, Row, WorkItem, open_pipeline


class LocalExecutor:
    """The model stays loaded from one run to the next, until `close` or until a run fails."""

    def __init__(self, choice: ModelChoice, settings: Settings) -> None:
        self._choice = choice
        self._fetcher = ImageFetcher(settings.model_copy(update={"tenants": None}), LOCAL_TENANT)
        self._thread: _PipelineThread | None = None

    def lists(self, name: str) -> bool:
        return False

    def check(self, recipe: Recipe) -> str:
        try_schema(recipe)
        return self._choice.model

    def start(self, observer: Observer) -> str:
        if not (self._thread and self._thread.is_alive()):
            observer.notify(f"Loading {self._choice.model}")
            self._thread = _PipelineThread(self._choice)
            self._thread.load()
        loaded, quantize = self._thread.pipeline.loaded, self._choice.quantize
        rounded = f", quantized to {quantize}" if quantize else ""
        observer.notify(f"Running on {loaded.device} in {loaded.dtype}{rounded}")
        return loaded.fingerprint

    def answer(self, work: Work) -> None:
        assert self._thread
        pipeline = self._thread.pipeline
        self._thread.feed(_RunItem(given, work, pipeline, self._fetcher) for given in work.inputs)

    def close(self) -> None:
        if self._thread:
            self._thread.stop()


class _PipelineThread(threading.Thread):
    """Runs the pipeline's event loop, so that the caller may block, or have a loop of its own."""

    pipeline: Pipeline

    def __init__(self, choice: ModelChoice) -> None:
        super().__init__(name="pipeline", daemon=True)
        self._requests = asyncio.Queue[Iterable[WorkItem]]()
        self._replies = SimpleQueue[BaseException | None]()
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._serve(choice))

    def load(self) -> None:
        self.start()
        self._wait()

    def feed(self, items: Iterable[WorkItem]) -> None:
        with suppress(RuntimeError):  # the loop has closed, and the reply says why
            self._loop.call_soon_threadsafe(self._requests.put_nowait, items)
        self._wait()

    def stop(self) -> None:
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._task.cancel)
        self.join()

    def run(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop):
                self._loop.run_until_complete(self._task)
        except BaseException as error:
            self._replies.put(error)

    async def _serve(self, choice: ModelChoice) -> None:
        async with open_pipeline(choice) as self.pipeline:
            while True:
                self._replies.put(None)
                items = await self._requests.get()
                async with asyncio.TaskGroup() as group:
                    await self.pipeline.feed(items, group)

    def _wait(self) -> None:
        """An error or Ctrl-C stops the pipeline and its child processes before it is raised."""
        try:
            if error := self._replies.get():
                raise error
        except BaseException:
            self.stop()
            raise


@dataclass
class _RunItem:
    """The `WorkItem` for a file, or for a table's row."""

    given: Input
    work: Work
    pipeline: Pipeline
    fetcher: ImageFetcher
    key: str = ""  # in the answer cache, once the images are fetched

    async def fetch(self) -> Row | None:
        return await self.pipeline.fetch(self._fetch, bulk=True)

    async def _pages_to_do(self, count: int) -> list[int]:
        resume = self.work.resume_document
        return await self.pipeline.write(lambda: resume(self.given, self.key, count))

    async def commit(self, outcome: Outcome, page: int | None) -> None:
        def commit() -> None:
            self.work.cache.put(self.key, page, outcome)
            self.work.write(self.given, page, outcome)

        await self.pipeline.write(commit)

    def _fetch(self) -> Row | None:
        if isinstance(given := self.given, str):
            request, images, row = self.work.recipe.request(url=""), [read_file(given)], None
        elif given.problem:
            raise JobError.of(given.problem)
        else:
            request = given.request(self.work.recipe)
            images, row = self.fetcher.fetch(request), given
        self.key = self.work.cache.key_of(*images, row=row)
        if self.work.resume(given, self.key):
            return None
        name, pages_to_do = f"job_{self.key[:32]}", None if row and row.body else self._pages_to_do
        return Row(name, LOCAL_TENANT, request, [*images], bulk=True, pages_to_do=pages_to_do)
