"""Write a batch's answers to its recipe's `output` folder in S3.

Each object is marked with its input. One without that mark is never replaced.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from lensq.data.grants import Grants
from lensq.data.streams import as_stream
from lensq.infra.s3 import S3Object, S3Path, S3RefusalError
from lensq.infra.store.base import StoreError
from lensq.infra.threads import map_ahead
from lensq.protocol.answer_line import AnswerLine
from lensq.protocol.batch import OUTPUT_KINDS
from lensq.protocol.errors import JobError, Problem
from lensq.protocol.recipe import RECIPE_NAME
from lensq.protocol.result_line import CANCELLED, EXPIRED, ResultLine
from lensq.protocol.row import BatchRow
from lensq.service.batches.chunks import Chunk, ResultSegment, read_segment
from lensq.service.batches.records import BatchFinalRecord, BatchHeader, OutputFolder
from lensq.service.batches.views import view_of_ended
from lensq.service.services import Services
from lensq.service.watch.recipe_changes import still_asks

INPUT, STAMP = "lensq-input", "lensq-stamp"
TRIES = 5


def check_output(grants: Grants, output: OutputFolder) -> None:
    """Raises `JobError` unless answers may go there."""
    folder = S3Path.parse(output.folder)
    if not grants.cover(folder):
        raise JobError("s3_forbidden", f"output: {folder} is outside this tenant's S3 prefixes")
    if output.folder.startswith(output.inputs) and not output.whole:
        raise JobError("invalid_output", f"output: {folder} is inside the input, {output.inputs}")
    with _refusal_explained(folder):
        for above in filter(grants.cover, folder.folders()):
            if (above / RECIPE_NAME).head():
                message = f"output: {folder} is inside {above}, which is a watched folder"
                raise JobError("invalid_output", message)
        next((folder / RECIPE_NAME).list(), None)  # fails if there is no such bucket


def answer_path(output: OutputFolder, url: str, suffix: str = ".json") -> S3Path:
    inside = url.startswith(output.inputs)
    name = url.removeprefix(output.inputs) if inside else S3Path.parse(url).name
    return S3Path.parse(output.folder + name + suffix)


def stamp_of(version: str | None, digest: str) -> str:
    """Of an answer in a watched folder: it changes with the file, and with the recipe."""
    return _digest(f"{version} {digest}")


def has_answer(output: OutputFolder, url: str, stamp: str) -> bool:
    try:
        found = answer_path(output, url).head()
    except S3RefusalError:  # writing there will say why
        return False
    return found is not None and found.metadata.get(STAMP) == stamp


class Outputs:
    """Methods return why some answers could not be written. All are safe to repeat."""

    def __init__(self, services: Services, header: BatchHeader) -> None:
        assert header.output
        self._services, self._header, self._output = services, header, header.output
        self._grants = Grants(services.settings, header.tenant)

    def write_rows(self, chunk: Chunk, segment: ResultSegment, number: int) -> list[Problem]:
        """The rows that `segment` ends. It is the chunk's segment `number`, or takes its place."""
        ended, store = segment.head.ended, self._services.store
        numbers = range(min(ended.values(), default=number), number)
        earlier = map_ahead(lambda n: read_segment(store, chunk.key, n), numbers)
        results = _by_line([*filter(None, earlier), segment])

        def write(row: BatchRow) -> Problem | None:
            lines = [result.as_answer() for result in results[row.line]]
            codes = {line.error.code for line in lines if line.error}
            if CANCELLED in codes or not row.image_url:
                return None
            answer, watch = AnswerLine.of_document(lines), self._header.watch
            source = stamp_of(row.version, watch.digest) if watch else ""
            try:
                stamp = "" if answer.error else source
                self._write(row.image_url, answer.dumps(), stamp, source, EXPIRED not in codes)
            except JobError as error:
                return error.problem
            return None

        return [*filter(None, map_ahead(write, (row for row in chunk.rows if row.line in ended)))]

    def write_whole(self, final: BatchFinalRecord) -> list[Problem]:
        """A .jsonl's two files, and then the batch itself, which says that they are there."""
        header, output = self._header, self._output
        url = f"{output.inputs}{output.whole}"
        entry, files = final.entry, self._services.files
        try:
            if output.stamp and not self._is_current(url, output.stamp):
                return []
            if not (entry and entry.tally.completed) and self._ours(answer_path(output, url), url):
                return []  # an earlier batch's results are worth more than none
            for output_kind in OUTPUT_KINDS:
                has_lines = entry and entry.parts[output_kind]
                content = (
                    files.content(header.tenant, header.file_id(output_kind)) if has_lines else ()
                )
                self._ours(path := answer_path(output, url, f".{output_kind}.jsonl"), url)
                with _refusal_explained(path):
                    path.upload(as_stream(iter(content)), {INPUT: _digest(url)})
            stamp = output.stamp if final.status == "completed" else ""
            self._write(url, view_of_ended(final).model_dump_json(), stamp, output.stamp)
        except JobError as error:
            return [error.problem]
        return []

    def _write(self, url: str, text: str, stamp: str, source: str, replaces: bool = True) -> None:
        """The answer is looked at before its file and recipe, so a stale one replaces no newer."""
        path, watch = answer_path(self._output, url), self._header.watch
        for _ in range(TRIES):
            old = self._ours(path, url)
            if old and (not replaces or (source and old.metadata.get(STAMP) == source)):
                return
            if source and not self._is_current(url, source):
                return
            if old and watch and not still_asks(self._services, watch):
                return
            with _refusal_explained(path):
                if path.replace(old, f"{text}\n".encode(), {INPUT: _digest(url), STAMP: stamp}):
                    return
        raise StoreError(f"other writes to {path} kept getting in the way")

    def _is_current(self, url: str, stamp: str) -> bool:
        found = S3Path.parse(url).look()
        digest = self._header.watch.digest if self._header.watch else ""
        return found is not None and stamp_of(found.version, digest) == stamp

    def _ours(self, path: S3Path, url: str) -> S3Object | None:
        """What is there now, if it may be replaced."""
        if not self._grants.cover(path) or path.name == RECIPE_NAME:
            raise JobError("output_not_written", f"lensq may not write {path}")
        with _refusal_explained(path):
            old = path.head()
        if old and old.metadata.get(INPUT) != _digest(url):
            raise JobError("output_not_written", f"{path} exists, and is no answer for {url}")
        return old


def _by_line(segments: list[ResultSegment]) -> dict[int, list[ResultLine]]:
    found = defaultdict(list)
    for text in b"".join(lines for x in segments for lines in x.lines.values()).splitlines():
        result = ResultLine.model_validate_json(text)
        found[result.line].append(result)
    return found


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@contextmanager
def _refusal_explained(path: S3Path) -> Iterator[None]:
    try:
        yield
    except S3RefusalError as refusal:
        raise JobError("invalid_output", f"output: S3 refused {path}: {refusal.code}") from refusal
