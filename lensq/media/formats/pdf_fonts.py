"""Finds the text on a page that has no glyphs. PDFium leaves such text out without an error."""

import ctypes
import io
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from typing import Any

import pypdfium2.raw as pdfium
from PIL import ImageFont

from lensq.media.formats.pdf_annotations import annotations_of
from lensq.media.formats.pdf_objects import Objects, overlap
from lensq.media.formats.pdf_system_fonts import EM, Characters, has_glyph, open_face
from lensq.protocol.errors import JobError

INVISIBLE = (pdfium.FPDF_TEXTRENDERMODE_INVISIBLE, pdfium.FPDF_TEXTRENDERMODE_CLIP)
PICTOGRAPHS = ("dings", "dingbats", "symbol")  # their bullets and ticks are coded as letters
FIELDS_WITH_TEXT = (pdfium.FPDF_FORMFIELD_TEXTFIELD, pdfium.FPDF_FORMFIELD_COMBOBOX)
HIDDEN = pdfium.FPDF_ANNOT_FLAG_HIDDEN | pdfium.FPDF_ANNOT_FLAG_NOVIEW
HEIGHT_LEEWAY = 0.06  # of an em


class MissingGlyphsError(JobError):
    """`wanted` has all the characters that the failing fonts must draw on the page."""

    def __init__(self, cause: str, character: str, wanted: Characters) -> None:
        self.wanted = wanted
        advice = "embed the font, or install one that has all of the text's characters"
        super().__init__("unsupported_image", f"{cause} U+{ord(character):04X}; {advice}")


class _Font:
    def __init__(self, handle: Any, is_retry: bool) -> None:
        self._handle, self._is_retry = handle, is_retry
        name = ctypes.create_string_buffer(pdfium.FPDFFont_GetBaseFontName(handle, None, 0))
        pdfium.FPDFFont_GetBaseFontName(handle, name, len(name))
        self.name = name.value.decode(errors="backslashreplace")
        pdfium.FPDFFont_GetFontData(handle, None, 0, size := ctypes.c_size_t())
        self._size = size.value  # 0 for Type 3, whose glyphs are drawings in the PDF
        is_own = pdfium.FPDFFont_GetIsEmbedded(handle) or not self._size
        self.is_substituted = not (is_own or any(x in self.name.lower() for x in PICTOGRAPHS))

    def draws(self, character: str) -> bool:
        if not (path := pdfium.FPDFFont_GetGlyphPath(self._handle, ord(character), 1)):
            return False
        if (character.isascii() and not self._is_retry) or not (face := self._installed_face):
            return True
        if self._is_retry and character.isalnum() and not _is_as_high(path, face, character):
            return False  # the PDF picks glyphs by their numbers in the font that it left out
        return has_glyph(face, character)  # an installed font has a box for all that it lacks

    @cached_property
    def _installed_face(self) -> ImageFont.FreeTypeFont | None:
        """None for the fonts that are built into PDFium, which are not TrueType or OpenType."""
        data = (ctypes.c_uint8 * self._size)()
        pdfium.FPDFFont_GetFontData(self._handle, data, self._size, ctypes.c_size_t())
        is_installed = self.is_substituted and bytes(data[:4]) in (b"\0\1\0\0", b"OTTO", b"ttcf")
        return open_face(io.BytesIO(data)) if is_installed else None


def check_fonts(page: Any, objects: Objects, is_retry: bool) -> None:
    """Raises `MissingGlyphsError` if a character that a reader should see would be blank."""
    faults = [*_in_text(page, objects, is_retry), *_in_fields(page, is_retry)]
    for fault in faults[1:]:
        for name, characters in fault.wanted.items():
            faults[0].wanted.setdefault(name, set()).update(characters)
    if faults:
        raise faults[0]


def _in_text(page: Any, objects: Objects, is_retry: bool) -> Iterator[MissingGlyphsError]:
    fonts = {
        x: font for x, font in _fonts_of(objects.texts, is_retry).items() if font.is_substituted
    }
    if not fonts:
        return
    with closing(_text_page(page, objects.texts)) as text:
        on_page = _inked(text.get_text_range())
        lacking = {font: {x for x in on_page if not font.draws(x)} for font in fonts.values()}
        if not any(lacking.values()):
            return
        shown = defaultdict[_Font, set[str]](set)
        for address, character in _visible(page, text.raw, objects, set(fonts)):
            shown[fonts[address]].add(character)
    wanted: Characters = {}
    for font, characters in shown.items():
        wanted.setdefault(font.name, set()).update(characters & on_page)
    for font, characters in shown.items():
        if missing := characters & lacking[font]:
            cause = f"the font {font.name} is not in the PDF, and its substitute lacks"
            yield MissingGlyphsError(cause, min(missing), {font.name: wanted[font.name]})


def _text_page(page: Any, texts: list[Any]) -> Any:
    """The characters of the page's glyphs, including blank ones and ignoring any /ActualText."""
    left, bottom, right, top = (ctypes.c_float() for _ in range(4))
    blank = []
    for handle in texts:
        for index in range(pdfium.FPDFPageObj_CountMarks(handle)):
            mark = pdfium.FPDFPageObj_GetMark(handle, index)
            pdfium.FPDFPageObjMark_RemoveParam(handle, mark, b"ActualText")
        pdfium.FPDFPageObj_GetBounds(handle, left, bottom, right, top)
        if left.value == right.value:  # PDFium skips text with no width, so a stroke gives it some
            blank.append((handle, pdfium.FPDFTextObj_GetTextRenderMode(handle)))
            pdfium.FPDFTextObj_SetTextRenderMode(handle, pdfium.FPDF_TEXTRENDERMODE_STROKE)
            pdfium.FPDFPageObj_Transform(handle, 1, 0, 0, 1, 0, 0)  # measures it again
    text = page.get_textpage()
    for handle, mode in blank:
        pdfium.FPDFTextObj_SetTextRenderMode(handle, mode)
    return text


def _visible(page: Any, text: Any, objects: Objects, fonts: set[int]) -> Iterator[tuple[int, str]]:
    """Each character in `fonts`, with its font, unless it is hidden as an OCR text layer is."""
    order = {
        _address(handle): (position, font)
        for position, handle in enumerate(objects.texts)
        if (font := _address(pdfium.FPDFTextObj_GetFont(handle))) in fonts and _has_ink(handle)
    }
    seen, page_box = set[tuple[int, str]](), page.get_bbox()
    for index in range(pdfium.FPDFText_CountChars(text)):
        handle = pdfium.FPDFText_GetTextObject(text, index)
        if not handle or _address(handle) not in order:
            continue
        position, font = order[_address(handle)]
        if (found := (font, chr(pdfium.FPDFText_GetUnicode(text, index)))) in seen:
            continue
        pdfium.FPDFText_GetCharOrigin(text, index, x := ctypes.c_double(), y := ctypes.c_double())
        spot = x.value, y.value, x.value + 1, y.value + 1
        above = (image for image in objects.images if image.texts_below > position)
        if overlap(spot, page_box) and not any(overlap(spot, image.box()) for image in above):
            seen.add(found)
            yield found


def _in_fields(page: Any, is_retry: bool) -> Iterator[MissingGlyphsError]:
    """Compares each value with the fonts of its appearance, from which PDFium drops characters."""
    form = page.formenv
    for field in annotations_of(page):
        if (
            pdfium.FPDFAnnot_GetFormFieldType(form, field) not in FIELDS_WITH_TEXT
            or pdfium.FPDFAnnot_GetFlags(field) & HIDDEN
            or pdfium.FPDFAnnot_GetFormFieldFlags(form, field) & pdfium.FPDF_FORMFLAG_TEXT_PASSWORD
            or not pdfium.FPDFAnnot_GetRect(field, box := pdfium.FS_RECTF())
            or not overlap((box.left, box.bottom, box.right, box.top), page.get_bbox())
        ):
            continue
        value = _inked(_wide_text(pdfium.FPDFAnnot_GetFormFieldValue, form, field))
        if not (doubtful := [x for x in value if not x.isascii()]):
            continue
        count = pdfium.FPDFAnnot_GetObjectCount(field)
        parts = [pdfium.FPDFAnnot_GetObject(field, n) for n in range(count)]
        fonts = _fonts_of(parts, is_retry).values()
        wanted = {font.name: set(value) for font in fonts if font.is_substituted}
        appearance = _wide_text(pdfium.FPDFAnnot_GetAP, field, 0)
        # Otherwise the value is in an embedded font, or is stored as a picture.
        is_at_risk = wanted if fonts else "BT" in appearance.split()
        if is_at_risk and (missing := [x for x in doubtful if not any(f.draws(x) for f in fonts)]):
            name = _wide_text(pdfium.FPDFAnnot_GetFormFieldName, form, field)
            yield MissingGlyphsError(f"the font of the field {name!r} lacks", min(missing), wanted)


def _fonts_of(objects: list[Any], is_retry: bool) -> dict[int, _Font]:
    handles = {_address(x): x for x in map(pdfium.FPDFTextObj_GetFont, objects) if x}
    return {address: _Font(handle, is_retry) for address, handle in handles.items()}


def _inked(text: str) -> set[str]:
    """Its letters, digits, punctuation and symbols."""
    return {x for x in set(text) if unicodedata.category(x)[0] in "LNPS"}


def _has_ink(handle: Any) -> bool:
    red, green, blue, alpha = (ctypes.c_uint(255) for _ in range(4))
    pdfium.FPDFPageObj_GetFillColor(handle, red, green, blue, alpha)
    return bool(alpha.value) and pdfium.FPDFTextObj_GetTextRenderMode(handle) not in INVISIBLE


def _is_as_high(path: Any, face: ImageFont.FreeTypeFont, character: str) -> bool:
    """Whether a glyph reaches as far above and below the baseline as the character should."""
    heights, x, y = [0.0], ctypes.c_float(), ctypes.c_float()
    for index in range(pdfium.FPDFGlyphPath_CountGlyphSegments(path)):
        pdfium.FPDFPathSegment_GetPoint(pdfium.FPDFGlyphPath_GetGlyphPathSegment(path, index), x, y)
        heights.append(y.value)
    _, top, _, bottom = face.getbbox(character, anchor="ls")  # downwards from the baseline
    return max(abs(max(heights) + top / EM), abs(min(heights) + bottom / EM)) < HEIGHT_LEEWAY


def _wide_text(getter: Any, *arguments: Any) -> str:
    buffer = (pdfium.FPDF_WCHAR * (getter(*arguments, None, 0) // 2))()
    getter(*arguments, buffer, 2 * len(buffer))
    return bytes(buffer)[:-2].decode("utf-16le", errors="ignore")


def _address(handle: Any) -> int:
    return ctypes.addressof(handle.contents)
