"""Read a sequence of byte strings as one file."""

import io
from collections.abc import Iterator
from typing import IO

PART_BYTES = 8 * 2**20  # large files are stored and fetched in parts of this size
PARTS_AHEAD = 4


class _Joined(io.RawIOBase):
    def __init__(self, parts: Iterator[bytes]) -> None:
        self._parts, self._part = parts, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        while not (count := self._part.readinto(buffer)) and (part := next(self._parts, None)):
            self._part = io.BytesIO(part)
        return count


def as_stream(parts: Iterator[bytes]) -> IO[bytes]:
    return io.BufferedReader(_Joined(parts), 2**16)
