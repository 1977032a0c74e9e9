import random

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from PIL import Image

from lensq.engine.inputs import resizing
from lensq.kernels.cpu import resampling

sizes = st.tuples(st.integers(40, 300), st.integers(40, 300))


def noise(size, harsh=False):
    """Harsh noise is black or white in each channel, so the filters overshoot."""
    data = random.Random(str(size)).randbytes(3 * size[0] * size[1])
    return Image.frombytes("RGB", size, data).point(lambda x: 255 * (x > 127) if harsh else x)


@pytest.mark.parametrize("resample", resampling.SUPPORTS)
@settings(max_examples=150)
@given(sizes, st.tuples(st.integers(1, 300), st.integers(1, 300)), st.booleans())
@example((64, 64), (32, 64), False)
@example((40, 320), (9, 258), False)
def test_every_byte_is_pillows(resample, size, wanted, harsh):
    assume(resizing.goes_across_first(size, wanted))
    image = noise(size, harsh)
    assert resampling.resize(image, wanted, resample) == image.resize(wanted, resample)


@pytest.mark.parametrize(
    ("size", "wanted", "fast"),
    [
        ((2016, 1512), (512, 384), True),
        ((1134, 2016), (288, 512), True),
        ((1000, 2100), (244, 512), False),
    ],
)
def test_a_large_image_takes_the_fast_way_unless_it_is_tall(monkeypatch, size, wanted, fast):
    image, taken, resize = noise(size), [], resampling.resize
    monkeypatch.setattr(resampling, "resize", lambda x, *a: taken.append(x.size) or resize(x, *a))
    lanczos = Image.Resampling.LANCZOS
    assert resizing.resize(image, wanted, lanczos) == image.resize(wanted, lanczos)
    assert (size in taken) == fast
