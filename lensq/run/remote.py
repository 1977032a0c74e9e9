"""Has a server answer a run's rows, as batches that go on if the run is stopped.

Until the run ends, each batch has a `_Note` at `runs/<digest>`, so that a rerun can follow it.
"""

import hashlib
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any

from PIL import Image
from pydantic import BaseModel

from lensq.client import Batch, Client, FailedError, Job, LensqError, RefusedError
from lensq.client.client import Inputs
from lensq.client.images import name_of
from lensq.data.fetch import read_file
from lensq.data.grants import is_s3
from lensq.data.sources.formats import is_table
from lensq.infra.threads import for_each
from lensq.protocol.batch import BatchObject
from lensq.protocol.errors import JobError
from lensq.protocol.recipe import Recipe
from lensq.protocol.result_line import ResultLine
from lensq.run.work import Observer, Work, describe_skipped, identity_of

RUNS = "runs"
BATCH_BYTES = 192 * 2**20  # so that the server starts on some files while the rest are sent
TITLE_CHARACTERS = 200
PROBE_SECONDS = 3  # after which the user is told what the run waits for
WAITING = "Waiting for a worker for {}; one may still be loading"


class RemoteExecutor:
    def __init__(self, client: Client, model: str | None) -> None:
        self._client, self._asked, self._model = client, model, ""

    def lists(self, name: str) -> bool:
        return is_s3(name) or is_table(name)

    def check(self, recipe: Recipe) -> str:
        self._model = self._client.model(self._asked)
        return self._model

    def start(self, observer: Observer) -> str:
        """Learns the fingerprint from a job of one token.

        Only a live worker knows it, since a stopped worker's last report may be the old model's.
        A job also wakes a service that has scaled to zero.
        """
        blank = Image.new("RGB", (64, 64))
        job = self._client.submit(blank, model=self._model, detail="low", max_tokens=1)
        try:
            try:
                answer = job.wait(PROBE_SECONDS)
            except TimeoutError:
                observer.notify(WAITING.format(self._model))
                answer = job.wait()
        finally:
            _delete_soon(job)
        # An older server sends none, so none of its answers is cached.
        fallback = hashlib.sha256(f"{self._client.url} {self._model}".encode()).hexdigest()
        return answer.system_fingerprint or fallback

    def answer(self, work: Work) -> None:
        _RemoteRun(self._client, work).answer()

    def close(self) -> None:
        self._client.close()


def _delete_soon(job: Job) -> None:
    """A server that is down must not hold up Ctrl-C for all of the client's retries."""

    def delete() -> None:
        with suppress(LensqError):
            job.delete()

    (thread := threading.Thread(target=delete, daemon=True)).start()
    thread.join(PROBE_SECONDS)


class _Note(BaseModel):
    batch_id: str
    fingerprint: str  # the server's, when the batch was started
    keys: dict[str, str]  # of each row's file, by `custom_id`


@dataclass(frozen=True)
class _Started:
    batch: Batch
    keys: dict[str, str]


class _RemoteRun:
    """A run has a part for each batch: one for each unlisted input, and some for local files."""

    def __init__(self, client: Client, work: Work) -> None:
        self._client, self._work, self._notify = client, work, work.observer.notify
        self._recipe, self._cache, self._store = work.recipe, work.cache, work.cache.store
        self._notes: list[str] = []
        self._names = defaultdict[str, list[str]](list)  # of the unanswered files, by cache key
        self._is_waiting = False

    def answer(self) -> None:
        batches = {name: self._start_unlisted(name) for name in self._work.unlisted}
        if files := [given for given in self._work.inputs if isinstance(given, str)]:
            self._answer_files(files)
        seen = set[tuple[str | None, int | None]]()
        for name, batch in batches.items():
            for result in self._follow(batch, is_counted=False):
                if (result.name, result.page) in seen:
                    self._work.expect(-1)
                    continue
                if len(batches) > 1:  # prefixes can overlap
                    seen.add((result.name, result.page))
                self._work.write_line(result.as_answer(with_line=is_table(name)))
        for note in self._notes:
            self._store.delete(note)

    def _start_unlisted(self, name: str) -> Batch:
        part, inputs = identity_of(name), name if is_s3(name) else Path(name)
        return (self._earlier(part) or self._start(part, name, inputs, {})).batch

    def _answer_files(self, files: list[str]) -> None:
        """Take answers from the cache, then from an interrupted run's batches, then from new ones.

        A document that lacks the answer for any page is sent whole.
        """
        for name, key, _ in self._read(files):
            if not self._work.resume(name, key):
                self._names[key].append(name)
        parts = (f"{files[0]} {number}" for number in count())
        while self._store.get(self._note_of(part := next(parts)), first=1):
            if earlier := self._earlier(part):
                self._follow_files(earlier)
        started, unsent = [], self._unsent()
        while first := next(unsent, None):
            keys: dict[str, str] = {}
            rows = _batch_rows(chain([first], unsent), keys)
            started.append(self._start(part, self._work.title, rows, keys))
            part = next(parts)
        for each in started:
            self._follow_files(each)

    def _read(self, names: list[str]) -> Iterator[tuple[str, str, bytes]]:
        """Each file's name, cache key and content. A file that cannot be read fails here."""
        for name in names:
            try:
                data = read_file(name)
            except JobError as error:
                self._work.write(name, None, error.problem)
            else:
                yield name, self._cache.key_of(data), data

    def _unsent(self) -> Iterator[tuple[str, str, bytes]]:
        """Reads the unanswered files again. Of files with equal content, only one is sent."""
        names = [*chain.from_iterable(self._names.values())]
        self._names.clear()
        for name, key, data in self._read(names):
            self._names[key].append(name)
            if len(self._names[key]) == 1:
                yield name, key, data

    def _follow_files(self, started: _Started) -> None:
        done: list[tuple[str, int | None]] = []

        def take(result: ResultLine) -> None:
            key, page = started.keys.get(name := str(result.name), name), result.page
            self._cache.put(key, page, result.outcome)
            for name in self._names.get(key, ()):
                self._work.expect(bool(page and page > 1))
                self._work.write(name, page, result.outcome)
            done.append((key, page))

        for_each(take, self._follow(started.batch, is_counted=True), ahead=8)
        for key, _ in done:
            self._names.pop(key, None)
        for key, pages in Counter(key for key, page in done if page).items():
            self._cache.put_page_count(key, pages)

    def _follow(self, batch: Batch, is_counted: bool) -> Iterator[ResultLine]:
        """Unless its rows were counted as files, the batch's own total is added to the run's."""
        total = 0

        def on_progress(state: BatchObject) -> None:
            nonlocal total
            if not is_counted:
                self._work.expect(state.request_counts.total - total)
                total = state.request_counts.total
            if state.workers == 0 and not self._is_waiting:
                self._notify(WAITING.format(self._recipe.model))
            if self._is_waiting:
                self._work.observer.start_clock()
            self._is_waiting = state.workers == 0

        yield from batch.lines(on_progress=on_progress)
        if skipped := batch.state.skipped:
            self._notify(describe_skipped(skipped))

    def _earlier(self, part: str) -> _Started | None:
        """Its batch from an interrupted run, unless that is stopped, gone or another model's."""
        self._notes.append(name := self._note_of(part))
        if (noted := self._store.get(name)) is None:
            return None
        note = _Note.model_validate_json(noted)
        with suppress(RefusedError, FailedError):
            batch = self._client.batch(note.batch_id)
            if batch.state.status not in ("validating", "in_progress", "completed"):
                return None
            if note.fingerprint == self._cache.fingerprint and not self._has_other_answers(batch):
                self._notify(f"Following {self._link(batch)}, which an earlier run started")
                return _Started(batch, note.keys)
            batch.cancel()
            link = self._link(batch)
            self._notify(f"The server's model has changed, so a new batch replaces {link}")
        return None

    def _has_other_answers(self, batch: Batch) -> bool:
        """Other workers may have come and gone since the batch was started."""
        lines = (line.as_answer() for line in batch.lines(["output"], wait=False))
        return any(x.system_fingerprint not in (None, self._cache.fingerprint) for x in lines)

    def _start(self, part: str, title: str, inputs: Inputs, keys: dict[str, str]) -> _Started:
        """`keys` is complete once `inputs` have been read."""
        named = {"name": name_of(title, 0)[:TITLE_CHARACTERS]}
        if not is_table(title):
            named["prompt"] = self._recipe.prompt[:TITLE_CHARACTERS]
        recipe = self._recipe.model_dump(exclude_none=True)
        batch = self._client.submit_batch(inputs, metadata=named, **recipe)
        self._notes.append(name := self._note_of(part))
        note = _Note(batch_id=batch.id, fingerprint=self._cache.fingerprint, keys=keys)
        self._store.put(name, note.model_dump_json().encode())
        self._notify(f"Started {self._link(batch)}\nIt runs on if this command is stopped")
        return _Started(batch, keys)

    def _link(self, batch: Batch) -> str:
        return f"{self._client.url}/#/{batch.id}"

    def _note_of(self, part: str) -> str:
        run = ascii([self._client.url, self._recipe.model, self._recipe.question, part])
        return f"{RUNS}/{hashlib.sha256(run.encode()).hexdigest()}"


def _batch_rows(
    files: Iterator[tuple[str, str, bytes]], keys: dict[str, str]
) -> Iterator[dict[str, Any]]:
    """Takes as many files as make one batch, and adds their cache keys to `keys`."""
    size = 0
    for name, key, data in files:
        custom_id = key if (shown := name_of(name, 0)) in keys else shown
        keys[custom_id] = key
        yield {"custom_id": custom_id, "image": data}
        if (size := size + len(data)) >= BATCH_BYTES:
            return
