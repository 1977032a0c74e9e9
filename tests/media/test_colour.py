import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageCms

from tests.support.documents import distance, open_image, tiff_from
from tests.support.samples import Picture, encoded

D50, D65 = (0.3457, 0.3585, 1), (0.3127, 0.3290, 1)
PROPHOTO = imagecodecs.cms_profile(
    "rgb", whitepoint=D50, primaries=(0.7347, 0.2653, 0.1596, 0.8404, 0.0366, 0.0001), gamma=1.8
)
# One red, by the published matrices of each space.
RED, IN_PROPHOTO, IN_P3, IN_BT2020 = (200, 40, 40), (134, 61, 37), (184, 56, 49), (164, 68, 48)
PICTURE = Picture(24, 16).image()


def flat(colour):
    return Image.new("RGB", (16, 16), colour)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_wide_gamut_picture_is_converted_to_srgb(kind):
    data = encoded(flat(IN_PROPHOTO), kind, icc_profile=PROPHOTO, lossless=True)
    assert distance(data, RED) <= 5


def test_a_planar_tiff_is_converted_too():
    planes = np.moveaxis(np.asarray(flat(IN_PROPHOTO)), 2, 0) * np.uint16(257)
    data = tiff_from(planes, photometric="rgb", planarconfig="separate", iccprofile=PROPHOTO)
    assert distance(data, RED) <= 3


def test_a_jpeg_xl_is_converted_too():
    photo = encoded(flat(IN_PROPHOTO), "JPEG", icc_profile=PROPHOTO)
    assert distance(imagecodecs.jpegxl_encode_jpeg(photo), RED) <= 5


def test_a_jpeg_2000_is_converted_too():
    def box(kind, body):
        return struct.pack(">I", 8 + len(body)) + kind + body

    data = encoded(flat(IN_PROPHOTO), "JPEG2000")
    size = box(b"ihdr", data[data.index(b"ihdr") + 4 :][:14])
    header = box(b"jp2h", size + box(b"colr", b"\2\0\0" + PROPHOTO))
    start, end = data.index(b"jp2h") - 4, data.index(b"jp2c") - 4
    assert distance(data[:start] + header + data[end:], RED) <= 3


def test_a_bmp_is_converted_too():
    pixels = flat(IN_PROPHOTO).tobytes("raw", "BGR")
    header = struct.pack(
        "<IiiHH40x4s52xII4x", 124, 16, 16, 1, 24, b"DEBM", 124 + len(pixels), len(PROPHOTO)
    )
    assert distance(struct.pack("<2s8xI", b"BM", 138) + header + pixels + PROPHOTO, RED) <= 3


def test_a_palette_is_converted_and_stays_transparent():
    image = Image.frombytes("P", (2, 1), b"\0\1")
    image.putpalette([*IN_PROPHOTO, 0, 0, 0])
    data = encoded(image, "PNG", icc_profile=PROPHOTO, transparency=1)
    assert distance(data, [[RED, (255, 255, 255)]]) <= 3


def test_a_grey_profile_is_applied():
    linear = imagecodecs.cms_profile("gray", whitepoint=D65, gamma=1.0)
    assert distance(encoded(Image.new("L", (2, 2), 128), "PNG", icc_profile=linear), 188) <= 1


@pytest.mark.parametrize(
    ("primaries", "transfer", "stored", "seen"),
    [
        (12, 13, IN_P3, RED),
        (9, 13, IN_BT2020, RED),
        (1, 13, RED, RED),
        (9, 16, (97,) * 3, 100),  # PQ: 26 nits
        (9, 18, (97,) * 3, 100),  # HLG: the same
    ],
)
def test_a_colour_space_that_is_named_by_its_codes_is_converted(primaries, transfer, stored, seen):
    body, png = b"cICP" + bytes([primaries, transfer, 0, 1]), encoded(flat(stored), "PNG")
    chunk = struct.pack(">I", 4) + body + struct.pack(">I", zlib.crc32(body))
    assert distance(png[:33] + chunk + png[33:], seen) <= 3
    avif = imagecodecs.avif_encode(np.asarray(flat(stored)), primaries=primaries, transfer=transfer)
    assert distance(avif, seen) <= 4


def coarse_srgb():
    """As in the small profiles that web sites embed."""
    signal = np.linspace(0, 1, 26)
    light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    curve = (light * 65535).round().astype(np.uint16)
    primaries = (0.64, 0.33, 0.30, 0.60, 0.15, 0.06)
    return imagecodecs.cms_profile(
        "rgb", whitepoint=D65, primaries=primaries, transferfunction=curve
    )


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize(
    "profile",
    [
        None,
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        coarse_srgb(),
        PROPHOTO[:99],
    ],
    ids=["none", "sRGB", "coarse sRGB", "damaged"],
)
def test_a_picture_in_srgb_or_with_no_usable_profile_keeps_its_exact_pixels(kind, profile):
    data = encoded(PICTURE, kind, icc_profile=profile)
    assert np.array_equal(open_image(data), Image.open(io.BytesIO(data)))
