"""A chunk of a batch, and the results of its rows.

`<plan>/chunks/<n>` is a `ChunkHead` on one line, then a `BatchRow` on each. Results are added in
segments, `<plan>/pieces/<n>-<p>`, so that a slow chunk shows and keeps its results. A segment is
create-only and holds only rows that the earlier ones lack, so every row has exactly one result.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import BaseModel

from lensq.infra.store.base import Store
from lensq.infra.threads import map_ahead
from lensq.protocol.answer_line import UNFINISHED_JSON, AnswerLine, Outcome
from lensq.protocol.batch import OutputKind
from lensq.protocol.errors import Problem
from lensq.protocol.recipe import Recipe
from lensq.protocol.result_line import CANCELLED, EXPIRED, ResultLine, write_line
from lensq.protocol.row import BatchRow
from lensq.service.batches.records import WORK, Tally

PageNumber = int | None  # None for a row that is no document


class ChunkHead(BaseModel):
    format: Literal[1] = 1
    recipe: Recipe | None


class SegmentHead(BaseModel):
    format: Literal[1] = 1
    rows: list[tuple[int, PageNumber]] = []  # by line
    documents: dict[int, list[int]] = {}  # the pages due from each line that first appears here
    ended: dict[int, int] = {}  # the lines that it completes, each with its first segment
    tally: Tally = Tally()
    output_bytes: int = 0
    last: bool = False


@dataclass(frozen=True)
class ResultSegment:
    head: SegmentHead
    lines: dict[OutputKind, bytes]


@dataclass(frozen=True)
class RowResult:
    row: BatchRow
    outcome: Outcome
    page: PageNumber = None
    pages: Sequence[int] = ()  # all that are due from the same document


@dataclass(frozen=True)
class ChunkKey:
    batch: str  # its full id
    plan: str
    number: int

    @classmethod
    def of(cls, full_id: str) -> Self:
        batch, plan, number = full_id.rsplit("/", 2)
        return cls(batch, plan, int(number))

    @property
    def full_id(self) -> str:
        return f"{self.batch}/{self.plan}/{self.number}"

    @property
    def rows(self) -> str:
        return f"{WORK}/{self.batch}/{self.plan}/chunks/{self.number}"

    def segment(self, number: int) -> str:
        return f"{WORK}/{self.batch}/{self.plan}/pieces/{self.number}-{number}"


class Chunk:
    """Its rows, and which of them have a result as of `segments` segments."""

    def __init__(self, store: Store, key: ChunkKey, record: bytes) -> None:
        head, *rows = record.splitlines()
        self.key, self.recipe, self.segments = key, ChunkHead.model_validate_json(head).recipe, 0
        self.rows = [BatchRow.model_validate_json(row) for row in rows]
        self._store = store
        self._missing: dict[int, set[PageNumber]] = {row.line: {None} for row in self.rows}
        self._first_segments: dict[int, int] = {}  # of documents

    @classmethod
    def load(cls, store: Store, key: ChunkKey, segments: int | None = None) -> Self | None:
        """As of that many segments, or all. None if its rows were deleted."""
        if (record := store.get(key.rows)) is None:
            return None
        chunk = cls(store, key, record)
        while chunk.segments != segments and not chunk.is_done and chunk._read_next():
            pass
        return chunk if segments in (None, chunk.segments) else None

    @property
    def is_done(self) -> bool:
        return not self._missing

    def missing(self, row: BatchRow) -> set[PageNumber]:
        """`{None}` until one of its results says that the row is a document."""
        return self._missing.get(row.line, set())

    def commit(self, results: list[RowResult]) -> None:
        """Of results that another worker has too, the first to be written stands."""
        while (segment := self._segment_of(results)).head.rows:
            record = b"".join(
                [segment.head.model_dump_json().encode(), b"\n", *segment.lines.values()]
            )
            if self._store.create(self.key.segment(self.segments), record):
                self._count(segment.head)
                return
            if not self._read_next():  # the batch has ended since
                return

    def rest(self, problem: Problem | None) -> ResultSegment:
        """An error for each row that has no result: its own, or else `problem`."""
        problems = ((row, row.problem or problem) for row in self.rows)
        return self._segment_of(RowResult(row, cause) for row, cause in problems if cause)

    def answers_ended_by(self, segment: ResultSegment, number: int) -> Iterator[AnswerLine]:
        """One line, with all its pages, for each row that the chunk's segment `number` ends."""
        ended, pages = segment.head.ended, defaultdict[int, list[AnswerLine]](list)
        numbers = range(min(ended.values(), default=number), number)
        earlier = map_ahead(lambda n: read_segment(self._store, self.key, n), numbers)
        for each in (*filter(None, earlier), segment):
            for text in b"".join(each.lines.values()).splitlines():
                result = ResultLine.model_validate_json(text)
                pages[result.line].append(result.as_answer())
        for row in self.rows:
            if row.line in ended and row.image_url:
                answer = AnswerLine.of_document(pages[row.line])
                answer.version = row.version
                yield answer

    def _read_next(self) -> bool:
        if segment := read_segment(self._store, self.key, self.segments):
            self._count(segment.head)
        return segment is not None

    def _count(self, head: SegmentHead) -> None:
        self._missing |= {line: {*pages} for line, pages in head.documents.items()}
        self._first_segments |= dict.fromkeys(head.documents, self.segments)
        for line, page in head.rows:
            self._missing[line].remove(page)
            if not self._missing[line]:
                del self._missing[line]
        self.segments += 1

    def _segment_of(self, results: Iterable[RowResult]) -> ResultSegment:
        head, lines = SegmentHead(tally=Tally()), {"output": list[bytes](), "errors": list[bytes]()}
        missing = {line: {*pages} for line, pages in self._missing.items()}
        for result in results:
            line, outcome = result.row.line, result.outcome
            if result.page and missing.get(line) == {None}:
                head.documents[line], missing[line] = [*result.pages], {*result.pages}
                head.tally.more_pages += len(result.pages) - 1
            # A file that fails as a whole fails each page that it was known to have.
            whole = result.page is None and isinstance(outcome, Problem)
            due = missing.get(line, set())
            for page in sorted(due if whole else due & {result.page}, key=lambda x: x or 0):
                due.remove(page)
                head.rows.append((line, page))
                text = write_line(
                    self.key.batch, self.key.number, result.row, self.recipe, page, outcome
                )
                lines["errors" if isinstance(outcome, Problem) else "output"].append(text)
                _add_to(head.tally, outcome)
                if not due:
                    head.ended[line] = self._first_segments.get(line, self.segments)
        output = b"".join(lines["output"])
        head.output_bytes, head.last = len(output), not any(missing.values())
        return ResultSegment(head, {"output": output, "errors": b"".join(lines["errors"])})


def write_chunk(store: Store, key: ChunkKey, recipe: Recipe | None, rows: list[bytes]) -> None:
    head = ChunkHead(recipe=recipe).model_dump_json().encode()
    store.put(key.rows, b"".join([head, b"\n", *rows]))


def read_segment(store: Store, key: ChunkKey, number: int) -> ResultSegment | None:
    if (record := store.get(key.segment(number))) is None:
        return None
    first, _, lines = record.partition(b"\n")
    head = SegmentHead.model_validate_json(first)
    return ResultSegment(
        head, {"output": lines[: head.output_bytes], "errors": lines[head.output_bytes :]}
    )


def _add_to(tally: Tally, outcome: Outcome) -> None:
    if isinstance(outcome, Problem):
        tally.failed += 1
        tally.cut_off += outcome.code == UNFINISHED_JSON
        tally.not_run += outcome.code in (CANCELLED, EXPIRED)
        return
    tally.completed += 1
    tally.cut_off += any(choice.finish_reason == "length" for choice in outcome.choices)
    tally.input_tokens += outcome.usage.prompt_tokens
    tally.cached_tokens += outcome.usage.prompt_tokens_details.cached_tokens
    tally.output_tokens += outcome.usage.completion_tokens
