"""The one path for a row: fetch, preprocess, engine, commit. The stages of different rows overlap.

A single job, a batch's row and a row of `lensq run` differ only in their `WorkItem`.
"""

import asyncio
import logging
import os
import secrets
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Protocol

from lensq.engine.request import Delta, RequestError
from lensq.grammar import trial
from lensq.infra.processes import raise_open_file_limit
from lensq.infra.retry import retry
from lensq.infra.store.base import StoreError
from lensq.media.sniff import container_of
from lensq.media.source import DocumentPage, ImageSource
from lensq.protocol.answer_line import Outcome, require_whole_json
from lensq.protocol.chat import ChatRequest
from lensq.protocol.completion import ChatCompletion
from lensq.protocol.errors import JobError, Problem
from lensq.workers.adapter import completion_of, engine_request_of, prompt_task_of, stream_delta_of
from lensq.workers.admission import MOST_SLOW, Admission, Bounds, RowTask
from lensq.workers.engine_pool import EnginePool, devices_of, image_key
from lensq.workers.health import WorkerHealth
from lensq.workers.model_choice import ModelChoice
from lensq.workers.preprocessor_pool import PreprocessorPool

log = logging.getLogger(__name__)

TRIAL_PAUSES = (1, 4)  # few, since a schema that never gets a verdict must fail in the end

type PagesToDo = Callable[[int], Awaitable[list[int]]]  # of that many, those that need an answer


@dataclass(frozen=True)
class Row:
    """One request whose images have been fetched."""

    id: str
    tenant: str
    request: ChatRequest
    images: list[ImageSource]
    bulk: bool = False
    publish: Callable[[str], None] | None = None  # takes a streamed delta, and must not block
    pages_to_do: PagesToDo | None = None  # if each page is a row; a chat request sees all at once

    def __post_init__(self) -> None:
        for image in self.request.images():
            image.url = ""  # a data URL would be a second copy of the image


class WorkItem(Protocol):
    """Where a row comes from and where its outcomes go."""

    async def fetch(self) -> Row | None:
        """Return None if there is nothing left to do.

        A `StoreError` or `OSError` is this machine's trouble, and ends the row's task with no
        outcome. Any other error becomes the row's outcome.
        """

    async def commit(self, outcome: Outcome, page: int | None) -> None: ...


class Pipeline:
    def __init__(
        self, model: str, engines: EnginePool, preprocessors: PreprocessorPool, bounds: Bounds
    ) -> None:
        self.loaded, self.health = engines.loaded, engines.health
        self.single, self.bulk = Admission(bounds), Admission(bounds)
        self._model, self._engines, self._preprocessors = model, engines, preprocessors
        self._fetchers = ThreadPoolExecutor(2 * (bounds.ahead + MOST_SLOW), "fetch")
        self._writers = ThreadPoolExecutor(bounds.ahead, "write")
        self._trials = ThreadPoolExecutor(trial.SANDBOXES, "schema")
        self._bulk_turn = asyncio.Lock()  # a document holds it, so that few are open at a time
        # Rows with the same schema wait for one trial, and hold no thread meanwhile.
        self._trial_of = lru_cache(64)(self._start_trial)

    def start(self, item: WorkItem) -> RowTask:
        """Start a single job. The task ends with the commit. Cancel it to drop the job."""
        return self.single.add(asyncio.create_task(self._run(item)))

    async def feed(self, items: Iterable[WorkItem], group: asyncio.TaskGroup) -> None:
        """Start bulk rows in `group` as there is room, and return once all have started."""
        room = 0
        for item in items:
            room = (room or await self.bulk_room()) - 1
            self.bulk.add(group.create_task(self._run(item)))

    async def bulk_room(self) -> int:
        """Wait until open documents have started all their pages and more rows may start."""
        async with self._bulk_turn:
            return await self.bulk.room()

    async def fetch[T](self, action: Callable[[], T], bulk: bool) -> T:
        """Run a download on a thread. Call it from `WorkItem.fetch`."""
        with (self.bulk if bulk else self.single).fetching():
            return await asyncio.get_running_loop().run_in_executor(self._fetchers, action)

    def write[T](self, action: Callable[[], T]) -> asyncio.Future[T]:
        """Run a call to the store on a thread that no download can hold up."""
        return asyncio.get_running_loop().run_in_executor(self._writers, action)

    def close(self) -> None:
        for admission in (self.single, self.bulk):
            admission.cancel_all()
        self._fetchers.shutdown(wait=False, cancel_futures=True)

    async def _run(self, item: WorkItem) -> None:
        with ExitStack() as spool:
            try:
                if (row := await item.fetch()) is None:
                    return None
                pages = await self._pages_of(row, spool)
            except StoreError, OSError:
                raise
            except Exception as error:
                return await item.commit(_problem_of(error), None)
            if pages is None:
                return await self._answer(item, row)
            return await self._run_pages(item, row, pages)

    async def _pages_of(self, row: Row, spool: ExitStack) -> list[DocumentPage] | None:
        """A document's pages to do, in a file that `spool` closes. None for a single picture."""
        data = row.images[0] if row.images else None
        if not (row.pages_to_do and isinstance(data, bytes) and container_of(data)):
            return None
        self.bulk.fetched(len(data))
        # It has no name, so a kill cannot leave it behind.
        file = spool.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        await asyncio.to_thread(file.write, data)
        file.flush()
        path = Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")
        if count := await self._preprocessors.count_pages(path):
            return [DocumentPage(path, page) for page in await row.pages_to_do(count)]
        file.close()
        return None

    async def _run_pages(self, item: WorkItem, row: Row, pages: list[DocumentPage]) -> None:
        """Each page is admitted as a row, and the document itself no longer counts as one."""
        row.images.clear()
        self.bulk.release()
        async with asyncio.TaskGroup() as group, self._bulk_turn:
            for page in pages:
                await self.bulk.room()
                page_row = replace(row, id=f"{row.id}-{page.number}", images=[page])
                self.bulk.add(group.create_task(self._answer(item, page_row, page.number)))

    async def _answer(self, item: WorkItem, row: Row, page: int | None = None) -> None:
        try:
            outcome = await self._complete(row)
        except Exception as error:
            outcome = _problem_of(error)
        if row.bulk and row.request.wants_json and isinstance(outcome, ChatCompletion):
            outcome = require_whole_json(outcome)
        await item.commit(outcome, page)

    async def _complete(self, row: Row) -> Outcome:
        request, admission = row.request, self.bulk if row.bulk else self.single
        admission.fetched(sum(len(image) for image in row.images if isinstance(image, bytes)))
        if schema := request.schema_text():
            await self._try_schema(schema)
        prompt = await self._preprocessors.build_prompt(
            prompt_task_of(request, row.images, row.tenant)
        )
        engine = self._engines.engine_for(image_key(row.images))
        row.images.clear()
        admission.preprocessed(len(prompt))
        listener = row.publish and partial(self._publish, row.publish, secrets.token_hex(8))
        output = await engine.answer(
            engine_request_of(request, prompt, row.tenant, row.bulk, bool(listener)), listener
        )
        if isinstance(output, RequestError):
            return JobError.of(output).problem
        return completion_of(output, request, row.id, self._model, self.loaded.fingerprint)

    async def _try_schema(self, schema: bytes) -> None:
        try:
            fault = await asyncio.shield(self._trial_of(schema))
        except Exception as error:
            self._trial_of.cache_clear()  # there was no verdict, so the next row tries again
            raise JobError("engine_error", f"the schema could not be tried: {error}") from error
        if fault:
            raise JobError("invalid_schema", fault)

    def _start_trial(self, schema: bytes) -> asyncio.Future[str | None]:
        ask = partial(trial.schema_fault, schema)
        return asyncio.wrap_future(self._trials.submit(retry, ask, Exception, TRIAL_PAUSES))

    def _publish(self, publish: Callable[[str], None], attempt: str, delta: Delta) -> None:
        publish(stream_delta_of(delta, attempt, self.loaded.fingerprint).model_dump_json())


def _problem_of(error: Exception) -> Problem:
    """A bug that one row brings out must fail that row, or the row would be retried for ever."""
    if isinstance(error, JobError):
        return error.problem
    log.error("a row failed", exc_info=error)
    return Problem(code="engine_error", message=f"lensq failed on this job: {type(error).__name__}")


@asynccontextmanager
async def open_pipeline(
    choice: ModelChoice, health: WorkerHealth | None = None
) -> AsyncIterator[Pipeline]:
    """Load the model. If a child cannot start, now or later, the block ends in `WorkerError`."""
    pool = EnginePool(choice, await devices_of(choice), health or WorkerHealth())
    open_files = raise_open_file_limit()
    preprocessors = PreprocessorPool(pool.engines[0].checkpoint)
    try:
        async with asyncio.TaskGroup() as group:
            children = [*(x.keep_running() for x in pool.engines), preprocessors.keep_one_running()]
            keepers = [group.create_task(keeper) for keeper in children]
            await pool.load()
            bounds = Bounds.of(pool.loaded, open_files)
            await preprocessors.ready.wait()
            pipeline = Pipeline(choice.model, pool, preprocessors, bounds)
            for _ in range(1, bounds.preprocessors):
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
