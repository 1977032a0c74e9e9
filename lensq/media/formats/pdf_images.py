"""Fails a page that has a damaged image. PDFium draws what it can of one, without an error."""

import math
from typing import Any

import numpy as np
import pypdfium2
import pypdfium2.raw as pdfium
from PIL import Image

from lensq.media.formats import jpeg
from lensq.media.formats.pdf_objects import Placed, overlap

LAST_ROWS = (0, 0, 1, 0.02)  # of the unit square
DEPTHS = (1, 2, 3, 4, 6, 8, 12, 16)  # bits a pixel that PDFium may have widened
LEEWAY = 0.02  # the share of rows that may be missing; one row always may
SPARE_BYTES = 32  # that a writer may leave after the last row


def check_images(page: Any, images: list[Placed], bitmap: Any, drawn: Image.Image) -> None:
    """Call it after drawing: it uses PDFium's cache of decoded images, and moves some."""
    for placed in images:
        if not overlap(placed.box(), page.get_bbox()):
            continue
        image = pypdfium2.PdfObject(placed.handle, page=page, pdf=page.pdf)
        width, height = image.get_px_size()
        if width * height <= 1:  # a spacer, which often has no data
            continue
        codec = (image.get_filters() or ["uncompressed"])[-1]
        if codec in ("DCTDecode", "DCT"):
            is_whole = _is_whole_jpeg(image)
        elif codec in ("CCITTFaxDecode", "CCF"):
            is_whole = _is_whole_fax(image)
        elif codec in ("JPXDecode", "JBIG2Decode"):
            is_whole = _decodes(image)
        else:
            is_whole = _depth(image) > 0 and (
                not _ends_flat(placed, bitmap.get_posconv(page), drawn) or _has_all_rows(image)
            )
        if not is_whole:
            raise ValueError(f"its {width}x{height} image ({codec}) cannot be decoded")


def _depth(image: Any) -> int:
    """Bits a pixel, or 0 if PDFium cannot start to decode."""
    return int(image.get_metadata().bits_per_pixel)


def _is_whole_jpeg(image: Any) -> bool:
    if not _depth(image):
        return False
    data = bytes(image.get_data(decode_simple=True))
    data = data[data.find(jpeg.START) :]
    return jpeg.has_end_marker(data) or not jpeg.lacks_pixels(data)


def _is_whole_fax(image: Any) -> bool:
    from lensq.media.formats import fax

    data = bytes(image.get_data(decode_simple=True))
    return _depth(image) > 0 and fax.may_be_legible(data, *image.get_px_size())


def _decodes(image: Any) -> bool:
    """These codecs give all or nothing. A small drawing usually saves decoding a second time."""
    width, height = (math.ceil(side / 8) for side in image.get_px_size())
    image.set_matrix(pypdfium2.PdfMatrix(width, 0, 0, height, 0, 0))
    small = pdfium.FPDFImageObj_GetRenderedBitmap(image.pdf, image.page, image)
    if small and pypdfium2.PdfBitmap.from_raw(small).to_numpy().any():
        return True
    raw = pdfium.FPDFImageObj_GetBitmap(image)
    pdfium.FPDFBitmap_Destroy(raw)
    return bool(raw)


def _ends_flat(placed: Placed, positions: Any, drawn: Image.Image) -> bool:
    """PDFium gives missing rows one colour. An image that ends otherwise needs no second look."""
    left, bottom, right, top = placed.box(LAST_ROWS)
    xs, ys = zip(positions.to_bitmap(left, top), positions.to_bitmap(right, bottom), strict=True)
    box = max(min(xs), 0), max(min(ys), 0), min(max(xs), drawn.width), min(max(ys), drawn.height)
    if box[0] >= box[2] or box[1] >= box[3]:
        return True
    counts = drawn.crop(box).convert("L").histogram()
    return max(counts) * 2 >= sum(counts)


def _has_all_rows(image: Any) -> bool:
    """PDFium does not tell the stored depth, so the data's size is tried against each one."""
    (width, height), depth = image.get_px_size(), _depth(image)
    size = pdfium.FPDFImageObj_GetImageDataDecoded(image, None, 0)
    *narrower, widest = (
        math.ceil(width * x / 8) for x in [*(x for x in DEPTHS if x < depth), depth]
    )
    needed = height - max(1, height * LEEWAY)
    if size >= needed * widest or any(0 <= size - height * x <= SPARE_BYTES for x in narrower):
        return True
    # A depth is ruled out if the picture goes on below the row where its data would end.
    pixels = image.get_bitmap().to_numpy().reshape(height, -1)
    drawn = 1 + max(np.flatnonzero((pixels != pixels[-1]).any(axis=1)), default=-1)
    row_bytes = max(
        (x for x in [*narrower, widest] if math.ceil(size / x) >= drawn), default=widest
    )
    return bool(size >= needed * row_bytes)
