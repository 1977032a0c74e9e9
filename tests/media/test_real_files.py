"""Files that other programs wrote. ImageMagick shares no code with lensq above the codecs."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lensq.media.images import pictures_of
from lensq.protocol.errors import JobError
from tests.support.documents import open_image

NOTES = (".txt", ".json")
FOLDER = os.getenv("SAMPLE_IMAGES")
FILES = sorted(x for x in Path(FOLDER).glob("*/*") if x.suffix not in NOTES) if FOLDER else []
TOOLS = ("magick", "gs")
# The largest and the mean difference. The two smooth colour and draw letters in their own ways.
LEEWAY = {".avif": (32, 1.5), ".pdf": (64, 3)}


@pytest.mark.slow
@pytest.mark.skipif(not all(map(shutil.which, TOOLS)), reason="needs ImageMagick 7 and gs")
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_a_real_file_gives_the_pixels_of_a_clean_png_for_each_page(path, tmp_path):
    frames = "[0]" if path.suffix in (".gif", ".mpo") else ""
    steps = "-auto-orient -colorspace sRGB -background white -alpha remove -strip +adjoin"
    if path.suffix == ".png":  # lensq takes samples as they are stored, whatever their gamma
        steps = f"-set colorspace sRGB {steps}"
    command = ["magick", "-density", "200", f"{path}{frames}", *steps.split()]
    subprocess.run([*command, f"PNG24:{tmp_path}/%04d.png"], check=True)
    for picture, png in zip(
        pictures_of(path.read_bytes()), sorted(tmp_path.iterdir()), strict=True
    ):
        clean = Image.open(png).convert("RGB")
        assert picture.size == clean.size
        if path.suffix == ".pdf":
            picture, clean = picture.reduce(16), clean.reduce(16)
        error = np.abs(np.asarray(picture, np.int16) - np.asarray(clean))
        most, mean = LEEWAY.get(path.suffix, (1, 1) if "16" in path.name else (0, 0))
        assert error.max() <= most
        assert error.mean() <= mean


CASES = Path(os.getenv("SAMPLE_CASES", ""))
needs_cases = pytest.mark.skipif(not os.getenv("SAMPLE_CASES"), reason="needs SAMPLE_CASES")


@needs_cases
@pytest.mark.parametrize(
    "name",
    [
        "split-form-blank/split-by-pypdf.pdf",
        "pdf-padded-tail/padded.pdf",
        "fax-one-bad-line/fax.tif",
        "tiff-planar-16bit/planar.tif",
        "tiff-called-damaged/cmyk-alpha.tif",
        "wide-gamut-icc/prophoto.jpg",
        "jpeg-no-end-marker/no-eoi.jpg",
        "jpeg-no-end-marker/phone-panorama.jpg",
        "png-large-metadata/big-xmp.png",
        "other-formats/photo.jxl",
        "other-formats/scan.jp2",
    ],
)
def test_an_odd_file_shows_its_picture(name):
    expected = Image.open((CASES / name).with_name("expected.png")).convert("RGB")
    seen = open_image((CASES / name).read_bytes()).resize(expected.size, Image.Resampling.LANCZOS)
    assert np.abs(np.asarray(seen.reduce(16), int) - np.asarray(expected.reduce(16))).max() <= 24


@needs_cases
@pytest.mark.parametrize(
    ("name", "code", "cause"),
    [
        ("pdf-portfolio/portfolio.pdf", "unsupported_image", "portfolio"),
        ("pdf-damaged-scan-blank/scan.pdf", "invalid_image", "^page 1: "),
        ("tiff-called-damaged/float-rgb.tif", "unsupported_image", "floating-point"),
        ("tiff-called-damaged/raw-first.dng", "unsupported_image", "camera's raw"),
        ("other-formats/drawing.svg", "unsupported_image", "SVG"),
        ("other-formats/error-page.jpg", "unsupported_image", "HTML"),
        ("other-formats/layers.psd", "unsupported_image", "PSD"),
    ],
)
def test_an_odd_file_is_refused_with_its_cause(name, code, cause):
    with pytest.raises(JobError, match=cause) as refusal:
        open_image((CASES / name).read_bytes())
    assert refusal.value.code == code


@needs_cases
def test_korean_text_is_drawn_or_its_font_is_named():
    """Which of the two depends on the machine's fonts."""
    try:
        page = open_image((CASES / "pdf-font-missing/korean.pdf").read_bytes())
    except JobError as refusal:
        assert "the font HYSMyeongJo-Medium" in str(refusal)  # noqa: PT017
    else:
        second_line = np.asarray(page)[page.height // 3 :]
        assert (second_line < 128).mean() > 0.005
