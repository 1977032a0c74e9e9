import os
import random
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lensq.jobs.errors import JobError
from lensq.workers import images
from lensq.workers.images import open_image
from tests.samples import Picture, encoded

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


def test_an_animation_means_its_first_frame():
    later = [Image.new("RGB", PICTURE.size)]
    assert np.array_equal(pixels(PICTURE, save_all=True, append_images=later), PIXELS)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"just text", "not an image"),
        (b"%PDF-1.7", "a PDF"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (encoded(Picture(200, 200).image(), "JPEG")[:-75], "damaged.*truncated"),
        (encoded(PICTURE, "TIFF", save_all=True, append_images=[PICTURE]), "several pages"),
        (encoded(PICTURE.convert("F"), "TIFF"), "32-bit"),
        (encoded(Image.new("1", (70_000, 1)), "PNG"), "70000x1.*65,535"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_cannot_be_read_is_refused_with_its_cause(data, cause):
    with pytest.raises(JobError, match=cause):
        open_image(data)


def test_too_many_pixels_are_refused_before_any_is_decoded(monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 24 * 16 - 1)
    with pytest.raises(JobError, match="24x16"):
        open_image(encoded(PICTURE, "PNG")[:60])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", images.FORMATS)
def test_a_damaged_file_gives_an_image_or_a_job_error(kind, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 10**6)
    chance, clean, outcomes = random.Random(0), encoded(PICTURE, kind), set()
    for _ in range(100):
        data = bytearray(clean[: chance.choice([len(clean), chance.randrange(1, len(clean))])])
        data[chance.randrange(len(data))] = chance.randrange(256)
        try:
            outcomes.add(open_image(bytes(data)).mode)
        except JobError:
            outcomes.add("refused")
    assert {"refused"} <= outcomes <= {"refused", "RGB"}


@pytest.mark.skipif("SAMPLE_IMAGES" not in os.environ, reason="needs a folder of real files")
def test_real_files_open_and_turned_copies_agree():
    folder, refused = Path(os.environ["SAMPLE_IMAGES"]), []
    for path in sorted(folder.glob("*/*")):
        try:
            assert open_image(path.read_bytes()).mode == "RGB"
        except JobError:
            refused.append(path.name)
    assert [x for x in refused if not x.endswith((".pdf", ".txt"))] == ["multipage.tiff"]
    copies = [np.asarray(open_image(x.read_bytes()), int) for x in folder.glob("orientation/*")]
    assert len(copies) > 1
    assert all(np.abs(copy - copies[0]).mean() < 5 for copy in copies)
