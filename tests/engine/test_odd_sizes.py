"""Sizes that have crashed other servers, each sent beside an ordinary picture."""

import pytest
from PIL import Image

from benchmarks.random_models.sizes import TINY
from lensq.engine.request import ImagePart, Message, Request, RequestError
from tests.support.engine_driver import GREEDY, seen
from tests.support.families import CONVERSATION, driver_for, thinnest
from tests.support.samples import Picture, ask, assert_same, reference

pytestmark = pytest.mark.slow

ODD = [(1, 1), (499, 1), (199, 1), (257, 27), (305, 30), (31, 639), (690, 15420)]


@pytest.mark.parametrize("name", TINY)
def test_an_odd_size_is_answered_or_refused_alone(models, name):
    driver = driver_for(models(name))
    ordinary, odd = driver.add(CONVERSATION), []
    for size in ODD:
        blank = [Message("user", [ImagePart(Image.new("RGB", size)), "Hi"])]
        if max(size) > thinnest(name, "auto") * min(size):
            with pytest.raises(RequestError, match="sides in a ratio"):
                driver.input_processor.build(blank)
        else:
            driver.engine.add(Request(str(size), driver.input_processor.build(blank), GREEDY))
            odd.append(str(size))
    outcomes = driver.finish()
    assert all(outcomes[x].token_ids for x in odd)
    assert_same(seen(outcomes[ordinary]), driver.alone(CONVERSATION))


def test_a_pixel_limit_shrinks_no_side_below_one_patch(models):
    conversation = ask(Picture(31, 639, max_pixels=20 * 28 * 28), "Hi")
    driver = driver_for(models("qwen2"))
    assert_same(driver.alone(conversation), reference(driver.model, conversation))
