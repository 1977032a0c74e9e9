"""Turns outcomes and cached answers into the lines of a run's output."""

import threading
from dataclasses import dataclass

from lensq.data.sinks.base import ResultSink
from lensq.protocol.answer_line import AnswerLine, Outcome
from lensq.protocol.completion import ChatCompletion
from lensq.run.answer_cache import AnswerCache
from lensq.run.base import Observer


@dataclass
class Origin:
    """The file or table row that an outcome belongs to."""

    name: str | None
    is_json: bool
    line: int | None = None  # in a table


class Results:
    """Several threads may call it."""

    def __init__(self, cache: AnswerCache, sink: ResultSink, observer: Observer) -> None:
        self.cache, self.observer = cache, observer
        self._sink, self._lock = sink, threading.Lock()

    def resume(self, origin: Origin, key: str) -> bool:
        """If the cache has the row's answer, or all its pages' answers, write them and say so."""
        if (cached := self.cache.get(key)) is None:
            return False
        if cached.result:
            self.write(origin, None, cached.result, resumed=True)
            return True
        if len(answers := self._cached_pages(key, cached.pages)) < cached.pages:
            return False
        self._resume_pages(origin, answers, cached.pages)
        return True

    def resume_document(self, origin: Origin, key: str, pages: int) -> list[int]:
        """Write the pages that the cache has, and return the numbers of the others."""
        self.cache.put_page_count(key, pages)
        self._resume_pages(origin, answers := self._cached_pages(key, pages), pages)
        return [page for page in range(1, pages + 1) if page not in answers]

    def expect(self, rows: int) -> None:
        with self._lock:
            self.observer.expect(rows)

    def write(
        self, origin: Origin, page: int | None, outcome: Outcome, resumed: bool = False
    ) -> None:
        line = AnswerLine.of(origin.name, page, outcome, origin.is_json)
        if origin.line is not None:
            line.line = origin.line
            line.response = outcome if isinstance(outcome, ChatCompletion) else None
        with self._lock:
            with self.observer.writing():
                self._sink.write(line)
            self.observer.count(line, resumed)

    def _cached_pages(self, key: str, pages: int) -> dict[int, ChatCompletion]:
        found = ((page, self.cache.get(key, page)) for page in range(1, pages + 1))
        return {page: cached.result for page, cached in found if cached and cached.result}

    def _resume_pages(self, origin: Origin, answers: dict[int, ChatCompletion], pages: int) -> None:
        self.expect(pages - 1)  # the document was counted as one row
        for page, answer in answers.items():
            self.write(origin, page, answer, resumed=True)
