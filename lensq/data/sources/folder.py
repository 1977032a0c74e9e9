"""The files under a local folder."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from lensq.data.sources.files import is_clutter
from lensq.protocol.batch import Skipped
from lensq.protocol.row import BatchRow


class FolderSource:
    """Lists a folder in order of name. Any other path gives one row, even if it does not exist."""

    def __init__(
        self, path: Path, own_paths: Iterable[Path] = (), entered: set[Path] | None = None
    ) -> None:
        """`own_paths` are written by the run itself, and so are never inputs.

        Sources that share the set `entered` list no folder twice between them.
        """
        self.skipped_paths: list[str] = []
        self._path, self._entered = path, set() if entered is None else entered
        self._own = {path.resolve() for path in own_paths}
        self._own_names = {path.name for path in self._own}

    @property
    def skipped(self) -> Skipped:
        return Skipped(count=len(self.skipped_paths), example=next(iter(self.skipped_paths), None))

    def rows(self) -> Iterator[BatchRow]:
        for line, name in enumerate(self._walk(self._path), 1):
            yield BatchRow(line=line, custom_id=name, image_url=name)

    def _walk(self, path: Path) -> Iterator[str]:
        try:
            with os.scandir(path) as found:
                entries = sorted(found, key=lambda entry: entry.name)
        except OSError:  # a file; or else reading it will say what is wrong
            yield str(path)
            return
        if path.resolve() in self._entered:  # links can lead in a circle
            return
        self._entered.add(path.resolve())
        for entry in entries:
            child = path / entry.name
            if entry.name in self._own_names and child.resolve() in self._own:
                continue
            try:
                is_folder = entry.is_dir()
                is_special = not (is_folder or entry.is_file()) and child.exists()
            except OSError:  # such as a link to itself; reading it will say what is wrong
                is_folder = is_special = False
            if is_special or is_clutter(entry.name):  # a pipe would hang
                self.skipped_paths.append(str(child))
            elif is_folder:
                yield from self._walk(child)
            else:
                yield str(child)
