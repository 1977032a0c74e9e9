"""Decodes CCITT fax data with libtiff and counts the spoiled lines, which Pillow hides."""

import logging
import math
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL.ExifTags import Base as Tag

from lensq.media.document import MAX_PIXELS

RUN_LENGTHS, GROUP_3, GROUP_4 = 2, 3, 4  # TIFF's numbers for the codings
SPOILED_SHARE = 0.02  # of a page's lines; telephone lines spoil a few in many faxes
STANDARD_WIDTH = 1728
FIRST_LINES = 16  # more than data in another coding gets through by chance
_LONG = 4  # a type of tag


@dataclass(frozen=True)
class Coding:
    compression: int
    options: int = 0  # Group 3's: 1 means two-dimensional
    fill_order: int = 1


CODINGS = (Coding(GROUP_4), Coding(GROUP_3), Coding(GROUP_3, 1), Coding(RUN_LENGTHS))


def is_legible(spoiled: int, height: int) -> bool:
    return spoiled <= max(1, height * SPOILED_SHARE) and spoiled < height


def may_be_legible(data: bytes, width: int, height: int) -> bool:
    """For a PDF's image. PDFium does not tell the coding or the line's length, so each is tried."""
    height = min(height, MAX_PIXELS // width)  # libtiff takes a byte for each pixel
    widths = dict.fromkeys([width, math.ceil(width / 8) * 8, STANDARD_WIDTH])
    trials = [(columns, coding) for columns in widths for coding in CODINGS]
    if any(is_legible(decode(data, x, height, coding)[1], height) for x, coding in trials):
        return True
    if any(not decode(data, x, FIRST_LINES, coding)[1] for x, coding in trials):
        return False  # it starts well, so this is its coding
    return any(_starts_in_a_coding_of_pdf_only(data, columns) for columns in widths)


def _starts_in_a_coding_of_pdf_only(data: bytes, width: int) -> bool:
    """libtiff reads only the first line of these, so damage further down goes unseen.

    They are Group 4 with each line starting on a byte, and Group 3 with no end-of-line codes,
    whose two-dimensional form has a flag bit in front.
    """
    bits = np.unpackbits(np.frombuffer(data[:width], np.uint8))
    starts = [(bits, RUN_LENGTHS), (bits[1:], RUN_LENGTHS)]
    if bits[:3].tolist() == [0, 0, 1]:  # Group 4's first line has ink
        starts.append((bits, GROUP_4))
    return data.startswith(b"\x80") or any(  # or is white
        not decode(np.packbits(line).tobytes(), width, 1, Coding(kind))[1] for line, kind in starts
    )


def decode(data: bytes, width: int, height: int, coding: Coding) -> tuple[NDArray[np.bool_], int]:
    """The ink of one strip, and how many of its lines are spoiled.

    Each strip goes to libtiff as a file of its own, because after a damaged end-of-line code
    libtiff misreads all later strips.
    """
    with _complaints() as complaints:
        try:
            ink = imagecodecs.tiff_decode(_as_tiff(data, width, height, coding), verbose=1)
        except imagecodecs.TiffError, IndexError:
            return np.zeros((height, width), bool), height
    lines = {line for line, _ in complaints}
    if coding.compression != GROUP_4:
        lost_from = [line for line, text in complaints if "EOF" in text]  # the data ran out
    else:
        lost_from = list(lines)  # each line is coded against the one above
    spoiled = len(lines.union(range(min(lost_from, default=height), height)))
    return ink.reshape(height, width).astype(bool, copy=False), spoiled


def _as_tiff(data: bytes, width: int, height: int, coding: Coding) -> bytes:
    tags = {
        Tag.ImageWidth: width,
        Tag.ImageLength: height,
        Tag.Compression: coding.compression,
        Tag.PhotometricInterpretation: 0,
        Tag.FillOrder: coding.fill_order,
        Tag.StripOffsets: 8,
        Tag.StripByteCounts: len(data),
    }
    if coding.compression == GROUP_3:
        tags[Tag.T4Options] = coding.options
    entries = b"".join(struct.pack("<HHII", tag, _LONG, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory


@contextmanager
def _complaints() -> Iterator[list[tuple[int, str]]]:
    """The line and the text of each warning that libtiff gives meanwhile."""
    found: list[tuple[int, str]] = []

    def note(record: logging.LogRecord) -> bool:
        if line := re.search(r"at line (\d+)", text := record.getMessage()):
            found.append((int(line[1]), text))
        return False

    log = logging.getLogger("imagecodecs")
    log.setLevel(logging.WARNING)
    log.addFilter(note)
    try:
        yield found
    finally:
        log.removeFilter(note)
