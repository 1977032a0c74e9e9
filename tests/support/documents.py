"""Small documents for tests."""

import io
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image, ImageDraw
from PIL.TiffImagePlugin import AppendingTiffWriter

from lensq.media.images import pictures_of

# The picture in every made file: red and green above, blue and grey below.
QUARTERS = [[(200, 40, 40), (40, 200, 40)], [(40, 40, 200), (128, 128, 128)]]
DRAW_QUARTERS = " ".join(
    f"{r / 255} {g / 255} {b / 255} rg {48 * column} {32 - 32 * row} 48 32 re f"
    for row, colours in enumerate(QUARTERS)
    for column, (r, g, b) in enumerate(colours)
)


def open_image(data):
    [image] = pictures_of(data)
    return image


def distance(data, expected):
    """The largest difference between a sample that lensq sees in a file and the expected one."""
    return np.abs(np.asarray(open_image(data), int) - np.asarray(expected)).max()


def typed_page():
    page = Image.new("1", (864, 300), "white")
    for top in range(20, 280, 26):
        line = f"Item {top} of the invoice comes to {top * 7}.75, which is due in thirty days"
        ImageDraw.Draw(page).text((30, top), line, font_size=24, fill=0)
    return page


def made(name):
    return (Path(__file__).parent / "files" / name).read_bytes()


def stream(content, entries=""):
    return f"<< /Length {len(content)} {entries} >>\nstream\n{content}\nendstream"


def pdf_of(*pages, content=DRAW_QUARTERS, catalog="", objects=()):
    """Each page is its own entries, or None for a lost one. `objects` are numbered from 4."""
    first = 4 + len(objects)
    kids = " ".join(f"{first + n} 0 R" for n in range(len(pages)))
    bodies = [
        f"<< /Type /Catalog /Pages 2 0 R {catalog} >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} /MediaBox [0 0 96 64] >>",
        stream(content),
        *objects,
    ]
    page = "<< /Type /Page /Parent 2 0 R /Contents 3 0 R {} >>"
    bodies += ["null" if entries is None else page.format(entries) for entries in pages]
    text, table = "%PDF-1.7\n", "0000000000 65535 f \n"
    for number, body in enumerate(bodies, 1):
        table += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    size = len(bodies) + 1
    trailer = f"trailer\n<< /Root 1 0 R /Size {size} >>\nstartxref\n{len(text)}\n%%EOF\n"
    return f"{text}xref\n0 {size}\n{table}{trailer}".encode()


def tiff_of(*pages, **options):
    """Each page is an image, or an image and its tags."""
    buffer = io.BytesIO()
    with AppendingTiffWriter(buffer) as writer:
        for page in pages:
            image, tags = page if isinstance(page, tuple) else (page, {})
            image.save(writer, "TIFF", tiffinfo=tags, **options)
            writer.newFrame()
    return buffer.getvalue()


def tiff_from(samples, **options):
    """For the layouts that Pillow cannot write."""
    tifffile.imwrite(buffer := io.BytesIO(), samples, **options)
    return buffer.getvalue()
