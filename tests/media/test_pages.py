import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from lensq.media import document as common
from lensq.media.images import count_pages, pictures_of
from lensq.media.sniff import container_of
from lensq.media.source import DocumentPage
from lensq.protocol.errors import JobError
from tests.support.documents import QUARTERS, made, pdf_of, stream, tiff_of
from tests.support.samples import Picture, encoded

UPRIGHT, WHITE = np.array(QUARTERS), (255, 255, 255)
SCANS = [Picture(24, 16).image(), Picture(9, 30).image().convert("1"), Picture(8, 8).image()]
SCANS[2] = SCANS[2].convert("P")


@pytest.fixture
def stored():
    """Gives bytes a path as a worker does: a link to a file that has no name."""
    with tempfile.TemporaryFile(buffering=0) as file:

        def store(data):
            file.truncate(0)
            os.pwrite(file.fileno(), data, 0)
            return Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")

        yield store


def quarters(picture):
    """The colour in the middle of each."""
    return np.asarray(picture.resize((2, 2), Image.Resampling.NEAREST), int)


def assert_shows(data, *expected):
    seen = [quarters(picture) for picture in pictures_of(data)]
    assert np.array(seen) == pytest.approx(np.array(expected), abs=2)


def same(pictures, expected):
    return all(np.array_equal(a, b.convert("RGB")) for a, b in zip(pictures, expected, strict=True))


@pytest.mark.parametrize(
    "data",
    [
        pdf_of("", "/Rotate 90", "/Rotate 180"),
        made("two.heic"),
        tiff_of(*SCANS),
        tiff_of(*SCANS, compression="tiff_lzw"),
    ],
    ids=["PDF", "HEIC", "TIFF", "compressed TIFF"],
)
def test_each_page_alone_is_that_page_of_the_whole(stored, data):
    assert container_of(data)
    path = stored(data)
    alone = [x for n in range(count_pages(path)) for x in pictures_of(DocumentPage(path, n + 1))]
    assert same(alone, pictures_of(data))
    assert len({x.tobytes() for x in alone}) == len(alone) > 1


def test_a_plain_picture_has_no_pages_but_a_pdf_of_one_has(stored):
    avif = encoded(SCANS[0], "AVIF")
    plain = [b"", Picture(2, 2).png(), avif, avif.replace(b"ftypavif", b"ftypmif1")]
    assert not any(map(container_of, plain))
    for data in [*plain, tiff_of(SCANS[0]), made("thumbnail.heic")]:
        assert count_pages(stored(data)) is None
    assert count_pages(stored(pdf_of(""))) == 1


@pytest.mark.parametrize("kind", ["PDF", "TIFF"])
def test_one_page_is_read_without_the_rest_of_the_file(stored, kind):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 300), np.uint8))
    path = stored(
        data := encoded(
            noise,
            kind,
            append_images=[noise] * 49,
            quality=90,
            **{"PDF": {}, "TIFF": {"compression": "jpeg"}}[kind],
        )
    )
    list(pictures_of(DocumentPage(path, 1)))  # imports the reader
    before = psutil.Process().io_counters().read_chars
    list(pictures_of(DocumentPage(path, 50)))
    assert psutil.Process().io_counters().read_chars - before < len(data) / 4


def test_the_sniff_loads_no_decoder_and_a_png_loads_no_slow_one():
    script = """if True:
        import sys, lensq.media.sniff
        assert "PIL" not in sys.modules
        from lensq.media.images import pictures_of
        next(pictures_of(sys.stdin.buffer.read()))
        assert not {"pypdfium2", "pi_heif", "imagecodecs", "tifffile"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", script], input=Picture(2, 2).png(), check=True)


@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}, {"big_tiff": True}])
def test_a_tiff_gives_its_pages_in_order(options):
    assert same(pictures_of(tiff_of(*SCANS, **options)), SCANS)


def test_a_big_endian_tiff_gives_its_pages_in_order():
    pages = [Image.new("I;16B", (2, 2), n << 8) for n in (10, 20, 30)]
    data = tiff_of(pages[0], (pages[1], {254: 1}), pages[2])
    assert data.startswith(b"MM")
    assert [x.getpixel((0, 0))[0] for x in pictures_of(data)] == [10, 30]


def test_a_tiffs_thumbnails_and_masks_are_not_pages(stored):
    first, small, second = SCANS
    extras = [(small, {254: 1}), (small, {254: 4}), (small, {255: 2})]
    data = tiff_of(extras[0], (first, {254: 2}), *extras, (second, {255: 3}))
    assert same(pictures_of(data), [first, second])
    assert count_pages(stored(tiff_of(extras[0], first))) is None
    assert same(pictures_of(tiff_of(extras[0])), [small])


def test_each_page_of_a_tiff_has_its_own_orientation():
    scan = SCANS[0]
    data = tiff_of((scan, {274: 6}), scan, (scan, {274: 3}))
    assert same(pictures_of(data), [scan.rotate(-90, expand=True), scan, scan.rotate(180)])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "data",
    [tiff_of(*SCANS), tiff_of(*SCANS, compression="tiff_lzw"), made("two.heic")],
    ids=["TIFF", "compressed TIFF", "HEIC"],
)
def test_a_file_that_is_cut_short_never_passes_for_a_shorter_one(data):
    whole = len(list(pictures_of(data)))
    for end in range(1, len(data), 13):
        with suppress(JobError):
            assert len(list(pictures_of(data[:end]))) == whole


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("thumbnail", [UPRIGHT]),
        ("turned", [np.rot90(UPRIGHT, -1)]),
        ("ten-bits", [UPRIGHT]),
        ("twelve-bits", [UPRIGHT]),
        ("twelve-bits-grey", [UPRIGHT[..., [0, 0, 0]]]),
        ("clear-top", [[[WHITE, WHITE], QUARTERS[1]]]),
        ("two", [UPRIGHT, np.rot90(UPRIGHT, 2)]),
    ],
)
def test_a_heic_is_seen_upright_on_white_and_in_eight_bits(name, expected):
    assert_shows(made(f"{name}.heic"), *expected)


def test_a_heic_animation_means_its_primary_picture():
    assert_shows(made("two.heic").replace(b"ftypheix", b"ftyphevx"), np.rot90(UPRIGHT, 2))


def test_a_heic_that_is_too_large_is_refused_before_it_is_decoded(monkeypatch):
    monkeypatch.setattr(common, "MAX_PIXELS", 96 * 64 - 1)
    with pytest.raises(JobError, match=r"^the image is 96x64"):
        next(pictures_of(made("thumbnail.heic")[:-400] + bytes(400)))


def test_a_pdf_is_turned_cropped_and_on_white():
    data = pdf_of("", "/Rotate 90", "/CropBox [0 0 48 64]", "/MediaBox [0 0 192 64]")
    left, wide = UPRIGHT[:, [0, 0]], [[row[1], WHITE] for row in QUARTERS]
    assert_shows(data, UPRIGHT, np.rot90(UPRIGHT, -1), left, wide)


@pytest.mark.parametrize(
    ("box", "size"),
    [
        ("612 792", (1700, 2200)),
        ("72 36", (1024, 512)),
        ("400000 300000", (4000, 3000)),
        ("1000000 1", (65_535, 1)),
    ],
)
def test_a_pdf_is_drawn_at_200_dpi_within_bounds(box, size):
    assert next(pictures_of(pdf_of(f"/MediaBox [0 0 {box}]"))).size == size


def test_filled_fields_and_annotations_are_drawn_with_no_highlight():
    field = "/Subtype /Widget /FT /Tx /T (total) /V (88) /DA (/Helv 20 Tf 0 g) /Rect [0 32 96 64]"
    objects = [
        f"<< {field} >>",
        "<< /Subtype /Stamp /Rect [0 0 48 32] /AP << /N 6 0 R >> >>",
        stream("1 0 0 rg 0 0 1 1 re f", "/Subtype /Form /BBox [0 0 1 1]"),
    ]
    form = "/AcroForm << /Fields [4 0 R] /NeedAppearances true >>"
    [page] = pictures_of(pdf_of("/Annots [4 0 R 5 0 R]", content="", catalog=form, objects=objects))
    assert quarters(page)[:, 1].tolist() == [list(WHITE)] * 2
    assert quarters(page)[1, 0].tolist() == [255, 0, 0]
    assert (np.asarray(page)[: page.height // 2 - 5] < 50).mean() > 0.02


@pytest.mark.parametrize(
    "data",
    [
        b"junk\r\n" * 170 + pdf_of(""),
        pdf_of("") + bytes(5000),
        pdf_of("") + bytes(200_000),
        pdf_of("") + b"<html>A page that the server added</html>\n" * 5000,
        pdf_of("").replace(b"\n1 0 obj", b"\n% moves every object\n1 0 obj"),
        made("no-copying.pdf"),
    ],
    ids=[
        "junk before",
        "padding after",
        "much padding",
        "junk after",
        "wrong offsets",
        "empty password",
    ],
)
def test_a_pdf_that_viewers_open_is_opened(data):
    assert_shows(data, UPRIGHT)


XFA = "/AcroForm << /Fields [] /XFA 3 0 R >> /NeedsRendering true"
ATTACHED = "/Names << /EmbeddedFiles << /Names [(a.pdf) << /F (a.pdf) /EF << /F 3 0 R >> >>] >> >>"


def test_a_pdf_that_only_has_attachments_is_not_a_portfolio():
    with pytest.raises(JobError, match="portfolio"):
        count_pages(pdf_of("", catalog=f"/Collection << >> {ATTACHED}"))
    assert_shows(pdf_of("", catalog=ATTACHED), UPRIGHT)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (made("password.pdf"), "needs a password"),
        (pdf_of(), "has no pages"),
        (pdf_of("", "")[:400], "cut short"),
        (pdf_of("") + b"9 0 obj\n<< >>\nendobj\n3 0 obj\n<<" + b" " * 5000, "cut short"),
        (pdf_of("", "")[:400] + bytes(200_000), "cut short"),
        (pdf_of("", catalog=XFA), "XFA form"),
        (pdf_of("", catalog=f"/Collection << >> {ATTACHED}"), "is a portfolio"),
        (pdf_of(*[""] * 10_001), "more than 10,000 pages"),
        (tiff_of(*SCANS)[:1400], "cut short"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_document_that_cannot_be_read_is_refused_with_its_cause(stored, data, cause):
    with pytest.raises(JobError, match=cause):
        count_pages(stored(data))
    with pytest.raises(JobError, match=cause):
        next(pictures_of(data))


@pytest.mark.parametrize(
    "data",
    [pdf_of("", None, ""), tiff_of(SCANS[0], SCANS[0].convert("F"), SCANS[0])],
    ids=["PDF", "TIFF"],
)
def test_a_bad_page_is_named_and_fails_alone(stored, data):
    path, whole = stored(data), pictures_of(data)
    assert same(pictures_of(DocumentPage(path, 3)), [next(whole)])
    for pictures in (whole, pictures_of(DocumentPage(path, 2))):
        with pytest.raises(JobError, match=r"^page 2: "):
            next(pictures)
