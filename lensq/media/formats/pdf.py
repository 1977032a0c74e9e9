"""A PDF's pages, drawn as a viewer draws them. PDFium allows only one thread in a process."""

import io
import math
import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import pypdfium2
import pypdfium2.raw as pdfium
from PIL import Image

from lensq.media.document import MAX_SIDE, Document, ImageBytes, opened
from lensq.media.formats.pdf_annotations import add_appearances
from lensq.media.formats.pdf_fonts import MissingGlyphsError, check_fonts
from lensq.media.formats.pdf_images import check_images
from lensq.media.formats.pdf_objects import objects_of
from lensq.media.formats.pdf_system_fonts import substituting
from lensq.protocol.errors import JobError

DPI = 200  # six-point print is then 17 pixels high
LEAST_LONG_SIDE = 1024
MOST_PIXELS = 12_000_000
LOCKS = {
    pdfium.FPDF_ERR_PASSWORD: "the PDF needs a password; save a copy without one",
    pdfium.FPDF_ERR_SECURITY: "the PDF is locked by a certificate or DRM; save an unlocked copy",
}
END = b"%%EOF"
OBJECT = re.compile(rb"obj(?:(?<=\d\sobj)|(?<=endobj))\b")  # re skips quickly to a leading word

_features: set[int] = set()  # that PDFium has met and cannot show, since the last file was opened
_handler = pypdfium2.PdfUnspHandler()
_handler.setup(add_default=False)
_handler.handlers[__name__] = _features.add


@contextmanager
def pages(file: ImageBytes) -> Iterator[Document]:
    file, ends = _without_padding(file)
    _features.clear()
    with closing(_load(file)) as document:
        if not pdfium.FPDF_DocumentHasValidCrossReferenceTable(document) and not ends:
            raise ValueError("it is cut short, so pages may be missing")
        if document.get_formtype() == pdfium.FORMTYPE_XFA_FULL:
            message = "the PDF is a dynamic XFA form, which has no fixed pages; print it to a PDF"
            raise JobError("unsupported_image", message)
        if pdfium.FPDF_UNSP_DOC_PORTABLECOLLECTION in _features and document.count_attachments():
            message = "the PDF is a portfolio, whose pages are only a cover; extract its documents"
            raise JobError("unsupported_image", message)
        _init_forms(document)
        yield Document(len(document), lambda index: _read(file, document, index))


def _read(file: ImageBytes, document: Any, index: int) -> Image.Image:
    try:
        return _draw(document, index, is_retry=False)
    except MissingGlyphsError as error:
        # PDFium chooses a font's substitute once for each document that it opens.
        with substituting(error.wanted), closing(_load(file)) as reopened:
            _init_forms(reopened)
            return _draw(reopened, index, is_retry=True)


def _without_padding(file: ImageBytes) -> tuple[ImageBytes, bool]:
    """The file up to its end marker, and whether it has one after its last object."""
    with opened(file) as stream:
        stream.seek(max(0, stream.seek(0, io.SEEK_END) - 1024))
        if _end_of(stream.read()):
            return file, True
        stream.seek(0)
        data = stream.read()
    return (data[:end], True) if (end := _end_of(data)) else (file, False)


def _end_of(data: bytes) -> int | None:
    marker = data.rfind(END)
    return None if marker < 0 or OBJECT.search(data, marker) else marker + len(END)


def _init_forms(document: Any) -> None:
    """`init_forms` skips a file with no /AcroForm, yet pages copied from a form keep its fields."""
    config = pdfium.FPDF_FORMFILLINFO(version=2)
    handle = pdfium.FPDFDOC_InitFormFillEnvironment(document, config)
    document.formenv = pypdfium2.PdfFormEnv(handle, config)
    pdfium.FPDF_RemoveFormFieldHighlight(handle)


def _load(file: ImageBytes) -> Any:
    """`PdfDocument` would resolve the path, and a link in /proc may lead to no name."""
    if isinstance(file, bytes):
        handle = pdfium.FPDF_LoadMemDocument64(file, len(file), None)
    else:
        handle = pdfium.FPDF_LoadDocument(os.fsencode(file) + b"\0", None)
    if handle:
        return pypdfium2.PdfDocument(handle)
    if lock := LOCKS.get(pdfium.FPDF_GetLastError()):
        raise JobError("unsupported_image", lock)
    raise ValueError("it is cut short, or its structure is broken")


def _draw(document: Any, index: int, is_retry: bool) -> Image.Image:
    with closing(document[index]) as page:
        width, height = page.get_size()  # in points, cropped and rotated
        scale = min(
            max(DPI / 72, LEAST_LONG_SIDE / max(width, height)),
            math.sqrt(MOST_PIXELS / (width * height)),
            MAX_SIDE / max(width, height),
        )
        scale *= 1 - 1e-9  # sizes are rounded up, and 1700.0000001 must not become 1701
        add_appearances(page)
        objects = objects_of(page)
        check_fonts(page, objects, is_retry)
        with closing(page.render(scale=scale, rev_byteorder=True)) as bitmap:
            image: Image.Image = bitmap.to_pil()  # RGB, which Pillow copies
            check_images(page, objects.images, bitmap, image)
            return image
