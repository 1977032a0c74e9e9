"""A row's way through a worker: fetch, prepare, engine, commit. The stages overlap."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Protocol

from lensq.protocol.answer_line import Outcome
from lensq.protocol.errors import JobError, Problem
from lensq.workers.admission import MOST_SLOW, Admission, Bounds, RowTask
from lensq.workers.answering import answer
from lensq.workers.engine_client import EngineClient
from lensq.workers.health import WorkerHealth
from lensq.workers.model_choice import ModelChoice
from lensq.workers.preprocessor_pool import PreprocessorPool
from lensq.workers.row import Row

log = logging.getLogger(__name__)


class Work(Protocol):
    """Where a single job comes from and where its outcome goes. Both methods run in threads."""

    def fetch(self) -> Row | None:
        """None if there is nothing left to do. A `JobError` becomes the row's outcome."""

    def commit(self, outcome: Outcome) -> None: ...


class Pipeline:
    def __init__(self, model: str, engine: EngineClient, preprocessors: PreprocessorPool) -> None:
        self.loaded, self.health = engine.loaded.result(), engine.health
        self.bounds = bounds = Bounds.of(self.loaded)
        self.single, self.bulk = Admission(bounds), Admission(bounds)
        self._model, self._engine, self._preprocessors = model, engine, preprocessors
        self._fetchers = ThreadPoolExecutor(2 * (bounds.ahead + MOST_SLOW), "fetch")
        self._writers = ThreadPoolExecutor(bounds.ahead, "write")

    def start(self, work: Work) -> RowTask:
        """The task ends with the commit, or with what `work` raised. Cancel it to drop the job."""
        return self.single.add(asyncio.create_task(self._run(work)))

    async def fetch[T](self, action: Callable[[], T], bulk: bool) -> T:
        with (self.bulk if bulk else self.single).fetching():
            return await asyncio.get_running_loop().run_in_executor(self._fetchers, action)

    def write[T](self, action: Callable[[], T]) -> asyncio.Future[T]:
        """On threads that no download can hold up."""
        return asyncio.get_running_loop().run_in_executor(self._writers, action)

    async def count_pages(self, document: Path) -> int | None:
        """None for a single picture. Raises `JobError`."""
        if isinstance(count := await self._preprocessors.count_pages(document), JobError):
            raise count
        return count

    async def answer(self, row: Row) -> Outcome:
        """Call it from a task that the row's admission holds."""
        admission = self.bulk if row.bulk else self.single
        admission.fetched(sum(len(image) for image in row.images if isinstance(image, bytes)))
        try:
            prompt = await self._preprocessors.prepare(row.request, row.images, row.tenant)
            if isinstance(prompt, JobError):
                return prompt.problem
            row.images.clear()
            admission.prepared(len(prompt))
            return await answer(self._engine, self._model, row, prompt)
        except Exception as error:
            return unexpected(error)

    def close(self) -> None:
        for admission in (self.single, self.bulk):
            admission.cancel_all()
        self._fetchers.shutdown(wait=False, cancel_futures=True)

    async def _run(self, work: Work) -> None:
        outcome: Outcome
        try:
            if (row := await self.fetch(work.fetch, bulk=False)) is None:
                return
            outcome = await self.answer(row)
        except JobError as error:
            outcome = error.problem
        await self.write(lambda: work.commit(outcome))


def unexpected(error: Exception) -> Problem:
    """A fault of ours that one row brings out must fail that row, or it would come for ever."""
    log.error("a row failed", exc_info=error)
    return Problem(code="engine_error", message=f"lensq failed on this job: {type(error).__name__}")


@asynccontextmanager
async def open_pipeline(
    choice: ModelChoice, health: WorkerHealth | None = None
) -> AsyncIterator[Pipeline]:
    """Load the model. If a child cannot start, now or later, the block ends in `WorkerError`."""
    engine, preprocessors = EngineClient(choice, health), PreprocessorPool(choice)
    try:
        async with asyncio.TaskGroup() as group:
            children = [engine.keep_running(), preprocessors.keep_one_running()]
            keepers = [group.create_task(keeper) for keeper in children]
            await engine.loaded
            await preprocessors.ready.wait()
            pipeline = Pipeline(choice.model, engine, preprocessors)
            for _ in range(1, pipeline.bounds.preprocessors):
                keepers.append(group.create_task(preprocessors.keep_one_running()))
            try:
                yield pipeline
            finally:
                pipeline.close()
                for keeper in keepers:
                    keeper.cancel()
    except ExceptionGroup as errors:
        first: Exception = errors
        while isinstance(first, ExceptionGroup):
            first = first.exceptions[0]
        raise first from None
