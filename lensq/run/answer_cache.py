"""Stores each answer under a digest of all that it depends on, so that a run can resume."""

import hashlib
from typing import Literal

from pydantic import BaseModel

from lensq.infra.store.base import Store
from lensq.protocol.answer_line import Outcome
from lensq.protocol.completion import ChatCompletion
from lensq.protocol.row import BatchRow

ANSWERS = "answers"


class CachedAnswer(BaseModel):
    format: Literal[1] = 1
    result: ChatCompletion | None = None
    pages: int = 0  # in place of a result: it is a document of this many pages


class AnswerCache:
    """Finds only the answers of the model with `fingerprint`, but stores those of any model."""

    def __init__(self, store: Store, question: str, fingerprint: str) -> None:
        self.store, self.fingerprint = store, fingerprint
        self._question = hashlib.sha256(question.encode()).digest()

    def key_of(self, *images: bytes, row: BatchRow | None = None) -> str:
        """For one file's bytes, or for a table's `row` and the images that it names."""
        if row:
            # The row's name counts, so that equal rows that are sampled get an answer each.
            asked = row.model_dump_json(exclude={"line"}, exclude_defaults=True).encode()
            images = tuple(hashlib.sha256(x).digest() for x in (b"row", asked, *images))
        digest = hashlib.sha256(self._question)
        for image in images:
            digest.update(image)
        return digest.hexdigest()

    def get(self, key: str, page: int | None = None) -> CachedAnswer | None:
        record = self.store.get(_path(self.fingerprint, key, page))
        return None if record is None else CachedAnswer.model_validate_json(record)

    def get_pages(self, key: str, pages: int) -> dict[int, ChatCompletion]:
        """Those of a document's pages that have an answer."""
        found = ((page, self.get(key, page)) for page in range(1, pages + 1))
        return {page: cached.result for page, cached in found if cached and cached.result}

    def put(self, key: str, page: int | None, outcome: Outcome) -> None:
        """Errors and answers cut off by a full context are left out, so the next run retries."""
        if not (isinstance(outcome, ChatCompletion) and outcome.system_fingerprint):
            return
        if all(choice.length_reason != "context" for choice in outcome.choices):
            self._write(_path(outcome.system_fingerprint, key, page), CachedAnswer(result=outcome))

    def put_page_count(self, key: str, pages: int) -> None:
        self._write(_path(self.fingerprint, key, None), CachedAnswer(pages=pages))

    def _write(self, path: str, answer: CachedAnswer) -> None:
        self.store.create(path, answer.model_dump_json().encode())


def _path(fingerprint: str, key: str, page: int | None) -> str:
    name = hashlib.sha256(f"{fingerprint} {key}".encode()).hexdigest()
    return f"{ANSWERS}/{name[:2]}/{name}" + (f"-{page}" if page else "")
