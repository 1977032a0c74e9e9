"""The input formats, and the one place that picks a source by name."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

from lensq.data.grants import Grants, is_s3
from lensq.data.sources.base import RowSource
from lensq.data.sources.folder import FolderSource
from lensq.data.sources.jsonl import read_jsonl
from lensq.data.sources.s3 import S3PrefixSource, read_parts
from lensq.data.streams import as_stream
from lensq.infra.s3 import S3Path
from lensq.protocol.batch import Skipped
from lensq.protocol.errors import JobError
from lensq.protocol.row import BatchRow

# By suffix. Each reads the rows of an open file, as `RowSource.rows` describes them.
TABLES: dict[str, Callable[[IO[bytes]], Iterator[BatchRow]]] = {".jsonl": read_jsonl}


def is_table(name: str) -> bool:
    """Whether the file holds rows, rather than being an image or a folder of images."""
    return name.lower().endswith(tuple(TABLES))


class TableSource:
    """A name with no known suffix, as an uploaded file may have, is read as JSON Lines."""

    def __init__(self, name: str, open_file: Callable[[], IO[bytes]], has_recipe: bool) -> None:
        readers = (read for suffix, read in TABLES.items() if name.lower().endswith(suffix))
        self._read, self._open, self._has_recipe = next(readers, read_jsonl), open_file, has_recipe
        self.skipped = Skipped(count=0, example=None)

    def rows(self) -> Iterator[BatchRow]:
        with self._open() as file:
            for row in self._read(file):
                if row.image_url is not None and not self._has_recipe:
                    error = JobError("invalid_request", "a row with an image_url needs a recipe")
                    row = BatchRow(line=row.line, custom_id=row.custom_id).refused(error)
                yield row


def source_for(name: str, has_recipe: bool = True, grants: Grants | None = None) -> RowSource:
    """For a local table, or for an s3:// URL. `grants` are for `S3PrefixSource`."""
    if not is_s3(name):
        return TableSource(name, lambda: Path(name).open("rb"), has_recipe)
    if is_table(name):
        return TableSource(name, lambda: as_stream(read_parts(S3Path.parse(name))), has_recipe)
    return S3PrefixSource(S3Path.parse(name), grants)


def list_files(names: Sequence[str], own_paths: Sequence[Path] = ()) -> tuple[list[str], Skipped]:
    """Each file under these paths and s3:// URLs, once. `own_paths` are for `FolderSource`."""
    entered = set[Path]()
    sources: list[RowSource] = [
        S3PrefixSource(S3Path.parse(x)) if is_s3(x) else FolderSource(Path(x), own_paths, entered)
        for x in names
    ]
    files = dict.fromkeys(str(row.image_url) for source in sources for row in source.rows())
    example = next((x.skipped.example for x in sources if x.skipped.count), None)
    return [*files], Skipped(count=sum(x.skipped.count for x in sources), example=example)
