"""The files that names on a command line stand for."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from lensq.data.fetch import MAX_IMAGE_BYTES, read_s3, within_limit
from lensq.data.grants import is_s3
from lensq.infra.s3 import S3Path
from lensq.protocol.errors import JobError
from lensq.protocol.recipe import RECIPE_ERROR_NAME, RECIPE_NAME

CLUTTER = {
    "thumbs.db",
    "desktop.ini",
    "__macosx",
    "@eadir",
    "icon\r",
    "system volume information",
    "lost+found",
    RECIPE_NAME,
    RECIPE_ERROR_NAME,
}
# Folders of deleted files and old copies. Plain words, such as "trash", may be a user's own.
RECYCLE_BIN = re.compile(
    r"(?i:\$recycle\.bin|[#@.]recycle|@sharebin|network trash folder|\.trash(es|-\d+)?"
    r"|[#~.]snapshots?|@recently-snapshot|@GMT-[\d.-]+|\.zfs)|RECYCLER"
)


@dataclass(frozen=True, slots=True)
class Input:
    name: str  # a path or an s3:// URL

    def read(self) -> bytes:
        if is_s3(self.name):
            return within_limit(read_s3(S3Path.parse(self.name), MAX_IMAGE_BYTES + 1))
        try:
            with Path(self.name).open("rb") as file:
                return within_limit(file.read(MAX_IMAGE_BYTES + 1))
        except OSError as error:
            message = f"the file cannot be read: {error.strerror}"
            raise JobError("image_unavailable", message) from error


class Finder:
    """Expands folders and S3 prefixes, in order of name. What it passes over is in `skipped`."""

    def __init__(self, own_paths: list[Path]) -> None:
        """`own_paths` are written by the run itself, and so are never inputs."""
        self.skipped: list[str] = []
        self._own = {real_path(path) for path in own_paths}
        self._own_names = {path.name for path in self._own}
        self._entered: set[Path] = set()

    def find(self, names: list[str]) -> list[Input]:
        found = (self._in_s3(name) if is_s3(name) else self._on_disk(Path(name)) for name in names)
        return [Input(name) for name in dict.fromkeys(name for group in found for name in group)]

    def _on_disk(self, path: Path) -> Iterator[str]:
        try:
            with os.scandir(path) as found:
                entries = sorted(found, key=lambda entry: entry.name)
        except OSError:  # a file; or else reading it will say what is wrong
            yield str(path)
            return
        if real_path(path) in self._entered:  # links can lead in a circle
            return
        self._entered.add(real_path(path))
        for entry in entries:
            child = path / entry.name
            if entry.name in self._own_names and real_path(child) in self._own:
                continue
            try:
                is_folder = entry.is_dir()
                is_special = not (is_folder or entry.is_file()) and child.exists()
            except OSError:  # such as a link to itself; reading it will say what is wrong
                is_folder = is_special = False
            if is_special or is_clutter(entry.name):  # a pipe would hang
                self.skipped.append(str(child))
            elif is_folder:
                yield from self._on_disk(child)
            else:
                yield str(child)

    def _in_s3(self, url: str) -> Iterator[str]:
        """A folder's objects if there are any; or else the one object of that name."""
        folder, empty = S3Path.parse(url) / "", True
        for entry in folder.list():
            empty = False
            name = str(entry.path)
            if is_clutter(entry.path.key.removeprefix(folder.key)):
                self.skipped.append(name)
            elif not name.endswith("/"):
                yield name
        if empty and S3Path.parse(url).key.rpartition("/")[2]:
            yield url


def real_path(path: Path) -> Path:
    """As `Path.resolve`, which raises for a link to itself."""
    return Path(os.path.realpath(path))


def is_clutter(path: str) -> bool:
    """Whether a path, relative to the folder being read, leads to nothing that a user put there."""
    names = path.split("/")
    return in_recycle_bin(path) or any(x.startswith(".") or x.lower() in CLUTTER for x in names)


def in_recycle_bin(path: str) -> bool:
    return any(map(RECYCLE_BIN.fullmatch, path.split("/")))
