"""Where a batch's rows come from: a file, a folder in S3, or the failures of another batch."""

from collections import defaultdict
from collections.abc import Iterator

from lensq.data.grants import Grants
from lensq.data.sources.files import is_clutter
from lensq.data.sources.jsonl import read_rows
from lensq.data.streams import as_stream
from lensq.infra.s3 import S3Object, S3Path, S3RefusalError
from lensq.infra.threads import map_ahead
from lensq.protocol.batch import is_jsonl
from lensq.protocol.errors import JobError
from lensq.protocol.file import MAX_FILE_BYTES
from lensq.protocol.result_line import ResultLine
from lensq.protocol.row import BatchRow
from lensq.service.batches.chunks import Chunk, ChunkKey
from lensq.service.batches.records import BatchHeader, BatchInputSpec, BatchRecords
from lensq.service.files import PART_BYTES, PARTS_AHEAD
from lensq.service.records import full_id_of
from lensq.service.services import Services
from lensq.service.watch.events import unanswered


class BatchInput:
    def __init__(self, services: Services, header: BatchHeader, source: BatchInputSpec) -> None:
        self.recipe, self.skipped = source.recipe, 0
        self.skipped_example: str | None = None
        self._services, self._header, self._keys = services, header, source.keys
        self._grants = Grants(services.settings, header.tenant)

    def rows(self) -> Iterator[BatchRow]:
        """Raises `JobError` if the input cannot be read at all."""
        header, path = self._header, S3Path.parse(self._header.input_url or "")
        if header.retry_of:
            failed = self._failed_rows(header.retry_of)
            return map_ahead(_pinned_anew, failed) if header.watch else failed
        if header.input_file_id:
            parts = self._services.files.content(header.tenant, header.input_file_id)
        elif not self._grants.cover(path):
            raise JobError("s3_forbidden", f"{path} is outside this tenant's S3 prefixes")
        elif is_jsonl(path.key):
            parts = s3_parts(path)
        else:
            return self._listed_rows(path)
        return read_rows(as_stream(parts), has_recipe=self.recipe is not None)

    def _listed_rows(self, path: S3Path) -> Iterator[BatchRow]:
        objects = self._objects(path)
        if self._header.watch:
            assert self.recipe
            objects = unanswered(self._services, self._header, self.recipe, objects)
        for line, found in enumerate(objects, 1):
            url = str(found.path)
            yield BatchRow(line=line, custom_id=url, image_url=url, version=found.version)

    def _objects(self, path: S3Path) -> Iterator[S3Object]:
        """Those of a burst, or of a folder, or else the one object of that name."""
        folder, empty = path / "", True
        try:
            burst = (S3Path(path.bucket, key) for key in self._keys or ())
            for found in (
                filter(None, map_ahead(S3Path.look, burst)) if self._keys else folder.list()
            ):
                empty, name = False, found.path.key.removeprefix(folder.key)
                if is_clutter(name):
                    self.skipped += 1
                    self.skipped_example = self.skipped_example or str(found.path)
                elif found.path.name and not self._grants.in_store(found.path):
                    yield found
            if empty and path.name and (alone := path.head()):
                yield alone
        except S3RefusalError as refusal:
            raise _unavailable(path, refusal) from refusal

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


def s3_parts(path: S3Path) -> Iterator[bytes]:
    """All of one version of an object. Raises `JobError`."""
    try:
        if (found := path.head()) is None:
            raise JobError("input_unavailable", f"there is no {path}")
        if found.size > MAX_FILE_BYTES:
            raise JobError(
                "request_too_large", f"a file may have {MAX_FILE_BYTES >> 30} GiB at most"
            )
        starts = range(0, found.size, PART_BYTES)
        yield from map_ahead(lambda x: path.read(PART_BYTES, x, found.etag), starts, PARTS_AHEAD)
    except S3RefusalError as refusal:
        raise _unavailable(path, refusal) from refusal


def _unavailable(path: S3Path, refusal: S3RefusalError) -> JobError:
    if refusal.code == "PreconditionFailed":
        return JobError("input_unavailable", f"{path} changed while it was read")
    return JobError("input_unavailable", f"S3 refused {path}: {refusal.code}")
