"""Where a batch's rows come from, and where its answers go besides its two files."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain

from lensq.data.grants import Grants
from lensq.data.sinks.s3_folder import OutputFolder, S3FolderSink
from lensq.data.sources.base import RowSource
from lensq.data.sources.formats import TableSource, source_for
from lensq.data.streams import PARTS_AHEAD, as_stream
from lensq.infra.redis.work_queue import Lane
from lensq.infra.threads import map_ahead
from lensq.protocol.batch import Skipped
from lensq.protocol.errors import JobError
from lensq.protocol.recipe import Recipe
from lensq.protocol.result_line import ResultLine
from lensq.protocol.row import BatchRow
from lensq.service.batches.chunks import Chunk, ChunkKey
from lensq.service.batches.records import BatchHeader, BatchInputSpec, BatchRecords
from lensq.service.records import full_id_of
from lensq.service.services import Services

BatchIOFactory = Callable[[Services, BatchHeader], "BatchIO"]


class BatchIO:
    """For a batch that a caller submitted. A watched folder's batch has a subclass."""

    lane: Lane = "batches"
    may_be_empty = False  # whether an input with no rows is normal, rather than an error

    def __init__(self, services: Services, header: BatchHeader) -> None:
        self.services, self.header = services, header
        self.grants = Grants(services.settings, header.tenant)

    def source(self, spec: BatchInputSpec) -> tuple[RowSource, Recipe | None]:
        """With the recipe for its rows. Raises `JobError` if the input cannot be read at all."""
        header, files, has_recipe = self.header, self.services.files, spec.recipe is not None
        if header.retry_of:
            failed = FailedRowsSource(self.services, header)
            return failed, failed.recipe
        if header.input_file_id:
            file, parts = files.get(header.tenant, header.input_file_id)
            content = files.parts(header.tenant, file.id, range(parts))
            return TableSource(file.filename, lambda: as_stream(content), has_recipe), spec.recipe
        url = str(self.grants.require(header.input_url or ""))
        return source_for(url, has_recipe=has_recipe, grants=self.grants), spec.recipe

    def sink(self, output: OutputFolder) -> S3FolderSink:
        return S3FolderSink(output, self.grants)

    def is_obsolete(self) -> bool:
        """Whether nobody wants the answers any more, so that the batch should be cancelled."""
        return False


class FailedRowsSource:
    """The rows in the error file of the batch that `header` retries."""

    def __init__(self, services: Services, header: BatchHeader) -> None:
        self._services, self._header = services, header
        self._gone = JobError("batch_not_found", f"{header.retry_of} was deleted")
        final = BatchRecords(services.store).final(full_id_of(header.tenant, str(header.retry_of)))
        if not (final and final.entry):
            raise self._gone
        self._earlier, self._plan = final.header, final.entry.plan
        self._first = self._chunk(0)
        self.recipe, self.skipped = self._first.recipe, Skipped(count=0, example=None)

    def rows(self) -> Iterator[BatchRow]:
        failed: dict[int, list[int] | None] = {}
        pages = defaultdict[int, list[int]](list)
        errors = self._services.files.content(self._earlier.tenant, self._earlier.file_id("errors"))
        for result in map(ResultLine.model_validate_json, as_stream(errors)):
            failed[result.line] = None
            if result.page and not self._header.output:  # an answer there holds all the pages
                failed[result.line] = pages[result.line]
                pages[result.line].append(result.page)
        others = map_ahead(self._chunk, range(1, self._plan.chunks), PARTS_AHEAD)
        for chunk in chain([self._first], others):
            for row in (row for row in chunk.rows if row.line in failed):
                row.pages = failed[row.line] or row.pages
                row.problem = None if row.image_url else row.problem
                row.version = None  # the caller may have mended the file since
                yield row

    def _chunk(self, number: int) -> Chunk:
        key = ChunkKey(self._earlier.full_id, self._plan.name, number)
        if chunk := Chunk.load(self._services.store, key, segments=0):
            return chunk
        raise self._gone
