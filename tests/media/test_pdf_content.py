"""What PDFium would leave off a page without a word: fields, annotations, images and text."""

import io
import zlib
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image, ImageOps

from lensq.media.formats import pdf_system_fonts
from lensq.media.images import pictures_of
from lensq.protocol.errors import JobError
from tests.support.documents import open_image, pdf_of, stream, typed_page
from tests.support.samples import Picture, encoded

PHOTO, PAGE = ImageOps.posterize(Picture(96, 64).image(), 4), typed_page()
DRAW_IMAGE = "q 96 0 0 64 0 0 cm /I Do Q"
WIDGET = "/Subtype /Widget /F 4 /Rect [0 32 96 64]"
FIELD = "/FT /Tx /T (total) /V (88) /DA (/Helv 20 Tf 0 g)"
MARK = stream("0 0 1 1 re f", "/Subtype /Form /BBox [0 0 4 4]")


def ink(picture):
    return (np.asarray(picture.convert("L")) < 128).mean()


def annotated(annotation, *objects):
    return open_image(
        pdf_of("/Annots [4 0 R]", content="", objects=[f"<< {annotation} >>", *objects])
    )


@pytest.mark.parametrize(
    ("widget", "other"),
    [
        (f"{FIELD} /AP << /N 5 0 R >>", MARK),
        (FIELD, "null"),
        ("/Parent 5 0 R", f"<< {FIELD} /Kids [4 0 R] >>"),
        ("/FT /Btn /T (paid) /V /Yes /AS /Yes /AP << /N << /Yes 5 0 R >> >>", MARK),
    ],
    ids=["stored appearance", "value only", "value in the parent", "check box"],
)
def test_a_page_copied_out_of_a_form_keeps_its_values(widget, other):
    assert ink(annotated(f"{WIDGET} {widget}", other)) > 0.01


def test_a_hidden_field_stays_hidden():
    assert ink(annotated(f"{WIDGET.replace('/F 4', '/F 2')} {FIELD} /AP << /N 5 0 R >>", MARK)) == 0


@pytest.mark.parametrize(
    ("shape", "closed"),
    [
        ("/Line /L [8 16 88 16]", False),
        ("/PolyLine /Vertices [8 16 88 16 88 48]", False),
        ("/Polygon /Vertices [8 16 88 16 88 48]", True),
    ],
)
def test_a_line_or_polygon_with_no_appearance_is_drawn(shape, closed):
    page = annotated(f"/Subtype {shape} /Rect [0 0 96 64] /C [1 0 0] /Border [0 0 2]")
    assert page.getpixel((page.width // 2, page.height * 3 // 4)) == (255, 0, 0)
    assert (page.getpixel((page.width // 2, page.height // 2)) == (255, 0, 0)) == closed


def image_object(data, size, entries, codec, settings="null"):
    header = f"/Subtype /Image /Width {size[0]} /Height {size[1]} {entries}"
    filters = f"/Filter [/ASCIIHexDecode {codec}] /DecodeParms [null {settings}]"
    return stream(f"{data.hex()}>", f"{header} {filters}")


def scan(*image, content=DRAW_IMAGE):
    """The second page has the image."""
    resources = "/Resources << /XObject << /I 4 0 R /Nested 5 0 R >> >>"
    nested = stream(DRAW_IMAGE, f"/Subtype /Form /BBox [0 0 96 64] {resources}")
    return pdf_of(
        "/Resources << >>", resources, content=content, objects=[image_object(*image), nested]
    )


def fax_data(picture, compression, tags=None):
    tiff = encoded(
        picture, "TIFF", compression=compression, tiffinfo=(tags or {}) | {278: picture.height}
    )
    return tiff[8 : 8 + Image.open(io.BytesIO(tiff)).tag_v2[279][0]]


def fax(data, settings, size=PAGE.size):
    return (
        data,
        size,
        ONE_BIT,
        "/CCITTFaxDecode",
        f"<< /Columns {size[0]} /BlackIs1 true {settings} >>",
    )


RGB = "/ColorSpace /DeviceRGB /BitsPerComponent 8"
ONE_BIT = "/ColorSpace /DeviceGray /BitsPerComponent 1"
PALETTE = "/ColorSpace [/Indexed /DeviceRGB 1 <000000ffffff>] /BitsPerComponent 1"
SCANS = {
    "JPEG": (encoded(PHOTO, "JPEG", quality=95), PHOTO.size, RGB, "/DCTDecode"),
    "JPEG with no end marker": (
        encoded(PHOTO, "JPEG", quality=95)[:-2],
        PHOTO.size,
        RGB,
        "/DCTDecode",
    ),
    "JPEG 2000": (encoded(PHOTO, "JPEG2000"), PHOTO.size, RGB, "/JPXDecode"),
    "Flate": (zlib.compress(PHOTO.tobytes()), PHOTO.size, RGB, "/FlateDecode"),
    "one bit": (zlib.compress(PAGE.tobytes()), PAGE.size, ONE_BIT, "/FlateDecode"),
    "palette": (zlib.compress(PAGE.tobytes()), PAGE.size, PALETTE, "/FlateDecode"),
    "mask": (zlib.compress(PAGE.tobytes()), PAGE.size, "/ImageMask true", "/FlateDecode"),
    "Group 4": fax(fax_data(PAGE, "group4"), "/K -1"),
    "Group 3": fax(fax_data(PAGE, "group3"), "/K 0 /EndOfLine true"),
    "Group 3, two-dimensional": fax(fax_data(PAGE, "group3", {292: 1}), "/K 2 /EndOfLine true"),
}


@pytest.mark.parametrize("kind", SCANS)
def test_a_sound_scan_is_drawn(kind):
    _, page = pictures_of(scan(*SCANS[kind]))
    source = PHOTO if SCANS[kind][1] == PHOTO.size else PAGE.convert("RGB")
    seen, expected = (
        np.asarray(x.resize((12, 8), Image.Resampling.BOX), int) for x in (page, source)
    )
    assert np.abs(seen - expected).mean() < 5


DAMAGE = {
    "zeros": lambda data: bytes(len(data)),
    "noise": lambda data: np.random.default_rng(0).bytes(len(data)),
    "cut short": lambda data: data[: len(data) // 2],
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("kind", SCANS)
def test_a_damaged_scan_fails_its_page(kind, damage):
    data, *rest = SCANS[kind]
    with pytest.raises(JobError, match=r"^page 2: .* image .* cannot be decoded") as refusal:
        list(pictures_of(scan(DAMAGE[damage](data), *rest)))
    assert refusal.value.code == "invalid_image"


def test_a_damaged_image_counts_inside_a_form_but_not_off_the_page():
    damaged = bytes(500), PHOTO.size, RGB, "/DCTDecode"
    with pytest.raises(JobError, match=r"^page 2: "):
        list(pictures_of(scan(*damaged, content="/Nested Do")))
    assert len(list(pictures_of(scan(*damaged, content="1 0 0 1 200 0 cm /Nested Do")))) == 2


@pytest.mark.parametrize(
    ("mode", "kind", "codec"), [("L", "JPEG", "/DCTDecode"), ("L", "JPEG2000", "/JPXDecode")]
)
@pytest.mark.parametrize("level", [0, 255])
def test_the_scan_of_a_blank_sheet_is_not_taken_for_a_damaged_one(mode, kind, codec, level):
    data, grey = encoded(Image.new(mode, (96, 64), level), kind), RGB.replace("RGB", "Gray")
    _, page = pictures_of(scan(data, (96, 64), grey, codec))
    assert page.getpixel((500, 300)) == (level,) * 3


@pytest.mark.parametrize(
    ("bits", "settings"),
    [
        ("10000000" * 64, "/K -1 /EncodedByteAlign true"),
        ("110011" + "01" * 63, "/K 64"),  # a flag, then the line: 8 white pixels, or as above
    ],
)
def test_a_fax_in_a_coding_that_only_pdf_has_is_not_taken_for_a_damaged_one(bits, settings):
    data = np.packbits([int(bit) for bit in bits]).tobytes()
    _, page = pictures_of(scan(*fax(data, settings, (8, 64))))
    assert ink(page) > 0.99


INDEXED = (
    f"/ColorSpace [/Indexed /DeviceRGB 15 <{bytes(range(0, 240, 5)).hex()}>] /BitsPerComponent 4"
)


def stripes(rows, flat_from):
    """Rows of 64 pixels at 4 bits each."""
    return b"".join(bytes([17 * (min(row, flat_from) % 16)]) * 32 for row in range(rows))


@pytest.mark.parametrize(("flat_from", "spare"), [(10, 16), (58, 16), (58, 200)])
def test_spare_bytes_after_an_image_do_no_harm(flat_from, spare):
    exact, padded = (
        [*pictures_of(scan(stripes(64, flat_from) + bytes(n), (64, 64), INDEXED, ""))][1]
        for n in (0, spare)
    )
    assert padded == exact


@pytest.mark.parametrize("rows", [10, 24, 40, 60])
def test_a_4_bit_image_that_is_cut_short_fails_its_page(rows):
    with pytest.raises(JobError, match="cannot be decoded"):
        list(pictures_of(scan(stripes(rows, rows), (64, 64), INDEXED, "")))


def test_a_small_image_may_lack_one_row_and_no_more():
    row = bytes(30 * 3)
    _, page = pictures_of(scan(row * 29, (30, 30), RGB, ""))
    assert ink(page) > 0.9
    with pytest.raises(JobError, match="cannot be decoded"):
        list(pictures_of(scan(row * 28, (30, 30), RGB, "")))


@pytest.mark.parametrize(("size", "entries"), [((0, 0), RGB), ((1, 1), "/ImageMask true")])
def test_an_empty_spacer_image_does_not_fail_its_page(size, entries):
    assert len(list(pictures_of(scan(b"", size, entries, "")))) == 2


@pytest.fixture
def no_fonts(monkeypatch):
    """The other tests need Debian's fonts-dejavu-core."""
    monkeypatch.setattr(pdf_system_fonts, "FOLDERS", ())


THAI = "/Subtype /Type1 /BaseFont /AbsentSans /Encoding << /Differences [65 /uni0E01] >>"


def with_text(font, content):
    resources = f"/Font << /F << /Type /Font {font} >> >> /XObject << /I 4 0 R >>"
    image = image_object(*SCANS["JPEG"])
    return pdf_of(f"/Resources << {resources} >>", content=content, objects=[image])


def text(place="10 20", mode=0):
    return f"BT /F 20 Tf {mode} Tr {place} Td (AA) Tj ET"


@pytest.mark.parametrize(
    "content", [text(), f"{DRAW_IMAGE} {text()}"], ids=["alone", "over an image"]
)
def test_text_that_would_be_blank_fails_its_page_and_names_the_font(content, no_fonts):
    with pytest.raises(JobError, match=r"^page 1: the font AbsentSans is not in the PDF"):
        open_image(with_text(THAI, content))


@pytest.mark.parametrize(
    "content",
    [f"{DRAW_IMAGE} {text(mode=3)}", f"{text()} {DRAW_IMAGE}", f"{DRAW_IMAGE} {text('200 20')}"],
    ids=["invisible", "under a scan", "off the page"],
)
def test_text_that_nobody_would_see_needs_no_font(content, no_fonts):
    assert open_image(with_text(THAI, content)) == open_image(with_text(THAI, DRAW_IMAGE))


def test_latin_text_in_a_missing_font_is_drawn_in_a_substitute():
    font = "/Subtype /Type1 /BaseFont /AbsentSans /Encoding /WinAnsiEncoding"
    assert ink(open_image(with_text(font, text()))) > 0.01


def written(words, name="Arial", kind="TrueType", around="{}"):
    """A page with `words` in a font that is not embedded."""
    others = [x for x in dict.fromkeys(words) if not x.isascii()]
    codes = bytes(128 + others.index(x) if x in others else ord(x) for x in words)
    names = " ".join(f"/uni{ord(x):04X}" for x in others)
    encoding = f"<< /BaseEncoding /WinAnsiEncoding /Differences [128 {names}] >>"
    font = f"/Subtype /{kind} /BaseFont /{name} /Encoding {encoding}"
    return with_text(font, around.format(f"BT /F 8 Tf 2 30 Td <{codes.hex()}> Tj ET"))


@pytest.mark.parametrize("kind", ["Type1", "TrueType"])
@pytest.mark.parametrize(
    "name", ["Arial", "ArialMT", "Arial-BoldMT", "ArialNarrow", "Helvetica", "Times", "DejaVuSans"]
)
@pytest.mark.parametrize("words", ["řčů", "Жщд", "₹≤≥"])
def test_characters_that_pdfiums_own_fonts_lack_are_drawn_in_an_installed_font(words, name, kind):
    pages = [open_image(written(x, name, kind)) for x in words]
    assert min(map(ink, pages)) > 0
    assert len({page.tobytes() for page in pages}) == len(words)  # so none is a placeholder box


@pytest.mark.parametrize("descriptor", ["", "/FontDescriptor << /Flags 32 >>"])
def test_a_truetype_fonts_encoding_picks_the_same_letters_as_a_type_1_fonts(descriptor):
    truetype, type_1 = (written("Жř₹", f"Arial {descriptor}", x) for x in ("TrueType", "Type1"))
    assert open_image(truetype) == open_image(type_1)


def test_a_symbol_that_no_font_has_fails_its_page(no_fonts):
    with pytest.raises(JobError, match=r"^page 1: the font Arial .* lacks U\+20B9"):
        open_image(written("Total ₹ 500, ≤ 3 mg"))


def test_a_substitute_for_one_page_changes_no_later_page():
    before = open_image(written("Total"))
    open_image(written("Total ₹"))
    assert open_image(written("Total")) == before


def test_the_glyphs_are_checked_and_not_their_actual_text(no_fonts):
    cyrillic, latin = (f"/Span << /ActualText {x} >> BDC {{}} EMC" for x in ("<FEFF0416>", "(Zh)"))
    assert open_image(written("Zh", around=cyrillic)) == open_image(written("Zh"))
    with pytest.raises(JobError, match=r"lacks U\+0416"):
        open_image(written("Ж", around=latin))


def test_glyph_numbers_of_a_missing_font_are_not_drawn_as_another_fonts_letters():
    to_unicode = stream("3 beginbfchar <0001> <0416> <0002> <0443> <0003> <043A> endbfchar")
    glyph_numbers = stream("0000024002650264>", "/Filter /ASCIIHexDecode")
    inner = "/Subtype /CIDFontType2 /BaseFont /Arial /CIDToGIDMap 5 0 R"
    font = (
        f"/Subtype /Type0 /Encoding /Identity-H /ToUnicode 4 0 R /DescendantFonts [<< {inner} >>]"
    )
    file = pdf_of(
        f"/Resources << /Font << /F << /Type /Font {font} >> >> >>",
        content="BT /F 20 Tf 10 20 Td <000100020003> Tj ET",
        objects=[to_unicode, glyph_numbers],
    )
    with pytest.raises(JobError, match="the font Arial is not in the PDF"):
        open_image(file)


def filled(value, widget=WIDGET, needs_appearances="true"):
    field = FIELD.replace("(88)", f"<FEFF{value.encode('utf-16be').hex()}>")
    return pdf_of(
        "/Annots [4 0 R]",
        content="",
        catalog=f"/AcroForm << /Fields [4 0 R] /NeedAppearances {needs_appearances} >>",
        objects=[f"<< {widget} {field} >>", MARK],
    )


def test_a_field_is_drawn_in_an_installed_font():
    assert ink(open_image(filled("Жук"))) > 0.01


def test_a_field_in_chinese_is_drawn_or_fails_its_page():
    """Which of the two happens depends on the machine's fonts."""
    with suppress(JobError):
        assert ink(open_image(filled("王小明"))) > 0.01


@pytest.mark.parametrize("value", ["\u1200", "A \u1200"])
def test_a_field_that_would_lose_a_character_fails_its_page_and_is_named(value, no_fonts):
    with pytest.raises(JobError, match=r"^page 1: the font of the field 'total' lacks U\+1200"):
        open_image(filled(value))


@pytest.mark.parametrize(
    "widget",
    [WIDGET.replace("/F 4", "/F 2"), f"{WIDGET} /Ff 8192", f"{WIDGET} /AP << /N 5 0 R >>"],
    ids=["hidden", "password", "stored as a drawing"],
)
def test_a_value_that_is_not_shown_as_text_needs_no_font(widget, no_fonts):
    assert open_image(filled("王小明", widget, needs_appearances="false"))
