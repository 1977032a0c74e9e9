"""Tells by its first bytes whether a file is of a kind that has pages. Decodes nothing."""

from typing import Literal

HEAD_BYTES = 1024 + len("%PDF-")  # PDF readers allow this much junk in front
JPEG_XL = (b"\xff\x0a", b"\0\0\0\x0cJXL ")
JPEG_2000_CODESTREAM = b"\xff\x4f\xff\x51"
_JPEG_2000 = (JPEG_2000_CODESTREAM, b"\0\0\0\x0cjP  ")
_PICTURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"RIFF", b"BM", *JPEG_XL, *_JPEG_2000)
_TIFFS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIF_BRANDS = (b"hei", b"hev", b"mif", b"msf")


def container_of(data: bytes) -> Literal["PDF", "TIFF", "HEIF"] | None:
    """Needs only the first `HEAD_BYTES`."""
    if data.startswith(_PICTURES):  # whatever their metadata says
        return None
    if data.startswith(_TIFFS):
        return "TIFF"
    if data[4:8] == b"ftyp":
        brands = data[8 : min(int.from_bytes(data[:4]), HEAD_BYTES)]
        is_avif = b"avif" in brands or b"avis" in brands
        return "HEIF" if brands.startswith(_HEIF_BRANDS) and not is_avif else None
    return "PDF" if b"%PDF-" in data[:HEAD_BYTES] else None
