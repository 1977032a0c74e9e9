"""The answers that `lensq run` keeps, each under a digest of all that it depends on.

So a run that was cut off resumes, and a file that has changed is answered again.
"""

import hashlib
from typing import Literal, Protocol

from pydantic import BaseModel

from lensq.infra.store.base import Store
from lensq.protocol.answer_line import AnswerLine, Outcome
from lensq.protocol.completion import ChatCompletion

ANSWERS = "answers"


class Report(Protocol):
    """Where a run's lines go. Several threads may call it."""

    def expect(self, rows: int) -> None:
        """There are this many more than was known."""

    def write(self, line: AnswerLine, resumed: bool) -> None: ...


class CachedAnswer(BaseModel):
    format: Literal[1] = 1
    result: ChatCompletion | None = None
    pages: int = 0  # in place of a result: it is a document of this many pages


class AnswerCache:
    """The same for a local run and for one on a server.

    It finds only the answers that have `fingerprint`, and files each under the one that it has.
    """

    def __init__(self, store: Store, question: str, fingerprint: str) -> None:
        self._store, self._fingerprint = store, fingerprint
        self._question = hashlib.sha256(question.encode()).digest()

    def key_of(self, *contents: bytes) -> str:
        digest = hashlib.sha256(self._question)
        for content in contents:
            digest.update(content if len(contents) == 1 else hashlib.sha256(content).digest())
        return digest.hexdigest()

    def get(self, key: str, page: int | None = None) -> CachedAnswer | None:
        record = self._store.get(_path(self._fingerprint, key, page))
        return None if record is None else CachedAnswer.model_validate_json(record)

    def keep(self, key: str, page: int | None, outcome: Outcome) -> None:
        """The next run tries an error again, and an answer that a worker had no more room for."""
        if not (isinstance(outcome, ChatCompletion) and outcome.system_fingerprint):
            return
        if all(choice.length_reason != "context" for choice in outcome.choices):
            self._write(_path(outcome.system_fingerprint, key, page), CachedAnswer(result=outcome))

    def keep_count(self, key: str, pages: int) -> None:
        self._write(_path(self._fingerprint, key, None), CachedAnswer(pages=pages))

    def _write(self, path: str, answer: CachedAnswer) -> None:
        self._store.create(path, answer.model_dump_json().encode())


def _path(fingerprint: str, key: str, page: int | None) -> str:
    name = hashlib.sha256(f"{fingerprint} {key}".encode()).hexdigest()
    return f"{ANSWERS}/{name[:2]}/{name}" + (f"-{page}" if page else "")
