"""`lensq run --url`: have a server answer, as batches that outlive this command.

`runs/<digest>` is a note of the batch that one part of an unfinished run started, so that the same
command can follow it again. It is a `_Note`.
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

from lensq.cli.progress import Progress, say, say_skipped
from lensq.client import Batch, Client, FailedError, Job, LensqError, RefusedError
from lensq.client.batch import OnProgress
from lensq.client.client import Inputs
from lensq.client.images import name_of
from lensq.data.grants import is_s3
from lensq.data.sources.files import Input
from lensq.data.sources.formats import is_table
from lensq.infra.store.base import Store
from lensq.infra.threads import for_each
from lensq.protocol.answer_line import AnswerLine, Outcome
from lensq.protocol.batch import BatchObject
from lensq.protocol.completion import ChatCompletion
from lensq.protocol.errors import JobError
from lensq.protocol.recipe import Recipe
from lensq.protocol.result_line import ResultLine
from lensq.run.answer_cache import AnswerCache, Report

RUNS = "runs"
BATCH_BYTES = 192 * 2**20  # so that the server starts on some files while the rest are sent
TITLE_CHARACTERS = 200
PROBE_SECONDS = 3  # after which the user is told what the run waits for


class _Note(BaseModel):
    batch_id: str
    fingerprint: str  # the server's, when the batch was started
    keys: dict[str, str]  # of each row's file, by `custom_id`


@dataclass(frozen=True)
class _Started:
    batch: Batch
    keys: dict[str, str]


def fingerprint_of(client: Client, model: str) -> str:
    """The `system_fingerprint` that the server answers with now, from a job of one token.

    Only a live worker knows it. A stopped worker's last report may be the old model's, and a job,
    unlike a question to the API, also wakes a service that has scaled to zero.
    """
    job = client.submit(Image.new("RGB", (64, 64)), model=model, detail="low", max_tokens=1)
    try:
        try:
            answer = job.wait(PROBE_SECONDS)
        except TimeoutError:
            _say_waiting(model)
            answer = job.wait()
    finally:
        _delete_soon(job)
    # An older server sends none, so none of its answers is cached.
    return answer.system_fingerprint or hashlib.sha256(f"{client.url} {model}".encode()).hexdigest()


def _delete_soon(job: Job) -> None:
    """A server that is down must not hold up Ctrl-C for all of the client's retries."""

    def delete() -> None:
        with suppress(LensqError):
            job.delete()

    (thread := threading.Thread(target=delete, daemon=True)).start()
    thread.join(PROBE_SECONDS)


def _say_waiting(model: str | None) -> None:
    say(f"Waiting for a worker for {model}; one may still be loading")


class RemoteRun:
    def __init__(
        self,
        client: Client,
        recipe: Recipe,
        fingerprint: str,
        store: Store,
        report: Report,
        progress: Progress,
    ) -> None:
        self._client, self._recipe, self._store = client, recipe, store
        self._report, self._progress, self._fingerprint = report, progress, fingerprint
        self._cache = AnswerCache(store, recipe.question, fingerprint)
        self._notes: list[str] = []
        self._names = defaultdict[str, list[str]](list)  # of the files still to do, by content
        self._is_waiting = False

    def answer(self, wholes: list[str], files: list[Input], title: str) -> None:
        """`wholes` are S3 URLs, or a .jsonl; the server finds their rows."""
        batches = [(name, self._start_whole(name).batch) for name in wholes]
        self._answer_files(files, title)
        seen = set[tuple[str | None, int | None]]() if len(wholes) > 1 else None
        for name, batch in batches:
            self._follow_whole(name, batch, seen)
        for note in self._notes:
            self._store.delete(note)

    def _start_whole(self, name: str) -> _Started:
        if is_s3(name):
            return self._earlier(name) or self._start(name, name, name, {})
        with Path(name).open("rb") as file:
            part = hashlib.file_digest(file, "sha256").hexdigest()
        return self._earlier(part) or self._start(part, name, Path(name), {})

    def _follow_whole(self, name: str, batch: Batch, seen: set[Any] | None) -> None:
        known = 0

        def expect(state: BatchObject) -> None:
            nonlocal known
            self._report.expect(state.request_counts.total - known)
            known = state.request_counts.total

        for result in self._follow(batch, expect):
            if seen is not None and (result.name, result.page) in seen:  # prefixes can overlap
                self._report.expect(-1)
                continue
            line = result.as_answer()
            if is_table(name):
                line.line = result.line
                line.response = x if isinstance(x := result.outcome, ChatCompletion) else None
            if seen is not None:
                seen.add((result.name, result.page))
            self._report.write(line, resumed=False)

    def _answer_files(self, files: list[Input], title: str) -> None:
        self._report.expect(len(files))
        for file in files:
            if (data := self._read(file)) is not None:
                self._resume_or_note(self._cache.key_of(data), file.name)
        place = self._cache.key_of(*(x.name.encode(errors="replace") for x in files[:1]), b"")
        parts = (f"{place} {number}" for number in count())
        for part in parts:
            if not (files and self._store.get(self._note_of(part), first=1)):
                break
            if earlier := self._earlier(part):
                self._follow_files(earlier)
        names = [name for some in self._names.values() for name in some]
        self._names.clear()
        started, unsent = [], filter(None, map(self._unsent, names))
        while first := next(unsent, None):
            keys: dict[str, str] = {}
            started.append(self._start(part, title, _rows(chain([first], unsent), keys), keys))
            part = next(parts)
        for each in started:
            self._follow_files(each)

    def _resume_or_note(self, key: str, name: str) -> None:
        """A document that lacks the answer for any page is sent whole."""
        cache = self._cache.get(key)
        pages: list[int | None] = [*range(1, cache.pages + 1)] if cache else []
        found = {page: self._cache.get(key, page) for page in pages} or {None: cache}
        results = {page: x.result for page, x in found.items() if x and x.result}
        if len(results) < len(found):
            self._names[key].append(name)
            return
        for page, result in results.items():
            self._write(name, page, result, resumed=True)

    def _unsent(self, name: str) -> tuple[str, str, bytes] | None:
        """Its name, key and content, unless a file with the same content was sent."""
        if (data := self._read(Input(name))) is None:
            return None
        self._names[key := self._cache.key_of(data)].append(name)
        return (name, key, data) if len(self._names[key]) == 1 else None

    def _follow_files(self, started: _Started) -> None:
        done: list[tuple[str, int | None]] = []

        def take(result: ResultLine) -> None:
            key, outcome = started.keys.get(name := str(result.name), name), result.outcome
            self._cache.keep(key, result.page, outcome)
            for name in self._names.get(key, ()):
                self._write(name, result.page, outcome, resumed=False)
            done.append((key, result.page))

        for_each(take, self._follow(started.batch, lambda _: None), ahead=8)
        for key, _ in done:
            self._names.pop(key, None)
        for key, pages in Counter(key for key, page in done if page).items():
            self._cache.keep_count(key, pages)

    def _follow(self, batch: Batch, on_progress: OnProgress) -> Iterator[ResultLine]:
        def look_at(state: BatchObject) -> None:
            on_progress(state)
            if state.workers == 0 and not self._is_waiting:
                _say_waiting(self._recipe.model)
            if self._is_waiting:
                self._progress.start_clock()
            self._is_waiting = state.workers == 0

        yield from batch.lines(on_progress=look_at)
        if skipped := batch.state.skipped:
            say_skipped(skipped.count, skipped.example)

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
            if note.fingerprint == self._fingerprint and not self._has_other_answers(batch):
                say(f"Following {self._link(batch)}, which an earlier run started")
                return _Started(batch, note.keys)
            batch.cancel()
            say(f"The server's model has changed, so a new batch replaces {self._link(batch)}")
        return None

    def _has_other_answers(self, batch: Batch) -> bool:
        """Other workers may have come and gone since the batch was started."""
        lines = (line.as_answer() for line in batch.lines(["output"], wait=False))
        return any(line.system_fingerprint not in (None, self._fingerprint) for line in lines)

    def _start(self, part: str, title: str, inputs: Inputs, keys: dict[str, str]) -> _Started:
        """`keys` is complete once `inputs` have been read."""
        named = {"name": name_of(title, 0)[:TITLE_CHARACTERS]}
        if not is_table(title):
            named["prompt"] = self._recipe.prompt[:TITLE_CHARACTERS]
        recipe = self._recipe.model_dump(exclude_none=True)
        batch = self._client.submit_batch(inputs, metadata=named, **recipe)
        self._notes.append(name := self._note_of(part))
        note = _Note(batch_id=batch.id, fingerprint=self._fingerprint, keys=keys)
        self._store.put(name, note.model_dump_json().encode())
        say(f"Started {self._link(batch)}\nIt runs on if this command is stopped")
        return _Started(batch, keys)

    def _link(self, batch: Batch) -> str:
        return f"{self._client.url}/#/{batch.id}"

    def _note_of(self, part: str) -> str:
        where = f"{self._client.url} {self._recipe.model}"
        return f"{RUNS}/{self._cache.key_of(where.encode(), part.encode())}"

    def _read(self, file: Input) -> bytes | None:
        try:
            return file.read()
        except JobError as error:
            self._write(file.name, None, error.problem, resumed=False)
            return None

    def _write(self, name: str, page: int | None, outcome: Outcome, resumed: bool) -> None:
        self._report.expect(bool(page and page > 1))
        self._report.write(AnswerLine.of(name, page, outcome, self._recipe.wants_json), resumed)


def _rows(
    files: Iterator[tuple[str, str, bytes]], keys: dict[str, str]
) -> Iterator[dict[str, Any]]:
    """As many as make one batch. Their keys are added to `keys`."""
    size = 0
    for name, key, data in files:
        custom_id = key if (shown := name_of(name, 0)) in keys else shown
        keys[custom_id] = key
        yield {"custom_id": custom_id, "image": data}
        if (size := size + len(data)) >= BATCH_BYTES:
            return
