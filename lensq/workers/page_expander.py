"""Feed bulk rows to the pipeline as it has room. A document becomes one row for each page."""

import asyncio
import os
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import IO, Protocol

from lensq.infra.store.base import StoreError
from lensq.media.sniff import may_have_pages
from lensq.media.source import DocumentPage
from lensq.protocol.answer_line import Outcome, require_whole_json
from lensq.protocol.completion import ChatCompletion
from lensq.protocol.errors import JobError
from lensq.workers.pipeline import Pipeline, unexpected
from lensq.workers.row import Row


class Item(Protocol):
    """Where a bulk row comes from and where its outcomes go."""

    @property
    def by_page(self) -> bool:
        """Else it is a chat request, which sees all of a document's pages at once."""

    async def fetch(self) -> Row | None:
        """None if there is nothing left to do. A `JobError` becomes the row's outcome."""

    async def pages_to_do(self, count: int) -> list[int]: ...

    async def commit(self, outcome: Outcome, page: int | None) -> None: ...


class PageExpander:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._turn = asyncio.Lock()  # a document keeps it, so that few are open at a time

    async def room(self) -> int:
        async with self._turn:
            return await self._pipeline.bulk.room()

    async def feed(self, items: Iterable[Item], group: asyncio.TaskGroup) -> None:
        """Returns once all have started. They end in `group`."""
        room = 0
        for item in items:
            room = (room or await self.room()) - 1
            self._pipeline.bulk.add(group.create_task(self._run(item, group)))

    async def _run(self, item: Item, group: asyncio.TaskGroup) -> None:
        try:
            if (row := await item.fetch()) is None:
                return
            if item.by_page and await self._start_pages(item, row, group):
                return
        except JobError as error:
            await item.commit(error.problem, None)
        except StoreError, OSError:  # this machine's trouble, and no fault of the row
            raise
        except Exception as error:
            await item.commit(unexpected(error), None)
        else:
            await self._answer(item, row, None)

    async def _start_pages(self, item: Item, row: Row, group: asyncio.TaskGroup) -> bool:
        """False if the row is a single picture."""
        if not (isinstance(data := row.images[0], bytes) and may_have_pages(data)):
            return False
        self._pipeline.bulk.fetched(len(data))
        with ExitStack() as stack:
            file = stack.enter_context(tempfile.TemporaryFile())  # a kill cannot leave it behind
            await asyncio.to_thread(file.write, data)
            file.flush()
            if count := await self._pipeline.count_pages(_path(file)):
                pages = await item.pages_to_do(count)
                group.create_task(self._run_pages(item, replace(row, images=[]), file, pages))
                stack.pop_all()
        return bool(count)

    async def _run_pages(self, item: Item, row: Row, file: IO[bytes], pages: list[int]) -> None:
        with file:
            async with asyncio.TaskGroup() as group, self._turn:
                for page in pages:
                    await self._pipeline.bulk.room()
                    one = replace(
                        row, id=f"{row.id}-{page}", images=[DocumentPage(_path(file), page)]
                    )
                    self._pipeline.bulk.add(group.create_task(self._answer(item, one, page)))

    async def _answer(self, item: Item, row: Row, page: int | None) -> None:
        outcome = await self._pipeline.answer(row)
        if isinstance(outcome, ChatCompletion) and row.request.wants_json:
            outcome = require_whole_json(outcome)
        await item.commit(outcome, page)


def _path(file: IO[bytes]) -> Path:
    return Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")
