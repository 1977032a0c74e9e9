"""Results as objects under a recipe's `output` folder in S3.

Each object's metadata names its input. An object without that mark is never replaced.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pydantic import BaseModel

from lensq.data.grants import Grants
from lensq.data.sinks.base import ResultSink
from lensq.data.streams import as_stream
from lensq.infra.s3 import S3Object, S3Path, S3RefusalError
from lensq.infra.store.base import StoreError
from lensq.protocol.answer_line import AnswerLine
from lensq.protocol.batch import BatchObject
from lensq.protocol.errors import JobError, Problem
from lensq.protocol.recipe import RECIPE_NAME
from lensq.protocol.result_line import CANCELLED, EXPIRED

INPUT = "lensq-input"
TRIES = 5


class Watch(BaseModel):
    """The `lensq.json` that a batch came from."""

    url: str
    version: str
    digest: str  # of what it asks and where the answers go


class OutputFolder(BaseModel):
    """As a batch's header stores it. The answer for `<inputs><name>` is `<folder><name>.json`."""

    inputs: str
    folder: str
    whole: str | None = None  # the name of a table, whose rows stay together
    stamp: str = ""  # that table's, if it lies in a watched folder
    watch: Watch | None = None

    @property
    def from_upload(self) -> bool:
        """Whether an upload to a bucket started the work, rather than a call to the API."""
        return bool(self.watch or self.stamp)

    def path_of(self, url: str, suffix: str = ".json") -> S3Path:
        inside = url.startswith(self.inputs)
        name = url.removeprefix(self.inputs) if inside else S3Path.parse(url).name
        return S3Path.parse(self.folder + name + suffix)


class S3FolderSink(ResultSink):
    """Writes one object for each input. Every write is safe to repeat, also on several threads.

    An answer that may not be written adds to `problems`. An outage raises `StoreError`.
    """

    def __init__(self, output: OutputFolder, grants: Grants) -> None:
        self.output, self._grants, self.problems = output, grants, list[Problem]()

    def write(self, line: AnswerLine) -> None:
        """A document comes as one line that holds all of its pages.

        A cancelled row is not written, and an expired row never overwrites an answer.
        """
        codes = {page.error.code for page in line.pages or [line] if page.error}
        try:
            if line.input and CANCELLED not in codes:
                self._put(line.input, line.version, line.dumps(), not codes, EXPIRED not in codes)
        except JobError as error:
            self.problems.append(error.problem)

    def write_table(self, batch: BatchObject, read: Callable[[str], Iterator[bytes]]) -> None:
        """Copy an ended batch's two files, and then write the batch, which says they are there."""
        url = f"{self.output.inputs}{self.output.whole}"
        files = {"output": batch.output_file_id, "errors": batch.error_file_id}
        try:
            if not self._is_wanted(url, None, None):
                return
            if not batch.request_counts.completed and self._ours(self.output.path_of(url), url):
                return  # an earlier batch's results are worth more than none
            for kind, file_id in files.items():
                content = read(file_id) if file_id else iter(())
                self._ours(path := self.output.path_of(url, f".{kind}.jsonl"), url)
                with _refusal_explained(path):
                    path.upload(as_stream(content), {INPUT: short_digest(url)})
            self._put(url, None, batch.model_dump_json(), batch.status == "completed")
        except JobError as error:
            self.problems.append(error.problem)

    def _is_wanted(self, url: str, version: str | None, old: S3Object | None) -> bool:
        """Whether the answer for this version of the input should be written, in place of `old`."""
        return True

    def _metadata(self, url: str, version: str | None, succeeded: bool) -> dict[str, str]:
        return {INPUT: short_digest(url)}

    def _put(
        self, url: str, version: str | None, text: str, succeeded: bool, replaces: bool = True
    ) -> None:
        """The old answer is read before `_is_wanted`, so a stale one never replaces a newer one."""
        path, metadata = self.output.path_of(url), self._metadata(url, version, succeeded)
        for _ in range(TRIES):
            old = self._ours(path, url)
            if (old and not replaces) or not self._is_wanted(url, version, old):
                return
            with _refusal_explained(path):
                if path.replace(old, f"{text}\n".encode(), metadata):
                    return
        raise StoreError(f"other writes to {path} kept getting in the way")

    def _ours(self, path: S3Path, url: str) -> S3Object | None:
        """What is there now. Raises `JobError` if it may not be replaced."""
        if not self._grants.cover(path) or path.name == RECIPE_NAME:
            raise JobError("output_not_written", f"lensq may not write {path}")
        with _refusal_explained(path):
            old = path.head()
        if old and old.metadata.get(INPUT) != short_digest(url):
            raise JobError("output_not_written", f"{path} exists, and is no answer for {url}")
        return old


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


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@contextmanager
def _refusal_explained(path: S3Path) -> Iterator[None]:
    try:
        yield
    except S3RefusalError as refusal:
        raise JobError("invalid_output", f"output: S3 refused {path}: {refusal.code}") from refusal
