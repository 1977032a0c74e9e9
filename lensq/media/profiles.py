"""Finds the colour profiles that Pillow does not report, and makes one from CICP codes.

CICP (ITU-T H.273) is how AVIF, HEIC and newer PNG files name a colour space without a profile.
"""

import re
import struct
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

D65 = (0.3127, 0.3290, 1.0)
BT709 = (0.64, 0.33, 0.30, 0.60, 0.15, 0.06)
P3 = (0.680, 0.320, 0.265, 0.690, 0.150, 0.060)
WIDE_PRIMARIES = {9: (0.708, 0.292, 0.170, 0.797, 0.131, 0.046), 11: P3, 12: P3}
LINEAR, PQ, HLG = 8, 16, 18  # the other transfer curves in use are shown as sRGB's
KNEE = 0.75  # HDR light above this share of paper white is compressed

_HEAD_BYTES = 2**16
_NCLX = re.compile(rb"colrnclx\0(.)\0(.)", re.DOTALL)
_CICP = re.compile(rb"\0\0\0\x04cICP(.)(.)", re.DOTALL)
_JP2_PROFILE = re.compile(rb"(....)colr[\2\3]..", re.DOTALL)
_BMP_HEADER = 14  # where the second header starts


def passed_over_by_pillow(kind: str | None, data: bytes) -> bytes | None:
    if kind == "PNG":
        return _from_codes(_CICP.search(data, 0, data.find(b"IDAT")))
    if kind == "AVIF" and b"colrprof" not in data[:_HEAD_BYTES]:
        return _from_codes(_NCLX.search(data, 0, _HEAD_BYTES))
    if kind == "JPEG2000" and (box := _JP2_PROFILE.search(data, 0, data.find(b"jp2c"))):
        return data[box.end() : box.start() + int.from_bytes(box[1])]
    if kind == "BMP" and data[_BMP_HEADER] == 124 and data[70:74] == b"DEBM":  # version 5
        start, size = struct.unpack_from("<II", data, 126)
        return data[_BMP_HEADER + start : _BMP_HEADER + start + size]
    return None


@lru_cache(maxsize=8)
def from_cicp(primaries: int, transfer: int) -> bytes | None:
    """None for sRGB, and for codes that name nothing."""
    if primaries not in WIDE_PRIMARIES and transfer not in (LINEAR, PQ, HLG):
        return None
    import imagecodecs  # slow, so only when needed

    curve = _light(np.linspace(0, 1, 1024), transfer)
    return imagecodecs.cms_profile(
        "rgb",
        whitepoint=D65,
        primaries=WIDE_PRIMARIES.get(primaries, BT709),
        transferfunction=(curve * 65535).round().astype(np.uint16),
    )


def _from_codes(codes: re.Match[bytes] | None) -> bytes | None:
    return from_cicp(ord(codes[1]), ord(codes[2])) if codes else None


def _light(signal: NDArray[np.float64], transfer: int) -> NDArray[np.float64]:
    """From 0 to 1. The constants are those of sRGB and ITU-R BT.2100."""
    if transfer == LINEAR:
        return signal
    if transfer == PQ:
        root = signal ** (1 / 78.84375)
        ratio = np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)
        nits = 10_000 * ratio ** (1 / 0.1593017578125)
    elif transfer == HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        nits = 1000 * np.where(signal <= 0.5, signal**2 / 3, bright) ** 1.2
    else:
        return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    light = nits / 203  # paper white
    return np.where(light <= KNEE, light, KNEE + (1 - KNEE) * np.tanh((light - KNEE) / (1 - KNEE)))
