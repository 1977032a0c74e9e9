"""Offers PDFium an installed font that has given characters. By itself, PDFium goes by names."""

import ctypes
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import pypdfium2
import pypdfium2.raw as pdfium
from PIL import ImageFont

FOLDERS = ("/usr/share/fonts", "/usr/local/share/fonts")  # where PDFium looks too
EM = 64  # pixels
MAC_PLATFORM, CUSTOM_PLATFORM = 1, 4  # in a TrueType `cmap` table
# A PDF fixes the width of each letter, so fonts that are as narrow as Arial and Times come first.
SANS = ("liberationsans", "dejavusanscondensed", "notosans", "dejavusans")
SERIF = ("liberationserif", "dejavuserifcondensed", "notoserif", "dejavuserif")
MONO = ("liberationmono", "dejavusansmono", "notosansmono")

Characters = dict[str, set[str]]  # by the name of the font that draws them


def open_face(file: Path | BinaryIO) -> ImageFont.FreeTypeFont:
    return ImageFont.FreeTypeFont(file, EM, layout_engine=ImageFont.Layout.BASIC)


def has_glyph(face: ImageFont.FreeTypeFont, character: str) -> bool:
    """FreeType draws every character that a font lacks as it draws the unassigned U+10FFFF."""
    return bytes(face.getmask(character)) != bytes(face.getmask("\U0010ffff"))


@dataclass(frozen=True)
class _FontFile:
    path: Path
    family: str
    is_bold: bool
    is_italic: bool


@cache
def _installed(folders: tuple[str, ...]) -> list[_FontFile]:
    found = []
    for path in sorted(x for folder in folders for x in Path(folder).rglob("*.[oOtT][tT][fFcC]")):
        with suppress(OSError):  # a damaged font, or one that has only bitmaps
            name = " ".join(map(str, open_face(path).getname())).lower()
            family = re.sub(r" |regular|book|bold|italic|oblique", "", name)
            found.append(_FontFile(path, family, "bold" in name, bool(re.search("ital|obl", name))))
    return found


def _family_of(name: str) -> str:
    """The part of a font's name that PDFium keeps when it asks for a substitute."""
    name = name.rpartition("+")[2].replace(" ", "").lower()
    if re.search("narrow|condensed", name):
        return "narrow"
    standard = re.match("helvetica|times|courier", name := re.sub("^arial", "helvetica", name))
    return standard[0] if standard else re.split("[,-]", name)[0]


class _SystemFonts(pypdfium2.PdfSysfontBase):  # type: ignore[misc]
    """PDFium's callbacks. Our handles count from 1, and PDFium's own are addresses."""

    def __init__(self) -> None:
        super().__init__()
        self.wanted: Characters = {}
        self._paths: dict[int, Path] = {}

    def MapFont(
        self, _: Any, weight: int, italic: int, charset: int, pitch: int, face: Any, exact: Any
    ) -> Any:
        family = _family_of(ctypes.string_at(face).decode(errors="backslashreplace"))
        names = [x for x in self.wanted if family and _family_of(x).startswith(family)]
        if characters := {x for name in names for x in self.wanted[name]}:
            for file in _best_first(family, weight > 500, bool(italic), pitch):
                opened = open_face(file.path)
                if all(has_glyph(opened, x) for x in characters):
                    self._paths[handle := _installed(FOLDERS).index(file) + 1] = file.path
                    return handle
        return super().MapFont(_, weight, italic, charset, pitch, face, exact)

    def GetFontData(self, _: Any, handle: int, table: int, buffer: Any, size: int) -> Any:
        if (path := self._paths.get(handle)) is None:
            return super().GetFontData(_, handle, table, buffer, size)
        # Table 0 is the whole file. Given no other, PDFium takes a collection's first font.
        return 0 if table else _copy(_without_mac_roman(path), buffer, size)

    def GetFaceName(self, _: Any, handle: int, buffer: Any, size: int) -> Any:
        if (path := self._paths.get(handle)) is None:
            return super().GetFaceName(_, handle, buffer, size)
        return _copy(bytes(path) + b"\0", buffer, size)

    def GetFontCharset(self, _: Any, handle: int) -> Any:
        return 0 if handle in self._paths else super().GetFontCharset(_, handle)

    def DeleteFont(self, _: Any, handle: int) -> None:
        if handle not in self._paths:
            super().DeleteFont(_, handle)


def _best_first(family: str, is_bold: bool, is_italic: bool, pitch: int) -> list[_FontFile]:
    alike: tuple[str, ...] = SERIF if pitch & pdfium.FXFONT_FF_ROMAN or family == "times" else ()
    order = [family, *(MONO if pitch & pdfium.FXFONT_FF_FIXEDPITCH else alike), *SANS]

    def rank(file: _FontFile) -> tuple[int, int, bool, bool]:
        position = order.index(file.family) if file.family in order else len(order)
        # Of the others, the shortest name is a family's normal width and weight.
        return position, len(file.family), file.is_bold != is_bold, file.is_italic != is_italic

    return sorted(_installed(FOLDERS), key=rank)


def _without_mac_roman(path: Path) -> bytes:
    """The font with its Mac Roman `cmap` disabled. PDFium may prefer that to the PDF's encoding."""
    data = bytearray(path.read_bytes())
    [start] = struct.unpack_from(">I", data, 12) if data.startswith(b"ttcf") else [0]
    [cmap] = struct.unpack_from(">I", data, data.index(b"cmap", start) + 8)
    [count] = struct.unpack_from(">H", data, cmap + 2)
    for record in range(cmap + 4, cmap + 4 + 8 * count, 8):
        if struct.unpack_from(">H", data, record) == (MAC_PLATFORM,):
            struct.pack_into(">H", data, record, CUSTOM_PLATFORM)
    return bytes(data)


def _copy(data: bytes, buffer: Any, size: int) -> int:
    if size >= len(data):
        ctypes.memmove(buffer, data, len(data))
    return len(data)


_system_fonts = _SystemFonts()
_system_fonts.setup()


@contextmanager
def substituting(wanted: Characters) -> Iterator[None]:
    """In a document opened in this block, each named font gets a substitute with its characters."""
    _system_fonts.wanted = wanted
    try:
        yield
    finally:
        _system_fonts.wanted = {}
