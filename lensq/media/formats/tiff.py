"""A TIFF's pages. Pillow would parse every page before the one wanted, count thumbnails, and take
a file that is cut short for a shorter one, so the chain of directories is walked here."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, cast

from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2 as Tags

from lensq.media.document import MAX_PAGES, Document, ImageBytes, check_size, opened, too_many_pages
from lensq.media.formats.tiff_pixels import decode
from lensq.protocol.errors import JobError

REDUCED, MASK = 1, 4  # bits of NewSubfileType
SENSOR_DATA = (32803, 34892)  # photometric interpretations: a colour filter array, linear raw
SHORT = 3  # a type of tag


@contextmanager
def pages(file: ImageBytes) -> Iterator[Document]:
    with opened(file) as stream:
        chain = _Chain(stream)
        found = chain.walk()
        starts = [start for start, is_page in found.items() if is_page] or list(found)
        yield Document(len(starts), lambda index: _read(*chain.from_here(starts[index])))


class _Chain:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream, magic = stream, stream.read(4)
        order, big = "<" if magic.startswith(b"II") else ">", b"+" in magic
        self._magic = magic + stream.read(4) if big else magic
        self._pointer = struct.Struct(order + ("Q" if big else "I"))
        self._count = struct.Struct(order + ("Q" if big else "H"))
        self._entry = struct.Struct(order + ("HHQ8s" if big else "HHI4s"))
        self._short, self._long = struct.Struct(order + "H"), struct.Struct(order + "I")

    def walk(self) -> dict[int, bool]:
        """Where each directory starts, and whether it is a page."""
        found: dict[int, bool] = {}
        [start] = self._next(self._pointer)
        while start and start not in found:
            if len(found) >= 4 * MAX_PAGES:  # leaves room for thumbnails and masks
                raise too_many_pages()
            self._stream.seek(start)
            [entries] = self._next(self._count)
            found[start] = self._is_page()
            self._stream.seek(start + self._count.size + entries * self._entry.size)
            [start] = self._next(self._pointer)
        return found

    def from_here(self, start: int) -> tuple[BinaryIO, Tags]:
        """The file as if this directory were its first, and the directory's tags."""
        header = self._magic + self._pointer.pack(start)
        tags = Tags(header)
        self._stream.seek(start)
        tags.load(self._stream)
        return cast(BinaryIO, _WithHeader(self._stream, header)), tags

    def _is_page(self) -> bool:
        """Tags are sorted, and the two that tell have the lowest numbers."""
        tag, kind, _, raw = self._next(self._entry)
        [value] = (self._short if kind == SHORT else self._long).unpack_from(raw)
        if tag == Tag.NewSubfileType:
            return not value & (REDUCED | MASK)
        return (tag, value) != (Tag.SubfileType, 2)

    def _next(self, shape: struct.Struct) -> tuple[Any, ...]:
        if len(data := self._stream.read(shape.size)) < shape.size:
            raise ValueError("it is cut short, so pages may be missing")
        return shape.unpack(data)


class _WithHeader:
    """A file that reads as if it began with `header`."""

    def __init__(self, stream: BinaryIO, header: bytes) -> None:
        self._stream, self._header = stream, header
        stream.seek(0)

    def read(self, size: int = -1) -> bytes:
        start, data = self._stream.tell(), self._stream.read(size)
        patch = self._header[start : start + len(data)]
        return patch + data[len(patch) :]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _read(stream: BinaryIO, tags: Tags) -> Image.Image:
    if _is_raw(stream, tags):
        message = "the file is a camera's raw image; export it as JPEG"
        raise JobError("unsupported_image", message)
    size = _with_square_pixels(tags)
    check_size(*size)
    seen = decode(stream, tags)
    return seen if seen.size == size else seen.resize(size, Image.Resampling.BICUBIC)


def _is_raw(stream: BinaryIO, tags: Tags) -> bool:
    """Its first directory holds the sensor's data, or only a preview."""
    return (
        Tag.DNGVersion in tags
        or tags.get(Tag.PhotometricInterpretation) in SENSOR_DATA
        or (Tag.SubIFDs in tags and bool(tags.get(Tag.NewSubfileType, 0) & REDUCED))
        or stream.read(12)[8:] == b"CR\2\0"  # Canon's
    )


def _with_square_pixels(tags: Tags) -> tuple[int, int]:
    """The upright size. A fax has about half as many lines to the inch as dots."""
    if Tag.ImageWidth not in tags or Tag.ImageLength not in tags:
        raise ValueError("it does not state its size")
    width, height = tags[Tag.ImageWidth], tags[Tag.ImageLength]
    across, down = (tags.get(tag) for tag in (Tag.XResolution, Tag.YResolution))
    if tags.get(Tag.Orientation) in (5, 6, 7, 8):
        width, height, across, down = height, width, down, across
    try:
        ratio = float(across or 0) / float(down or 0)
    except ZeroDivisionError, TypeError, ValueError:
        return width, height
    if 1.02 < ratio < 5:  # anything further apart is a mistake in the file
        return width, round(height * ratio)
    if 1 / 5 < ratio < 1 / 1.02:
        return round(width / ratio), height
    return width, height
