"""What listings share: which files to leave out, and how to read one that was listed."""

import os
import re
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


def real_path(path: Path) -> Path:
    """As `Path.resolve`, which raises for a link to itself."""
    return Path(os.path.realpath(path))


def is_clutter(path: str) -> bool:
    """Whether a path, relative to the folder being read, leads to nothing that a user put there."""
    names = path.split("/")
    return in_recycle_bin(path) or any(x.startswith(".") or x.lower() in CLUTTER for x in names)


def in_recycle_bin(path: str) -> bool:
    return any(map(RECYCLE_BIN.fullmatch, path.split("/")))
