import io
import random

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from lensq.media.images import pictures_of
from lensq.protocol.errors import JobError
from tests.support.documents import distance, open_image, tiff_from, tiff_of, typed_page
from tests.support.samples import Picture, encoded

PIXELS = np.asarray(Picture(40, 24).image())
INKS = np.dstack([~PIXELS, np.zeros((24, 40), np.uint8)])
OPAQUE = PIXELS[..., :1] > 110
PAGE = typed_page()


def stored(samples, bits, planar, **options):
    samples = samples * np.uint16(257) if bits == 16 else samples
    if planar:
        return tiff_from(np.moveaxis(samples, 2, 0), planarconfig="separate", **options)
    return tiff_from(samples, planarconfig="contig", **options)


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rowsperstrip": 5},
        {"tile": (16, 16)},
        {"byteorder": ">"},
        {"bigtiff": True},
        {"compression": "lzw", "predictor": True},
        {"compression": "zlib"},
    ],
    ids=str,
)
def test_a_planar_tiff_is_read(bits, options):
    assert distance(stored(PIXELS, bits, True, photometric="rgb", **options), PIXELS) == 0


def test_a_planar_tiff_may_hold_jpegs():
    planes, options = np.moveaxis(PIXELS, 2, 0).copy(), {"photometric": "rgb", "level": 100}
    data = imagecodecs.tiff_encode(planes, planarconfig="separate", compression="jpeg", **options)
    assert distance(data, PIXELS) <= 3


def test_a_planar_tiff_is_turned_upright():
    data = stored(PIXELS, 16, True, photometric="rgb", extratags=[(274, "H", 1, 6)])
    assert distance(data, np.rot90(PIXELS, -1)) == 0


def test_a_planar_tiff_gives_its_pages_in_order():
    data = tiff_from(
        np.moveaxis([PIXELS, ~PIXELS], 3, 1), photometric="rgb", planarconfig="separate"
    )
    assert np.array_equal(list(pictures_of(data)), [PIXELS, ~PIXELS])


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_planar_tiff_that_is_cut_short_is_refused(compression):
    with pytest.raises(JobError, match="damaged"):
        open_image(stored(PIXELS, 16, True, photometric="rgb", compression=compression)[:-500])


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("extra", ["unassalpha", "assocalpha", "unspecified"])
@pytest.mark.parametrize(
    ("space", "samples", "seen"),
    [
        ("separated", INKS, PIXELS),
        ("rgb", PIXELS, PIXELS),
        ("minisblack", PIXELS[..., :1], PIXELS[..., :1]),
    ],
    ids=["CMYK", "RGB", "grey"],
)
def test_a_tiff_with_an_extra_channel_is_white_where_that_is_transparency(
    space, samples, seen, extra, bits, planar
):
    samples = np.dstack(
        [samples * OPAQUE if extra == "assocalpha" else samples, OPAQUE * np.uint8(255)]
    )
    data = stored(samples, bits, planar, photometric=space, extrasamples=[extra])
    assert distance(data, seen if extra == "unspecified" else np.where(OPAQUE, seen, 255)) <= 1


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (tiff_from(PIXELS.astype("f4"), photometric="rgb"), "32-bit floating-point"),
        (tiff_from(PIXELS.astype("f2"), photometric="rgb"), "16-bit floating-point"),
        (tiff_from(PIXELS[..., 0].astype("i2")), "16-bit signed"),
        (tiff_from(PIXELS[..., 0].astype("u4")), "32-bit integer"),
        (stored(np.tile(PIXELS, 4), 8, True, photometric="minisblack"), "12 channels"),
        (tiff_from(PIXELS, extratags=[(50706, "B", 4, (1, 4, 0, 0))]), "camera's raw"),
        (tiff_from(PIXELS[..., 0].astype("u2"), photometric="cfa"), "camera's raw"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_sound_tiff_that_is_no_picture_is_refused_by_its_kind(data, kind):
    with pytest.raises(JobError, match=kind) as refusal:
        open_image(data)
    assert refusal.value.code == "unsupported_image"


FAXES = {
    "Group 3": ("group3", {}),
    "Group 3, two-dimensional": ("group3", {292: 1}),
    "Group 3, lowest bit first": ("group3", {266: 2}),
    "Group 3, zero is white": ("group3", {262: 0}),
    "Group 4": ("group4", {}),
    "run lengths": ("tiff_ccitt", {}),
}


def fax(kind, rows_a_strip):
    compression, tags = FAXES[kind]
    return tiff_of((PAGE, tags | {278: rows_a_strip}), compression=compression)


def lines(picture):
    return {line.tobytes() for line in np.asarray(picture.convert("L"))}


@pytest.mark.parametrize("rows_a_strip", [1, 64, 300])
@pytest.mark.parametrize("kind", FAXES)
def test_a_sound_fax_keeps_its_pixels(kind, rows_a_strip):
    assert distance(fax(kind, rows_a_strip), PAGE.convert("RGB")) == 0


@pytest.mark.parametrize("rows_a_strip", [64, 300])
@pytest.mark.parametrize("kind", FAXES)
def test_one_flipped_bit_spoils_a_few_lines_of_a_fax_or_gives_an_error(kind, rows_a_strip):
    clean, chance, refusals = fax(kind, rows_a_strip), random.Random(0), []
    size = sum(Image.open(io.BytesIO(clean)).tag_v2[279])
    for _ in range(60):
        data = bytearray(clean)
        data[8 + chance.randrange(size)] ^= 1 << chance.randrange(8)
        try:
            lost = len(lines(PAGE) - lines(open_image(bytes(data))))
        except JobError as refusal:
            refusals.append(str(refusal))
        else:  # in Group 4, a valid code in place of another shifts some of a line of text
            assert lost <= (26 if kind == "Group 4" else 8)
    assert all("lines are spoiled" in refusal for refusal in refusals)
    assert kind != "Group 3" or not refusals


@pytest.mark.parametrize("compression", ["group3", "group4", "tiff_ccitt"])
def test_a_fax_that_has_lost_many_lines_is_refused(compression):
    data = encoded(PAGE, "TIFF", compression=compression)
    with pytest.raises(JobError, match="of its 300 lines are spoiled"):
        open_image(data[:1000] + bytes(2000) + data[3000:])
