"""The source and the sink of the batches that a watched folder starts.

`batches/taken/<tenant>/<digest>` names the batch that answers one upload, so that no two do.
"""

import hashlib
from collections.abc import Iterator

from lensq.data.sinks.s3_folder import OutputFolder, S3FolderSink
from lensq.data.sources.base import RowSource
from lensq.data.sources.formats import is_table
from lensq.data.sources.s3 import S3PrefixSource
from lensq.infra.s3 import S3Object, S3Path
from lensq.infra.threads import map_ahead
from lensq.protocol.recipe import Recipe
from lensq.protocol.row import BatchRow
from lensq.service.batches.batch_io import BatchIO, FailedRowsSource
from lensq.service.batches.records import BatchHeader, BatchInputSpec
from lensq.service.services import Services
from lensq.service.watch.folder import STAMP, WatchedFolder, stamp_of
from lensq.service.watch.recipes import RecipeFinder, may_be_input, still_asks

TAKEN = "batches/taken"


def batch_io_for(services: Services, header: BatchHeader) -> BatchIO:
    if header.output and header.output.from_upload:
        return WatchedBatchIO(services, header, header.output)
    return BatchIO(services, header)


class WatchedBatchIO(BatchIO):
    """Without a `watch`, the input is a table: only its sink differs from any other table's."""

    def __init__(self, services: Services, header: BatchHeader, output: OutputFolder) -> None:
        super().__init__(services, header)
        self._output, self._watch = output, output.watch
        if self._watch:  # all the files may have their answers already
            self.lane, self.may_be_empty = "watched", True

    def source(self, spec: BatchInputSpec) -> tuple[RowSource, Recipe | None]:
        if not self._watch:
            return super().source(spec)
        if self.header.retry_of:
            failed = PinnedRetrySource(self.services, self.header)
            return failed, failed.recipe
        assert spec.recipe
        folder = WatchedFolder(self.services, self.header.tenant, spec.recipe, self._output)
        return WatchedFolderSource(self, folder, spec.keys), spec.recipe

    def sink(self, output: OutputFolder) -> S3FolderSink:
        return WatchedFolderSink(self, output)

    def is_obsolete(self) -> bool:
        return self._watch is not None and still_asks(self.services, self._watch) is False


class WatchedFolderSource(S3PrefixSource):
    """The files that have no current answer. A table among them starts a batch of its own."""

    def __init__(self, io: BatchIO, folder: WatchedFolder, keys: list[str] | None) -> None:
        super().__init__(io.grants.require(folder.output.inputs), io.grants, keys)
        self._folder, self._batch_id = folder, io.header.id.encode()
        self._recipes = RecipeFinder(folder.services.settings)

    def objects(self) -> Iterator[S3Object]:
        return filter(None, map_ahead(self._take, super().objects(), ahead=32))

    def _take(self, found: S3Object) -> S3Object | None:
        folder, url, watch = self._folder, str(found.path), self._folder.output.watch
        nearest = may_be_input(found.path) and self._recipes.above(found.path)
        if not (watch and nearest and str(nearest.path) == watch.url):
            return None
        if is_table(url):
            folder.run_table(found)
            return None
        if folder.has_answer(url, stamp_of(found.version, watch.digest)):
            return None
        upload = hashlib.sha256(f"{url} {found.version} {watch.version}".encode()).hexdigest()
        store, key = folder.services.store, f"{TAKEN}/{folder.tenant}/{upload}"
        is_ours = store.create(key, self._batch_id) or store.get(key) == self._batch_id
        return found if is_ours else None


class PinnedRetrySource(FailedRowsSource):
    """A stamp needs the input's version, so each row is pinned to its object as that is now."""

    def rows(self) -> Iterator[BatchRow]:
        def pin(row: BatchRow) -> BatchRow:
            found = S3Path.parse(row.image_url).look() if row.image_url else None
            row.version = found.version if found else None
            return row

        return map_ahead(pin, super().rows())


class WatchedFolderSink(S3FolderSink):
    """Drops an answer if its input or its recipe has changed since the batch was planned."""

    def __init__(self, io: BatchIO, output: OutputFolder) -> None:
        super().__init__(output, io.grants)
        self._services, self._digest = io.services, output.watch.digest if output.watch else ""

    def _is_wanted(self, url: str, version: str | None, old: S3Object | None) -> bool:
        stamp, watch = self._stamp(version), self.output.watch
        if old and old.metadata.get(STAMP) == stamp:
            return False
        found = S3Path.parse(url).look()
        if found is None or stamp_of(found.version, self._digest) != stamp:
            return False
        return not (old and watch) or bool(still_asks(self._services, watch))

    def _metadata(self, url: str, version: str | None, succeeded: bool) -> dict[str, str]:
        stamp = self._stamp(version) if succeeded else ""
        return super()._metadata(url, version, succeeded) | {STAMP: stamp}

    def _stamp(self, version: str | None) -> str:
        return self.output.stamp or stamp_of(version, self._digest)
