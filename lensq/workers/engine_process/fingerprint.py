"""`system_fingerprint`: a digest of all that a worker's answers depend on, besides the request."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from lensq.infra.threads import map_ahead

# Raise it when a change to lensq gives the same request another answer: a prompt, a default, label
# scoring or image decoding. Answers that `lensq run` has cached are then not used again.
ANSWERS_VERSION = 2

_HUB_BLOB = re.compile(r".*/models--[^/]+/blobs/([0-9a-f]{64})")


def system_fingerprint(checkpoint: str, precision: str, max_pixels: int | None) -> str:
    """`checkpoint` is the digest of its files, and `precision` the dtype with any quantization."""
    facts = f"{ANSWERS_VERSION} {checkpoint} {precision} {max_pixels}"
    return f"fp_{hashlib.sha256(facts.encode()).hexdigest()[:16]}"


def digest_of_files(paths: Iterable[Path]) -> str:
    """Of their names and contents, so a copy in another folder has the same digest."""
    paths = sorted(paths, key=lambda path: path.name)
    listed = zip((path.name for path in paths), map_ahead(_sha256, paths, ahead=8), strict=True)
    return hashlib.sha256(ascii([*listed]).encode()).hexdigest()


def _sha256(path: Path) -> str:
    """The hub's cache names a large file by its SHA-256, which saves reading it."""
    if blob := _HUB_BLOB.fullmatch(str(path.resolve())):
        return blob[1]
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
