"""Which files a listing leaves out."""

import re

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


def is_clutter(path: str) -> bool:
    """Whether a path, relative to the folder being read, leads to nothing that a user put there."""
    names = path.split("/")
    return in_recycle_bin(path) or any(x.startswith(".") or x.lower() in CLUTTER for x in names)


def in_recycle_bin(path: str) -> bool:
    return any(map(RECYCLE_BIN.fullmatch, path.split("/")))
