"""Admission control: enough rows in flight to keep the engine busy, within a bound on memory."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lensq.infra.processes import usable_cores
from lensq.workers.model_choice import Loaded

MIB = 2**20
SLOW_SECONDS, MOST_SLOW = 0.5, 32
FILE_BYTES = 512 * MIB  # for files being fetched, estimated from the largest recent file

RowTask = asyncio.Task[None]


@dataclass(frozen=True)
class Bounds:
    preprocessors: int
    ahead: int  # rows being fetched or preprocessed
    rows: int  # rows in any stage
    image_bytes: int  # no row is admitted while the packed prompts hold this much

    @classmethod
    def of(cls, loaded: Loaded, open_files: int) -> Bounds:
        """On a CPU the engine needs the cores. A GPU needs them all to keep it fed."""
        cores, engines = usable_cores(), loaded.device.count(",") + 1
        # Each row holds a descriptor. Both admissions together may use half of those allowed.
        rows = min(2 * loaded.step_sequences * engines, open_files // 4)
        if loaded.device.startswith("cpu"):
            return cls(1 + cores // 16, 32 * engines, rows, 128 * MIB * engines)
        preprocessors = max(1, min(16 * engines, cores - 1 - engines))
        return cls(preprocessors, 32 * engines + 2 * preprocessors, rows, 2048 * MIB * engines)


class Admission:
    """Single jobs and bulk rows have one each, so that neither can keep the other out."""

    def __init__(self, bounds: Bounds) -> None:
        self._bounds, self._bytes, self._largest = bounds, 0, 32.0 * MIB
        self._rows: dict[RowTask, int] = {}  # with the bytes that each holds
        self._ahead: set[RowTask] = set()
        self._slow: set[RowTask] = set()
        self._changed = asyncio.Event()

    async def room(self) -> int:
        """Wait until more rows may start, and say how many."""
        while True:
            ahead = len(self._ahead) - min(len(self._slow), MOST_SLOW)
            fit = int(FILE_BYTES / (self._largest + 1)) - ahead
            room = min(self._bounds.ahead - ahead, self._bounds.rows - len(self._rows), fit)
            if room > 0 and self._bytes < self._bounds.image_bytes:
                return room
            self._changed.clear()
            await self._changed.wait()

    def add(self, task: RowTask) -> RowTask:
        self._rows[task] = 0
        self._ahead.add(task)
        task.add_done_callback(self._forget)
        return task

    @contextmanager
    def fetching(self) -> Iterator[None]:
        """A download that takes over `SLOW_SECONDS` stops counting against `Bounds.ahead`."""

        def mark_slow() -> None:
            self._slow.add(task)
            self._changed.set()

        task = _current()
        timer = asyncio.get_running_loop().call_later(SLOW_SECONDS, mark_slow)
        try:
            yield
        finally:
            timer.cancel()
            self._slow.discard(task)

    def fetched(self, size: int) -> None:
        self._largest = max(size, 0.95 * self._largest)

    def preprocessed(self, size: int) -> None:
        self._rows[task := _current()] = size
        self._bytes += size
        self._ahead.remove(task)
        self._changed.set()

    def release(self) -> None:
        """Stop counting the current task as a row."""
        self._forget(_current())

    def cancel_all(self) -> None:
        for task in self._rows:
            task.cancel()

    def _forget(self, task: RowTask) -> None:
        self._bytes -= self._rows.pop(task, 0)
        self._ahead.discard(task)
        self._changed.set()


def _current() -> RowTask:
    task = asyncio.current_task()
    assert task
    return task
