"""Walks what a PDF page draws. It calls PDFium directly, since a page can hold 100,000 objects."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pypdfium2.raw as pdfium
from pypdfium2 import PdfMatrix

Box = tuple[float, float, float, float]  # left, bottom, right, top


@dataclass(frozen=True)
class Placed:
    """An image on the page."""

    handle: Any
    matrix: Any  # from the unit square to the page
    texts_below: int  # how many text objects are drawn before it

    def box(self, part: Box = (0, 0, 1, 1)) -> Box:
        box: Box = self.matrix.on_rect(*part)
        return box


@dataclass
class Objects:
    """In the order of drawing, with those inside form XObjects."""

    texts: list[Any] = field(default_factory=list)
    images: list[Placed] = field(default_factory=list)


def objects_of(page: Any) -> Objects:
    found, raw = Objects(), page.raw
    count = pdfium.FPDFPage_CountObjects(raw)
    _collect((pdfium.FPDFPage_GetObject(raw, n) for n in range(count)), PdfMatrix(), found)
    return found


def _collect(handles: Iterator[Any], to_page: Any, found: Objects) -> None:
    for handle in handles:
        kind = pdfium.FPDFPageObj_GetType(handle)
        if kind == pdfium.FPDF_PAGEOBJ_TEXT:
            found.texts.append(handle)
        elif kind == pdfium.FPDF_PAGEOBJ_IMAGE:
            found.images.append(Placed(handle, _matrix(handle).multiply(to_page), len(found.texts)))
        elif kind == pdfium.FPDF_PAGEOBJ_FORM:
            _collect(_inside(handle), _matrix(handle).multiply(to_page), found)


def _inside(form: Any) -> Iterator[Any]:
    count = pdfium.FPDFFormObj_CountObjects(form)
    return (pdfium.FPDFFormObj_GetObject(form, n) for n in range(count))


def _matrix(handle: Any) -> Any:
    pdfium.FPDFPageObj_GetMatrix(handle, raw := pdfium.FS_MATRIX())
    return PdfMatrix.from_raw(raw)


def overlap(one: Box, other: Box) -> bool:
    return one[0] < other[2] and other[0] < one[2] and one[1] < other[3] and other[1] < one[3]
