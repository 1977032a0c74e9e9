"""The one path for a row: fetch, preprocess, engine, commit. The stages of different rows overlap.

A single job, a batch's row and a row of `lensq run` differ only in their `WorkItem`.
"""

import asyncio
import logging
import os
import secrets
import tempfile
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Protocol

from lensq.engine.request import Delta, RequestError
from lensq.grammar import trial
from lensq.infra.processes import raise_open_file_limit
from lensq.infra.store.base import StoreError
from lensq.media.sniff import may_have_pages
from lensq.media.source import DocumentPage, ImageSource
from lensq.protocol.answer_line import Outcome, require_whole_json
from lensq.protocol.chat import ChatRequest
from lensq.protocol.completion import ChatCompletion
from lensq.protocol.errors import JobError, Problem
from lensq.workers.adapter import completion_of, engine_request_of, prompt_task_of, stream_delta_of
from lensq.workers.admission import MOST_SLOW, Admission, Bounds, RowTask
from lensq.workers.engine_client import EngineClient
from lensq.workers.health import WorkerHealth
from lensq.workers.model_choice import ModelChoice
from lensq.workers.preprocessor_pool import PreprocessorPool

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Row:
    """One request whose images have been fetched."""

    id: str
    tenant: str
    request: ChatRequest
    images: list[ImageSource]
    bulk: bool = False
    publish: Callable[[str], None] | None = None  # takes a streamed delta, and must not block

    @classmethod
    def of(
        cls, name: str, tenant: str, request: ChatRequest, images: list[bytes], bulk: bool = False
    ) -> Row:
        for image in request.images():
            image.url = ""  # a data URL would be a second copy of the image
        return cls(name, tenant, request, [*images], bulk)


class WorkItem(Protocol):
    """Where a row comes from and where its outcomes go."""

    @property
    def by_page(self) -> bool:
        """True if each page of a document is a row. A chat request sees all pages at once."""

    async def fetch(self) -> Row | None:
        """Return None if there is nothing left to do.

        A `StoreError` or `OSError` is this machine's trouble, and ends the row's task with no
        outcome. Any other error becomes the row's outcome.
        """

    async def pages_to_do(self, count: int) -> list[int]:
        """Which of a document's `count` pages need an answer. Called only if `by_page`."""

    async def commit(self, outcome: Outcome, page: int | None) -> None: ...


class Pipeline:
    def __init__(
        self, model: str, engine: EngineClient, preprocessors: PreprocessorPool, bounds: Bounds
    ) -> None:
        self.loaded, self.health = engine.loaded.result(), engine.health
        self.single, self.bulk = Admission(bounds), Admission(bounds)
        self._model, self._engine, self._preprocessors = model, engine, preprocessors
        self._fetchers = ThreadPoolExecutor(2 * (bounds.ahead + MOST_SLOW), "fetch")
        self._writers = ThreadPoolExecutor(bounds.ahead, "write")
        self._bulk_turn = asyncio.Lock()  # a document holds it, so that few are open at a time
        # Rows with the same schema wait for one trial.
        loop, threads = asyncio.get_running_loop(), ThreadPoolExecutor(trial.SANDBOXES, "schema")
        self._trial_of = lru_cache(64)(partial(loop.run_in_executor, threads, trial.schema_fault))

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
        try:
            if (row := await item.fetch()) is None:
                return
            document = await self._open_document(item, row) if item.by_page else None
        except StoreError, OSError:
            raise
        except Exception as error:
            await item.commit(_problem_of(error), None)
        else:
            await (self._run_pages(item, row, *document) if document else self._answer(item, row))

    async def _open_document(self, item: WorkItem, row: Row) -> tuple[IO[bytes], list[int]] | None:
        """Spool a document to a file and list its pages to do. None for a single picture."""
        if not (isinstance(data := row.images[0], bytes) and may_have_pages(data)):
            return None
        self.bulk.fetched(len(data))
        with ExitStack() as stack:
            file = stack.enter_context(tempfile.TemporaryFile())  # a kill cannot leave it behind
            await asyncio.to_thread(file.write, data)
            file.flush()
            if not (count := await self._preprocessors.count_pages(_path(file))):
                return None
            pages = await item.pages_to_do(count)
            stack.pop_all()
        return file, pages

    async def _run_pages(self, item: WorkItem, row: Row, file: IO[bytes], pages: list[int]) -> None:
        """Each page is admitted as a row, and the document itself no longer counts as one."""
        row.images.clear()
        self.bulk.release()
        with file:
            async with asyncio.TaskGroup() as group, self._bulk_turn:
                for page in pages:
                    await self.bulk.room()
                    image = DocumentPage(_path(file), page)
                    page_row = replace(row, id=f"{row.id}-{page}", images=[image])
                    self.bulk.add(group.create_task(self._answer(item, page_row, page)))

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
        row.images.clear()
        admission.preprocessed(len(prompt))
        listener = row.publish and partial(self._publish, row.publish, secrets.token_hex(8))
        output = await self._engine.answer(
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

    def _publish(self, publish: Callable[[str], None], attempt: str, delta: Delta) -> None:
        publish(stream_delta_of(delta, attempt, self.loaded.fingerprint).model_dump_json())


def _problem_of(error: Exception) -> Problem:
    """A bug that one row brings out must fail that row, or the row would be retried for ever."""
    if isinstance(error, JobError):
        return error.problem
    log.error("a row failed", exc_info=error)
    return Problem(code="engine_error", message=f"lensq failed on this job: {type(error).__name__}")


def _path(file: IO[bytes]) -> Path:
    return Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")


@asynccontextmanager
async def open_pipeline(
    choice: ModelChoice, health: WorkerHealth | None = None
) -> AsyncIterator[Pipeline]:
    """Load the model. If a child cannot start, now or later, the block ends in `WorkerError`."""
    open_files, engine = raise_open_file_limit(), EngineClient(choice, health)
    preprocessors = PreprocessorPool(engine.checkpoint)
    try:
        async with asyncio.TaskGroup() as group:
            children = [engine.keep_running(), preprocessors.keep_one_running()]
            keepers = [group.create_task(keeper) for keeper in children]
            bounds = Bounds.of(await engine.loaded, open_files)
            await preprocessors.ready.wait()
            pipeline = Pipeline(choice.model, engine, preprocessors, bounds)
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
