"""A chunk of a batch that this worker holds."""

import asyncio
import logging
import threading
from contextlib import suppress
from dataclasses import dataclass, field

from lensq.data.fetch import is_at_hand
from lensq.infra.redis.client import redis_may_fail
from lensq.infra.store.base import StoreError
from lensq.protocol.answer_line import Outcome
from lensq.protocol.result_line import row_id
from lensq.protocol.row import BatchRow
from lensq.service.batches.chunks import Chunk, ChunkKey, RowResult
from lensq.service.batches.records import BatchHeader, BatchRecords, batch_task
from lensq.service.services import Services
from lensq.workers.pipeline import Pipeline, Row

log = logging.getLogger(__name__)

SEGMENT_SECONDS = 2  # the longest that a finished row waits for its neighbours
GATHER_SECONDS = 0.4  # in a large batch, so that one run of `advance` counts many chunks
SMALL_CHUNKS = 32
LAST_WRITE_PAUSES = (1, 2, 3, 4)  # waiting is far cheaper than answering the rows again


class ClaimedChunk:
    def __init__(self, services: Services, full_id: str, pipeline: Pipeline) -> None:
        self.all_started = asyncio.Event()
        self.key, self.pipeline = ChunkKey.of(full_id), pipeline
        self.tenant = full_id.partition("/")[0]
        self.sources = services.fetcher(self.tenant)
        self.results: list[RowResult] = []
        self._services, self._records = services, BatchRecords(services.store)
        self._writing, self._written = threading.Lock(), 0

    def start(self) -> asyncio.Task[None]:
        """However it ends, finished rows are written. Unless all are, the claim lapses."""
        task = asyncio.create_task(self._run())
        task.add_done_callback(lambda _: self.all_started.set())
        return task

    async def _run(self) -> None:
        if (chunk := await self.pipeline.write(self._load)) is None or chunk.is_done:
            return None
        items = [_ChunkRow(self, chunk, row) for row in chunk.rows if chunk.missing(row)]
        writer = asyncio.create_task(self._write_now_and_then(chunk))
        try:
            async with asyncio.TaskGroup() as rows:
                await self.pipeline.feed(items, rows)
                self.all_started.set()
        except BaseException:
            await asyncio.shield(self.pipeline.write(lambda: self._try_to_write(chunk)))
            raise
        finally:
            writer.cancel()
        for pause in LAST_WRITE_PAUSES:
            with suppress(StoreError):
                return await self.pipeline.write(lambda: self._write(chunk))
            await asyncio.sleep(pause)
        return await self.pipeline.write(lambda: self._write(chunk))

    async def _write_now_and_then(self, chunk: Chunk) -> None:
        while True:
            await asyncio.sleep(SEGMENT_SECONDS)
            if self._written < len(self.results):
                await self.pipeline.write(lambda: self._try_to_write(chunk))

    def _load(self) -> Chunk | None:
        chunk = Chunk.load(self._services.store, self.key) if self._is_open() else None
        self._tell(chunk)  # one chunk fewer is waiting
        return chunk

    def _try_to_write(self, chunk: Chunk) -> None:
        try:
            self._write(chunk)
        except StoreError as error:
            log.warning("rows of %s are not written yet: %s", self.key.full_id, error)

    def _is_open(self) -> bool:
        return isinstance(self._records.state(self.key.batch), BatchHeader)

    def _write(self, chunk: Chunk) -> None:
        if not self._is_open():  # answers must not outlive a batch that was deleted
            return self._tell(None)
        with self._writing:
            results = self.results[self._written :]
            chunk.commit(results)
            self._written += len(results)
        return self._tell(chunk)

    def _tell(self, chunk: Chunk | None) -> None:
        with redis_may_fail():
            if chunk is None or chunk.is_done:
                self._services.queue.remove(self.key.full_id)
            pause = GATHER_SECONDS if self.key.number > SMALL_CHUNKS else 0
            self._services.task_queue.schedule(batch_task("advance", self.key.batch), pause)


@dataclass
class _ChunkRow:
    claim: ClaimedChunk
    chunk: Chunk
    row: BatchRow
    pages: list[int] = field(default_factory=list)

    async def fetch(self) -> Row:
        claim, request = self.claim, self.row.request(self.chunk.recipe)
        if is_at_hand(request):
            images = claim.sources.fetch(request)
        else:
            fetch = claim.sources.fetch
            images = await claim.pipeline.fetch(lambda: fetch(request, self.row.version), bulk=True)
        name = row_id(claim.key.batch, self.row.line, None)
        pages_to_do = None if self.row.body else self._pages_to_do
        return Row(name, claim.tenant, request, [*images], bulk=True, pages_to_do=pages_to_do)

    async def _pages_to_do(self, count: int) -> list[int]:
        """If another worker began the document, its pages stand as that one counted them."""
        missing = sorted(filter(None, [*self.chunk.missing(self.row)]))
        self.pages = missing or self.row.pages or [*range(1, count + 1)]
        return self.pages

    async def commit(self, outcome: Outcome, page: int | None) -> None:
        self.claim.results.append(RowResult(self.row, outcome, page, self.pages))
