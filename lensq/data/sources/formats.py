"""The input formats, and the one place that picks a source by name."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from lensq.data.grants import Grants, is_s3
from lensq.data.sources.base import OpenFile, RowSource
from lensq.data.sources.folder import FolderSource
from lensq.data.sources.jsonl import JsonlSource
from lensq.data.sources.s3 import S3PrefixSource, read_parts
from lensq.data.streams import as_stream
from lensq.infra.s3 import S3Path
from lensq.protocol.batch import Skipped
from lensq.protocol.row import BatchRow

# By suffix. Each takes a function that opens the file, and whether the rows have a recipe.
TABLES: dict[str, Callable[[OpenFile, bool], RowSource]] = {
    ".jsonl": JsonlSource,
}


def is_table(name: str) -> bool:
    """Whether the file holds rows, rather than being an image or a folder of images."""
    return name.lower().endswith(tuple(TABLES))


def table_source(name: str, open_file: OpenFile, has_recipe: bool) -> RowSource:
    """A name with no known suffix, as an uploaded file may have, is read as JSON Lines."""
    kinds = (kind for suffix, kind in TABLES.items() if name.lower().endswith(suffix))
    return next(kinds, JsonlSource)(open_file, has_recipe)


def source_for(
    *names: str,
    has_recipe: bool = True,
    own_paths: Sequence[Path] = (),
    grants: Grants | None = None,
) -> RowSource:
    """For one table, or for any number of files, folders and s3:// URLs.

    `own_paths` are for `FolderSource`, and `grants` for `S3PrefixSource`.
    """
    if len(names) == 1 and is_table(name := names[0]):
        if is_s3(name):
            return table_source(name, lambda: as_stream(read_parts(S3Path.parse(name))), has_recipe)
        return table_source(name, lambda: Path(name).open("rb"), has_recipe)
    entered = set[Path]()
    listings: list[RowSource] = [
        S3PrefixSource(S3Path.parse(x), grants)
        if is_s3(x)
        else FolderSource(Path(x), own_paths, entered)
        for x in names
    ]
    return listings[0] if len(listings) == 1 else _Union(listings)


class _Union:
    """Several listings in turn. A file that is in more than one gives one row."""

    def __init__(self, listings: list[RowSource]) -> None:
        self._listings = listings

    @property
    def skipped(self) -> Skipped:
        some = [x.skipped for x in self._listings if x.skipped.count]
        return Skipped(count=sum(x.count for x in some), example=some[0].example if some else None)

    def rows(self) -> Iterator[BatchRow]:
        seen = set[str | None]()
        for row in (row for listing in self._listings for row in listing.rows()):
            if row.custom_id not in seen:
                seen.add(row.custom_id)
                row.line = len(seen)
                yield row
