import io
import itertools
import random
import struct
import zlib
from functools import partial

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from lensq.media import document as common
from lensq.media.formats import pdf
from lensq.media.formats.plain import PILLOW_FORMATS
from lensq.media.images import pictures_of
from lensq.protocol.errors import JobError
from tests.support.documents import distance, made, open_image, pdf_of, tiff_from, tiff_of
from tests.support.samples import Picture, encoded

PICTURE = Picture(24, 16).image()
PIXELS = np.asarray(PICTURE)
GREY = np.asarray(PICTURE.convert("L"))
# How the stored pixels must be turned for each EXIF orientation.
UPRIGHT = [PIXELS, PIXELS[:, ::-1], PIXELS[::-1, ::-1], PIXELS[::-1], PIXELS.swapaxes(0, 1)]
UPRIGHT += [np.rot90(PIXELS, -1), np.rot90(PIXELS, -1)[::-1], np.rot90(PIXELS)]


def pixels(image, kind="PNG", **options):
    return np.asarray(open_image(encoded(image, kind, **options)))


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF", "JPEG", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_upright(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    best = {} if kind == "TIFF" else {"quality": 100, "lossless": True}
    seen = pixels(PICTURE, kind, exif=exif, **best).astype(int)
    assert np.abs(seen - UPRIGHT[orientation - 1]).mean() <= (9 if kind in ("JPEG", "AVIF") else 0)


def test_a_photo_whose_exif_is_odd_is_still_turned():
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0"
    exif += b"\x12\x01\x03\0\x01\0\0\0\x06\0\0\0"  # orientation 6
    exif += b"\x1a\x01\x02\0\x03\0\0\0ab\0\0" + b"\0" * 4  # a resolution given as text
    assert np.array_equal(pixels(PICTURE, exif=exif), UPRIGHT[5])


def test_a_photo_whose_exif_is_garbage_is_read_as_stored():
    assert np.array_equal(pixels(PICTURE, exif=b"Exif\0\0garbage!"), PIXELS)


def test_a_sixteen_bit_scan_where_zero_is_white_is_not_a_negative():
    tiff = encoded(Image.new("I;16", (2, 2), 0), "TIFF")
    black_is_zero = b"\x06\x01\x03\0\x01\0\0\0\x01"
    assert (
        np.asarray(open_image(tiff.replace(black_is_zero, black_is_zero[:-1] + b"\0"))) == 255
    ).all()


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_what_is_transparent_is_white_whatever_lies_under_it(mode):
    image = PICTURE.convert(mode)
    image.putalpha(0)
    assert (pixels(image) == 255).all()


def test_a_transparent_palette_entry_or_key_colour_is_white():
    assert (pixels(Image.new("P", (2, 2), 0), transparency=0) == 255).all()
    assert (pixels(Image.new("RGB", (2, 2)), transparency=(0, 0, 0)) == 255).all()
    assert (pixels(Image.new("I;16", (2, 2), 700), transparency=700) == 255).all()


@pytest.mark.parametrize(("kind", "order"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2")])
def test_sixteen_bits_are_scaled_and_not_clipped(kind, order):
    deep = Image.fromarray((GREY.astype(np.uint16) * 257).astype(order))
    assert np.array_equal(pixels(deep, kind), np.dstack([GREY] * 3))


@pytest.mark.parametrize(
    ("mode", "kind"), [("L", "BMP"), ("1", "TIFF"), ("P", "GIF"), ("CMYK", "TIFF")]
)
def test_other_modes_become_rgb(mode, kind):
    image = PICTURE.convert(mode)
    assert np.array_equal(pixels(image, kind), image.convert("RGB"))


@pytest.mark.parametrize("kind", ["PNG", "GIF", "WEBP", "AVIF", "MPO"])
def test_an_animation_or_a_phones_jpeg_with_extras_means_its_first_frame(kind):
    later = [Image.new("RGB", PICTURE.size)]
    seen = pixels(PICTURE, kind, save_all=True, append_images=later, quality=100).astype(int)
    assert np.abs(seen - PIXELS).mean() <= (0 if kind == "PNG" else 9)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_an_ordinary_picture_keeps_pillows_pixels_whatever_its_metadata(kind):
    extras = {"icc_profile": cyan_prints_black(), "dpi": (204, 98), "comment": "%PDF-1.7"}
    data = encoded(PICTURE, kind, **extras)
    assert np.array_equal(open_image(data), Image.open(io.BytesIO(data)))


def cyan_prints_black():
    """An ICC profile of a press on which cyan ink is black, and the other inks leave no mark."""
    ramp, unit = bytes(range(256)), struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16))
    lab = b"".join(
        bytes([255 - 255 * c, 128, 128]) for c, *_ in itertools.product((0, 1), repeat=4)
    )
    table = b"mft1\0\0\0\0\4\3\2\0" + unit + ramp * 4 + lab + ramp * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 0x2100000, b"prtrCMYKLab ", b"acsp")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_inks_are_shown_by_their_profile_unless_it_is_damaged(kind):
    cyan, profile = Image.new("CMYK", (8, 8), (255, 0, 0, 0)), cyan_prints_black()
    assert pixels(cyan, kind, icc_profile=profile).max() <= 2
    assert (pixels(cyan, kind, icc_profile=profile[:99]) == (0, 255, 255)).all()


@pytest.mark.parametrize(
    ("across", "down", "orientation", "size"),
    [
        (204, 98, 1, (24, 33)),
        (204, 98, 6, (33, 24)),
        (100, 200, 1, (48, 16)),
        (300, 299, 1, (24, 16)),
        (300, 1, 1, (24, 16)),
        (300, 0, 1, (24, 16)),
    ],
)
def test_a_fax_is_stretched_to_the_shape_of_its_paper(across, down, orientation, size):
    assert open_image(tiff_of((PICTURE, {282: across, 283: down, 274: orientation}))).size == size


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"just text", "not an image"),
        (b"%PDF-1.7", "PDF is damaged"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIF is damaged"),
        (encoded(Picture(200, 200).image(), "JPEG")[:-75], "damaged.*truncated"),
        (tiff_of((PICTURE, {254: 1, 330: 8})), "camera's raw"),
        (encoded(PICTURE.convert("F"), "TIFF"), "32-bit"),
        (encoded(Image.new("1", (70_000, 1)), "PNG"), "70000x1.*65,535"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_cannot_be_read_is_refused_with_its_cause(data, cause):
    with pytest.raises(JobError, match=cause):
        open_image(data)


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (b'<?xml version="1.0"?>\n<!-- drawn -->\n<svg xmlns="x"/>', "an SVG drawing"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE HTML><title>404</title>", "an HTML page"),
        (b"<html><body><svg/></body></html>", "an HTML page"),
        (b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>', "an XML document"),
        (b'{"error": "expired"}', "a JSON document"),
        (b"8BPS\0\1" + bytes(20), r"a Photoshop document \(PSD\)"),
        (b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom", "an MP4 video"),
        (b"\0\0\0\x14ftypqt  \0\0\0\0qt  ", "a QuickTime video"),
        (b"\x1aE\xdf\xa3\x9fB\x82\x84webm", "a WebM video"),
        (b"RIFF\0\0\0\0AVI LIST", "an AVI video"),
        (b"PK\3\4" + bytes(26) + b"[Content_Types].xml", "an Office document"),
        (b"PK\3\4" + bytes(26) + b"a.jpg", "a ZIP archive"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_another_kind_of_file_is_refused_by_its_name(data, name):
    with pytest.raises(JobError, match=f"^the file is {name}; lensq reads JPEG") as refusal:
        open_image(data)
    assert refusal.value.code == "unsupported_image"


EXTREMES = PIXELS.copy()
EXTREMES[0, :2] = [[0], [255]]


def in_bits(samples, bits):
    return (samples / 255 * (2**bits - 1)).round().astype(np.uint16 if bits > 8 else np.uint8)


def jpeg_2000(samples, bits, **options):
    return imagecodecs.jpeg2k_encode(samples, bitspersample=bits, reversible=True, **options)


def jpeg_xl(samples, bits):
    transfer = "LINEAR" if bits > 8 else "SRGB"
    return imagecodecs.jpegxl_encode(samples, bitspersample=bits, lossless=True, transfer=transfer)


def pnm(samples, bits):
    header = f"P{samples.ndim + 3}\n# a scan\n24 16\n{2**bits - 1}\n"
    return header.encode() + samples.astype(samples.dtype.newbyteorder(">")).tobytes()


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
@pytest.mark.parametrize("write", [jpeg_2000, partial(jpeg_2000, codecformat="j2k"), pnm])
def test_jpeg_2000_and_pnm_are_read_at_any_depth(write, bits):
    assert distance(write(in_bits(EXTREMES, bits), bits), EXTREMES) <= 1
    assert distance(write(in_bits(EXTREMES[..., 0], bits), bits), EXTREMES[..., [0, 0, 0]]) <= 1


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
@pytest.mark.parametrize("channels", [[0, 1, 2], [0]])
def test_jpeg_xl_is_read_at_any_depth(bits, channels):
    expected = np.maximum(EXTREMES[..., channels], 64)
    light = 255 * ((expected / 255 + 0.055) / 1.055) ** 2.4  # `jpeg_xl` marks deep files linear
    assert distance(jpeg_xl(in_bits(light if bits > 8 else expected, bits), bits), expected) <= 3


@pytest.mark.parametrize(("write", "bits"), [(jpeg_2000, 8), (jpeg_2000, 16), (jpeg_xl, 8)])
@pytest.mark.parametrize("channels", [[0, 1, 2], [0]])
def test_jpeg_2000_and_jpeg_xl_are_white_where_transparent(write, bits, channels):
    opaque = GREY > 110
    samples = in_bits(np.dstack([PIXELS[..., channels], opaque * 255]), bits)
    assert (
        distance(
            write(samples, bits), np.where(opaque[..., None], samples[..., :-1] >> bits - 8, 255)
        )
        <= 1
    )


@pytest.mark.parametrize(
    "data", [b"P1\n2 1\n1 0\n", b"P4 2 1\n\x80", b"P2 2 1 9 0 9\n", b"P5 2 1 15\n\0\x0f"]
)
def test_a_pnm_may_be_text_or_have_few_levels(data):
    assert distance(data, [[[0], [255]]]) == 0


def test_a_jpeg_xl_is_turned_upright_and_an_animation_means_its_first_frame():
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = encoded(PICTURE, "JPEG", exif=exif, quality=100, subsampling=0)
    assert distance(imagecodecs.jpegxl_encode_jpeg(photo), UPRIGHT[5]) <= 5
    assert distance(jpeg_xl(np.stack([PIXELS, ~PIXELS]), 8), PIXELS) == 0


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("write", [jpeg_2000, jpeg_xl, pnm])
def test_jpeg_2000_jpeg_xl_and_pnm_are_refused_when_cut_short(write, bits):
    with pytest.raises(JobError, match="damaged"):
        open_image(write(in_bits(PIXELS, bits), bits)[:-100])


def png_with(kind, start, size):
    """`size` bytes in a compressed chunk."""
    body, png = kind + start + zlib.compress(b" " * size, 1), encoded(PICTURE, "PNG")
    chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    return png[:33] + chunk + png[33:]


@pytest.mark.parametrize(
    "chunk",
    [(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0"), (b"zTXt", b"Comment\0\0"), (b"iCCP", b"press\0\0")],
    ids=lambda chunk: chunk[0],
)
def test_a_png_may_have_64_mib_of_metadata(chunk):
    assert distance(png_with(*chunk, 5 * 2**20), PIXELS) == 0
    with pytest.raises(JobError, match="more than 64 MiB of metadata"):
        open_image(png_with(*chunk, 65 * 2**20))


@pytest.mark.parametrize(
    "data",
    [
        encoded(PICTURE, "PNG"),
        *(write(in_bits(PIXELS, 16), 16) for write in (jpeg_2000, jpeg_xl, pnm)),
    ],
    ids=["PNG", "JPEG 2000", "JPEG XL", "PNM"],
)
def test_too_many_pixels_are_refused_before_any_is_decoded(monkeypatch, data):
    monkeypatch.setattr(common, "MAX_PIXELS", 24 * 16 - 1)
    with pytest.raises(JobError, match="24x16"):
        open_image(data[:200])


CLEAN = {kind: encoded(PICTURE, kind) for kind in (*PILLOW_FORMATS, "TIFF")} | {
    "TIFF pages": encoded(PICTURE, "TIFF", append_images=[PICTURE], compression="tiff_lzw"),
    "JPEG XL": imagecodecs.jpegxl_encode(PIXELS),
    "deep JPEG 2000": imagecodecs.jpeg2k_encode(PIXELS * np.uint16(257)),
    "planar TIFF": tiff_from(np.moveaxis(PIXELS, 2, 0), planarconfig="separate", photometric="rgb"),
    "fax": encoded(PICTURE.convert("1"), "TIFF", compression="group3"),
    "HEIC": made("two.heic"),
    "PDF": pdf_of("", ""),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", CLEAN)
def test_a_damaged_file_gives_images_or_a_job_error(kind, monkeypatch):
    monkeypatch.setattr(common, "MAX_PIXELS", 10**6)
    monkeypatch.setattr(pdf, "MOST_PIXELS", 10**4)
    chance, clean, outcomes = random.Random(0), CLEAN[kind], set()
    for _ in range(100):
        data = bytearray(clean[: chance.choice([len(clean), chance.randrange(1, len(clean))])])
        data[chance.randrange(len(data))] = chance.randrange(256)
        try:
            [mode] = {picture.mode for picture in pictures_of(bytes(data))}
            outcomes.add(mode)
        except JobError:
            outcomes.add("refused")
    assert {"refused"} <= outcomes <= {"refused", "RGB"}
