"""Give the batches that a watched folder started its source and its sink."""

from lensq.data.sinks.s3_folder import OutputFolder, S3FolderSink
from lensq.data.sources.base import RowSource
from lensq.protocol.recipe import Recipe
from lensq.service.batches.batch_io import BatchIO
from lensq.service.batches.records import BatchHeader, BatchInputSpec
from lensq.service.services import Services
from lensq.service.watch.folder import WatchedFolder
from lensq.service.watch.recipes import still_asks
from lensq.service.watch.sink import WatchedFolderSink
from lensq.service.watch.source import PinnedRetrySource, WatchedFolderSource


def batch_io_for(services: Services, header: BatchHeader) -> BatchIO:
    if (output := header.output) and output.watch:
        return WatchedFilesIO(services, header)
    return (WatchedTableIO if output and output.stamp else BatchIO)(services, header)


class WatchedTableIO(BatchIO):
    """A table in a watched folder is read as any other is."""

    def sink(self, output: OutputFolder) -> S3FolderSink:
        return WatchedFolderSink(self.services, output, self.grants)


class WatchedFilesIO(WatchedTableIO):
    """Images in a watched folder. All of them may have their answers already."""

    lane, may_be_empty = "watched", True

    def source(self, spec: BatchInputSpec) -> tuple[RowSource, Recipe | None]:
        if (header := self.header).retry_of:
            failed = PinnedRetrySource(self.services, header)
            return failed, failed.recipe
        assert spec.recipe
        assert header.output
        folder = WatchedFolder(self.services, header.tenant, spec.recipe, header.output)
        return WatchedFolderSource(folder, self.grants, header.id, spec.keys), spec.recipe

    def is_obsolete(self) -> bool:
        watch = self.header.output.watch if self.header.output else None
        return watch is not None and still_asks(self.services, watch) is False
