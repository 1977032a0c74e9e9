"""Fails a page whose text has no glyphs. PDFium draws such text as nothing, and says nothing."""

import ctypes
from contextlib import closing
from typing import Any

import pypdfium2.raw as pdfium

from lensq.media.formats.pdf_objects import Objects, overlap
from lensq.protocol.errors import JobError

INVISIBLE = (pdfium.FPDF_TEXTRENDERMODE_INVISIBLE, pdfium.FPDF_TEXTRENDERMODE_CLIP)
PICTOGRAPHS = ("dings", "dingbats", "symbol")  # their bullets and ticks are coded as letters


def check_fonts(page: Any, objects: Objects) -> None:
    """Only letters and digits count, and only where a reader could see them."""
    fonts = {_address(font): font for font in map(pdfium.FPDFTextObj_GetFont, objects.texts)}
    substituted = [font for font in fonts.values() if _is_substituted(font)]
    if not substituted:
        return
    with closing(page.get_textpage()) as text:
        letters = {x for x in set(text.get_text_range()) if x.isalnum()}
        missing = {
            (_address(font), ord(letter))
            for font in substituted
            for letter in letters
            if not pdfium.FPDFFont_GetGlyphPath(font, ord(letter), 1)
        }
        if missing and (font := _first_to_show(missing, page, text.raw, objects)):
            message = (
                f"the font {_name(font)} is not in the PDF, and its substitute lacks some of the "
                "letters; embed it, or install it where lensq runs"
            )
            raise JobError("unsupported_image", message)


def _is_substituted(font: Any) -> bool:
    if pdfium.FPDFFont_GetIsEmbedded(font):
        return False
    pdfium.FPDFFont_GetFontData(font, None, 0, size := ctypes.c_size_t())
    is_type_3 = not size.value  # its glyphs are drawings in the PDF
    return not is_type_3 and not any(word in _name(font).lower() for word in PICTOGRAPHS)


def _first_to_show(missing: set[tuple[int, int]], page: Any, text: Any, objects: Objects) -> Any:
    """The font of the first missing letter that is not hidden, as an OCR text layer is."""
    codes = {code for _, code in missing}
    order = {_address(handle): n for n, handle in enumerate(objects.texts)}
    for index in range(pdfium.FPDFText_CountChars(text)):
        if (code := pdfium.FPDFText_GetUnicode(text, index)) not in codes:
            continue
        handle = pdfium.FPDFText_GetTextObject(text, index)
        font = pdfium.FPDFTextObj_GetFont(handle)
        if not font or (_address(font), code) not in missing or not _has_ink(handle):
            continue
        pdfium.FPDFText_GetCharOrigin(text, index, x := ctypes.c_double(), y := ctypes.c_double())
        spot = x.value, y.value, x.value + 1, y.value + 1
        above = (i for i in objects.images if i.texts_below > order[_address(handle)])
        if overlap(spot, page.get_bbox()) and not any(overlap(spot, i.box()) for i in above):
            return font
    return None


def _has_ink(handle: Any) -> bool:
    red, green, blue, alpha = (ctypes.c_uint(255) for _ in range(4))
    pdfium.FPDFPageObj_GetFillColor(handle, red, green, blue, alpha)
    return bool(alpha.value) and pdfium.FPDFTextObj_GetTextRenderMode(handle) not in INVISIBLE


def _name(font: Any) -> str:
    name = ctypes.create_string_buffer(pdfium.FPDFFont_GetBaseFontName(font, None, 0))
    pdfium.FPDFFont_GetBaseFontName(font, name, len(name))
    return name.value.decode(errors="backslashreplace")


def _address(handle: Any) -> int:
    return ctypes.addressof(handle.contents)
