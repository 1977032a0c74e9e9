"""Gives lines and polygons an appearance. PDFium makes one for other annotations, not for these."""

import ctypes
from collections.abc import Iterator
from typing import Any

import pypdfium2.raw as pdfium

SHAPES = (pdfium.FPDF_ANNOT_LINE, pdfium.FPDF_ANNOT_POLYGON, pdfium.FPDF_ANNOT_POLYLINE)


def annotations_of(page: Any) -> Iterator[Any]:
    for index in range(pdfium.FPDFPage_GetAnnotCount(page)):
        yield (annotation := pdfium.FPDFPage_GetAnnot(page, index))
        pdfium.FPDFPage_CloseAnnot(annotation)


def add_appearances(page: Any) -> None:
    for annotation in annotations_of(page):
        shape = pdfium.FPDFAnnot_GetSubtype(annotation)
        if shape in SHAPES and not pdfium.FPDFAnnot_HasKey(annotation, b"AP"):
            text = ctypes.create_string_buffer(
                f"{_outline(annotation, shape)}\0".encode("utf-16le")
            )
            wide = ctypes.cast(text, pdfium.FPDF_WIDESTRING)
            pdfium.FPDFAnnot_SetAP(annotation, pdfium.FPDF_ANNOT_APPEARANCEMODE_NORMAL, wide)


def _outline(annotation: Any, shape: int) -> str:
    """A content stream."""
    red, green, blue, alpha = (ctypes.c_uint() for _ in range(4))
    pdfium.FPDFAnnot_GetColor(annotation, pdfium.FPDFANNOT_COLORTYPE_Color, red, green, blue, alpha)
    colour = " ".join(f"{part.value / 255:f}" for part in (red, green, blue))
    width = ctypes.c_float(1)
    pdfium.FPDFAnnot_GetBorder(annotation, ctypes.c_float(), ctypes.c_float(), width)
    points = enumerate(_points(annotation, shape))
    path = " ".join(f"{point.x:f} {point.y:f} {'l' if n else 'm'}" for n, point in points)
    stroke = "s" if shape == pdfium.FPDF_ANNOT_POLYGON else "S"
    return f"{colour} RG {width.value:f} w {path} {stroke}"


def _points(annotation: Any, shape: int) -> list[Any]:
    if shape == pdfium.FPDF_ANNOT_LINE:
        ends = [pdfium.FS_POINTF(), pdfium.FS_POINTF()]
        return ends if pdfium.FPDFAnnot_GetLine(annotation, *ends) else []
    points = (pdfium.FS_POINTF * pdfium.FPDFAnnot_GetVertices(annotation, None, 0))()
    pdfium.FPDFAnnot_GetVertices(annotation, points, len(points))
    return list(points)
