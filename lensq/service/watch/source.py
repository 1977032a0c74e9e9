"""A watched folder's rows.

`batches/taken/<tenant>/<digest>` names the batch that answers one upload, so that no two do.
"""

import hashlib
from collections.abc import Iterator

from lensq.data.grants import Grants
from lensq.data.sources.formats import is_table
from lensq.data.sources.s3 import S3PrefixSource
from lensq.infra.s3 import S3Object, S3Path
from lensq.infra.threads import map_ahead
from lensq.protocol.row import BatchRow
from lensq.service.batches.batch_io import FailedRowsSource
from lensq.service.watch.folder import WatchedFolder
from lensq.service.watch.recipes import RecipeFinder, may_be_input
from lensq.service.watch.sink import has_answer, stamp_of

TAKEN = "batches/taken"


class WatchedFolderSource(S3PrefixSource):
    """The files that have no current answer. A table among them starts a batch of its own."""

    def __init__(
        self, folder: WatchedFolder, grants: Grants, batch_id: str, keys: list[str] | None
    ) -> None:
        super().__init__(grants.require(folder.output.inputs), grants, keys)
        self._folder, self._batch_id = folder, batch_id.encode()
        self._recipes = RecipeFinder(folder.services.settings)

    def objects(self) -> Iterator[S3Object]:
        return filter(None, map_ahead(self._take, super().objects(), ahead=32))

    def _take(self, found: S3Object) -> S3Object | None:
        folder, store, url = self._folder, self._folder.services.store, str(found.path)
        watch, nearest = (
            folder.output.watch,
            may_be_input(found.path) and self._recipes.above(found.path),
        )
        if not (watch and nearest and str(nearest.path) == watch.url):
            return None
        if is_table(url):
            folder.run_table(found)
            return None
        if has_answer(folder.output, url, stamp_of(found.version, watch.digest)):
            return None
        upload = hashlib.sha256(f"{url} {found.version} {watch.version}".encode()).hexdigest()
        key, ours = f"{TAKEN}/{folder.tenant}/{upload}", self._batch_id
        return found if store.create(key, ours) or store.get(key) == ours else None


class PinnedRetrySource(FailedRowsSource):
    """A stamp needs the input's version, so each row is pinned to its object as that is now."""

    def rows(self) -> Iterator[BatchRow]:
        def pin(row: BatchRow) -> BatchRow:
            found = S3Path.parse(row.image_url).look() if row.image_url else None
            row.version = found.version if found else None
            return row

        return map_ahead(pin, super().rows())
