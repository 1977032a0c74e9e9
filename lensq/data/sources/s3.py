"""The objects under a prefix in S3, and the bytes of a table that is stored there."""

from collections.abc import Iterator
from contextlib import contextmanager

from lensq.data.grants import Grants
from lensq.data.sources.files import is_clutter
from lensq.data.streams import PART_BYTES, PARTS_AHEAD
from lensq.infra.s3 import S3Object, S3Path, S3RefusalError
from lensq.infra.threads import map_ahead
from lensq.protocol.batch import Skipped
from lensq.protocol.errors import JobError
from lensq.protocol.file import MAX_FILE_BYTES
from lensq.protocol.row import BatchRow


class S3PrefixSource:
    """Lists a folder's objects if it has any, or else the one object of that name.

    A server passes the tenant's `grants`. Then the server's own store is left out, and a name that
    does not exist gives no row. Without them such a name gives a row, which fails when it is read.
    """

    def __init__(
        self, path: S3Path, grants: Grants | None = None, keys: list[str] | None = None
    ) -> None:
        """With `keys`, only those objects are looked up, and nothing is listed."""
        self.skipped = Skipped(count=0, example=None)
        self._path, self._grants, self._keys = path, grants, keys

    def rows(self) -> Iterator[BatchRow]:
        """Each row is pinned to the version of its object that was listed."""
        for line, found in enumerate(self.objects(), 1):
            url = str(found.path)
            yield BatchRow(line=line, custom_id=url, image_url=url, version=found.version)

    def objects(self) -> Iterator[S3Object]:
        path, keys, folder, empty = self._path, self._keys, self._path / "", True
        named = (S3Path(path.bucket, key) for key in keys or ())
        with _refusal_explained(path):
            for found in filter(None, map_ahead(S3Path.look, named)) if keys else folder.list():
                empty = False
                if is_clutter(found.path.key.removeprefix(folder.key)):
                    self.skipped.count += 1
                    self.skipped.example = self.skipped.example or str(found.path)
                elif found.path.name and not (self._grants and self._grants.in_store(found.path)):
                    yield found
            if empty and path.name and (alone := path.head() if self._grants else S3Object(path)):
                yield alone


def read_parts(path: S3Path) -> Iterator[bytes]:
    """All of one version of an object. Raises `JobError`."""
    with _refusal_explained(path):
        if (found := path.head()) is None:
            raise JobError("input_unavailable", f"there is no {path}")
        if found.size > MAX_FILE_BYTES:
            most = MAX_FILE_BYTES >> 30
            raise JobError("request_too_large", f"a file may have {most} GiB at most")
        starts = range(0, found.size, PART_BYTES)
        yield from map_ahead(lambda x: path.read(PART_BYTES, x, found.etag), starts, PARTS_AHEAD)


@contextmanager
def _refusal_explained(path: S3Path) -> Iterator[None]:
    try:
        yield
    except S3RefusalError as refusal:
        if refusal.code == "PreconditionFailed":
            raise JobError("input_unavailable", f"{path} changed while it was read") from refusal
        raise JobError("input_unavailable", f"S3 refused {path}: {refusal.code}") from refusal
