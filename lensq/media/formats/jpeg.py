"""Tells a JPEG that lacks only its end marker from one that lacks pixels."""

import re
from dataclasses import dataclass

START, END = b"\xff\xd8", b"\xff\xd9"
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # not a stuffed byte, a restart or padding
_SCAN, _PROGRESSIVE_FRAMES = 0xDA, (0xC2, 0xCA)
_BETWEEN_SCANS = (_SCAN, 0xC4, 0xCC, 0xDB, 0xDD)  # the next scan, and its tables
_LONGEST_TABLE = 2400  # eight Huffman tables
_LEFT_OVER = re.compile(r"(\d+) extraneous bytes before marker 0xd9")


@dataclass(frozen=True)
class _Layout:
    end: int  # of the last scan
    unfinished: int  # how many coefficients a progressive file has yet to send in full


def has_end_marker(data: bytes) -> bool:
    return data.startswith(END, _layout(data).end)


def with_end_marker(data: bytes) -> bytes:
    """Drops what a phone has put after the picture."""
    return data[: _layout(data).end] + END


def lacks_pixels(data: bytes) -> bool:
    layout = _layout(data)
    if layout.unfinished:
        return True
    warning = _first_warning(data[: layout.end] + END)
    if left_over := _LEFT_OVER.search(warning):  # harmless, but it may hide a second warning
        warning = _first_warning(data[: layout.end - int(left_over[1])] + END)
    return bool(warning) and not _LEFT_OVER.search(warning)


def _first_warning(data: bytes) -> str:
    """libjpeg fills what is missing with grey and warns. Pillow hides the warning."""
    import simplejpeg  # only for the few files that need it

    try:
        simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1)
    except ValueError as warning:
        return str(warning)
    return ""


def _layout(data: bytes) -> _Layout:
    position, scanning, unfinished = len(START), False, 0
    while marker := _MARKER.search(data, position):
        kind, length = marker[0][1], int.from_bytes(data[marker.end() : marker.end() + 2])
        if scanning and (kind not in _BETWEEN_SCANS or length > _LONGEST_TABLE):
            return _Layout(marker.start(), unfinished)
        position, scanning = marker.end() + length, scanning or kind == _SCAN
        header = data[marker.end() + 2 : position]
        if kind in _PROGRESSIVE_FRAMES and len(header) > 5:
            unfinished = 64 * header[5]  # for each channel
        elif kind == _SCAN and unfinished and len(header) > 3:
            channels, (first, last, bits) = header[0], header[-3:]
            if bits % 16 == 0:  # the scan sends the lowest bit
                unfinished -= channels * (last - first + 1)
    return _Layout(len(data), unfinished)
