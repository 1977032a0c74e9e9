import numpy as np
import pytest

from lensq.protocol.errors import JobError
from tests.support.documents import distance, open_image
from tests.support.samples import Picture, encoded

PHOTO = Picture(96, 64).image()
JPEGS = {
    "baseline": encoded(PHOTO, "JPEG"),
    "progressive": encoded(PHOTO, "JPEG", progressive=True),
    "progressive grey": encoded(PHOTO.convert("L"), "JPEG", progressive=True),
    "CMYK": encoded(PHOTO.convert("CMYK"), "JPEG"),
    "restart markers": encoded(PHOTO, "JPEG", restart_marker_rows=1),
    "thumbnail": encoded(PHOTO, "JPEG", comment=encoded(PHOTO.reduce(8), "JPEG")),
}
TAILS = {
    "nothing": b"",
    "half the marker": b"\xff",
    "zeros": bytes(3000),
    "a phone's data": np.random.default_rng(0).bytes(3000),
}


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("kind", JPEGS)
def test_a_jpeg_that_lacks_only_its_end_marker_is_read(kind, tail):
    assert distance(JPEGS[kind][:-2] + TAILS[tail], open_image(JPEGS[kind])) == 0


@pytest.mark.parametrize("kind", JPEGS)
def test_a_jpeg_that_lacks_pixels_is_refused_wherever_it_ends(kind):
    data = JPEGS[kind]
    for end in range(3, len(data) - 2, 3):
        with pytest.raises(JobError):
            open_image(data[:end])


def test_zeros_in_place_of_pixels_do_not_pass_for_a_phones_data():
    data = JPEGS["restart markers"]
    with pytest.raises(JobError, match="truncated"):
        open_image(data[:-400] + bytes(3000))
