"""Decodes one TIFF directory: with Pillow where it is right, or else by strips or by planes."""

from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2 as Tags
from PIL.TiffImagePlugin import TiffImageFile

from lensq.media.document import check_size
from lensq.media.pixels import as_seen, eight_bit, from_samples
from lensq.protocol.errors import JobError

WHITE_IS_ZERO, PALETTE, YCBCR, CIELAB = 0, 3, 6, 8  # photometric interpretations
MODES = {WHITE_IS_ZERO: "L", 1: "L", 2: "RGB", PALETTE: "RGB", 5: "CMYK"}
MODES |= {YCBCR: "YCbCr", CIELAB: "LAB"}
SAMPLE_KINDS = {2: "signed", 3: "floating-point", 5: "complex", 6: "complex"}
PREMULTIPLIED_ALPHA, ALPHA = 1, 2  # kinds of extra sample
FAX_CODINGS, UNCOMPRESSED, JPEG, PLANAR = (2, 3, 4), 1, 7, 2
MAX_CHANNELS = 8


def decode(stream: BinaryIO, tags: Tags) -> Image.Image:
    """`tags` are those of the stream's first directory."""
    _check_samples(tags)
    compression = tags.get(Tag.Compression, UNCOMPRESSED)
    if compression in FAX_CODINGS and Tag.StripByteCounts in tags and Tag.TileWidth not in tags:
        return _as_tagged(_by_strips(stream, tags), tags)
    # Pillow garbles most planar layouts, but not JPEG or compressed YCbCr, which libtiff unpacks.
    is_ycbcr = tags.get(Tag.PhotometricInterpretation) == YCBCR
    libtiff_unpacks = compression == JPEG or (is_ycbcr and compression != UNCOMPRESSED)
    if tags.get(Tag.PlanarConfiguration) != PLANAR or libtiff_unpacks:
        stream.seek(0)
        with suppress(SyntaxError):  # how Pillow says that it does not know the layout
            return as_seen(TiffImageFile(stream))
    return _as_tagged(_by_planes(stream), tags)


def _check_samples(tags: Tags) -> None:
    bits = max(tags.get(Tag.BitsPerSample, [1]))
    kind = SAMPLE_KINDS.get(max(tags.get(Tag.SampleFormat, [1])))
    if kind or bits > 16:
        samples = f"{bits}-bit {kind or 'integer'} samples"
        raise _unsupported(f"{samples}, which fix no white")
    if (channels := tags.get(Tag.SamplesPerPixel, 1)) > MAX_CHANNELS:
        raise _unsupported(f"{channels} channels")
    check_size(tags.get(Tag.TileWidth, 1), tags.get(Tag.TileLength, 1))


def _unsupported(what: str) -> JobError:
    return JobError("unsupported_image", f"the TIFF has {what}; save it as 8-bit or 16-bit RGB")


def _as_tagged(image: Image.Image, tags: Tags) -> Image.Image:
    image.getexif()[Tag.Orientation] = tags.get(Tag.Orientation, 1)
    return as_seen(image, tags.get(Tag.InterColorProfile))


def _by_strips(stream: BinaryIO, tags: Tags) -> Image.Image:
    from lensq.media.formats import fax

    width, height = tags[Tag.ImageWidth], tags[Tag.ImageLength]
    coding = fax.Coding(
        tags[Tag.Compression], tags.get(Tag.T4Options, 0), tags.get(Tag.FillOrder, 1)
    )
    ink, sound = np.zeros((height, width), bool), 0
    rows = tags.get(Tag.RowsPerStrip) or height
    strips = range(0, height, rows), tags[Tag.StripOffsets], tags[Tag.StripByteCounts]
    for top, start, size in zip(*strips, strict=False):
        stream.seek(start)
        lines = min(rows, height - top)
        ink[top : top + lines], spoiled = fax.decode(stream.read(size), width, lines, coding)
        sound += lines - spoiled
    if not fax.is_legible(height - sound, height):
        raise ValueError(f"{height - sound:,} of its {height:,} lines are spoiled")
    return Image.fromarray(ink if tags.get(Tag.PhotometricInterpretation) else ~ink)


def _by_planes(stream: BinaryIO) -> Image.Image:
    import tifffile  # slow, so only when needed

    stream.seek(0)
    with tifffile.TiffFile(stream) as tiff:
        page = tiff.pages.first
        _check_layout(page, page.compression in tifffile.TIFF.DECOMPRESSORS)
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [planes, height, width, samples]
    samples = np.moveaxis(planes, 0, 2).reshape(page.imagelength, page.imagewidth, -1)
    return _picture(page, samples)


def _check_layout(page: Any, has_codec: bool) -> None:
    if not has_codec:
        raise _unsupported(f"compression {getattr(page.compression, 'name', page.compression)}")
    if page.photometric not in MODES:
        raise _unsupported(f"colour space {getattr(page.photometric, 'name', page.photometric)}")
    if page.imagedepth > 1:
        raise _unsupported("a three-dimensional image")
    if page.is_subsampled and page.compression != JPEG:
        raise _unsupported("subsampled YCbCr planes")


def _picture(page: Any, samples: Any) -> Image.Image:
    mode, bits, extras = MODES[page.photometric], page.bitspersample, page.extrasamples
    first_extra = samples.shape[2] - len(extras)
    kinds = [kind for kind in extras if kind in (PREMULTIPLIED_ALPHA, ALPHA)]
    alpha = samples[..., first_extra + extras.index(kinds[0])] if kinds else None
    if page.photometric == WHITE_IS_ZERO:
        samples = 2**bits - 1 - samples[..., :1].astype(np.uint16)
    elif page.photometric == PALETTE:
        samples = (page.colormap.T >> 8).astype(np.uint8)[samples[..., 0].astype(np.uint16)]
        alpha, bits = None if alpha is None else eight_bit(alpha, bits), 8
    elif page.photometric == YCBCR and page.compression == JPEG:
        mode = "RGB"  # the JPEG decoder has converted it
    return from_samples(samples, bits, mode, alpha, kinds[:1] == [PREMULTIPLIED_ALPHA])
