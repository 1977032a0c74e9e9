"""Where a batch's rows come from: a file, a folder in S3, or the failures of another batch."""

from collections import defaultdict
from collections.abc import Iterator

from lensq.data.grants import Grants
from lensq.data.sources.formats import source_for, table_source
from lensq.data.sources.s3 import S3PrefixSource, rows_of
from lensq.data.streams import PARTS_AHEAD, as_stream
from lensq.infra.s3 import S3Path
from lensq.infra.threads import map_ahead
from lensq.protocol.batch import Skipped
from lensq.protocol.errors import JobError
from lensq.protocol.result_line import ResultLine
from lensq.protocol.row import BatchRow
from lensq.service.batches.chunks import Chunk, ChunkKey
from lensq.service.batches.records import BatchHeader, BatchInputSpec, BatchRecords
from lensq.service.records import full_id_of
from lensq.service.services import Services
from lensq.service.watch.events import unanswered


class BatchInput:
    def __init__(self, services: Services, header: BatchHeader, source: BatchInputSpec) -> None:
        self.recipe, self.skipped = source.recipe, Skipped(count=0, example=None)
        self._services, self._header, self._keys = services, header, source.keys

    def rows(self) -> Iterator[BatchRow]:
        """Raises `JobError` if the input cannot be read at all."""
        header, files, has_recipe = self._header, self._services.files, self.recipe is not None
        grants = Grants(self._services.settings, header.tenant)
        if header.retry_of:
            failed = self._failed_rows(header.retry_of)
            return map_ahead(_pinned_anew, failed) if header.watch else failed
        if file_id := header.input_file_id:
            name, parts = (
                files.get(header.tenant, file_id)[0].filename,
                files.content(header.tenant, file_id),
            )
            return table_source(name, lambda: as_stream(parts), has_recipe).rows()
        if not grants.cover(path := S3Path.parse(header.input_url or "")):
            raise JobError("s3_forbidden", f"{path} is outside this tenant's S3 prefixes")
        if header.watch:
            assert self.recipe
            self.skipped = (listing := S3PrefixSource(path, grants)).skipped
            return rows_of(
                unanswered(self._services, header, self.recipe, listing.objects(self._keys))
            )
        source = source_for(str(path), has_recipe=has_recipe, grants=grants)
        self.skipped = source.skipped
        return source.rows()

    def _failed_rows(self, batch_id: str) -> Iterator[BatchRow]:
        store, tenant = self._services.store, self._header.tenant
        final = BatchRecords(store, full_id_of(tenant, batch_id)).final()
        gone = JobError("batch_not_found", f"{batch_id} was deleted")
        if not (final and final.entry):
            raise gone
        failed: dict[int, list[int] | None] = {}
        pages = defaultdict[int, list[int]](list)
        for text in as_stream(self._services.files.content(tenant, final.header.file_id("errors"))):
            result = ResultLine.model_validate_json(text)
            failed[result.line] = None
            if result.page and not self._header.output:  # an answer there holds all the pages
                failed[result.line] = pages[result.line]
                pages[result.line].append(result.page)
        plan = final.entry.plan
        keys = (ChunkKey(final.header.full_id, plan.name, n) for n in range(plan.chunks))
        for chunk in map_ahead(lambda key: Chunk.load(store, key, segments=0), keys, PARTS_AHEAD):
            if chunk is None:
                raise gone
            self.recipe = chunk.recipe
            for row in (row for row in chunk.rows if row.line in failed):
                row.pages = failed[row.line] or row.pages
                row.problem = None if row.image_url else row.problem
                row.version = None  # the caller may have mended the file since
                yield row


def _pinned_anew(row: BatchRow) -> BatchRow:
    found = S3Path.parse(row.image_url).look() if row.image_url else None
    row.version = found.version if found else None
    return row
