"""From the files in a request to the prompt that the engine gets."""

import re
from functools import cache

import numpy as np
import pytest
from PIL import Image

from benchmarks.random_models.sizes import TINY
from lensq.engine.checkpoint import Checkpoint
from lensq.engine.inputs import input_processor as input_processing
from lensq.engine.inputs.input_processor import InputProcessor
from lensq.engine.models.family import family_of
from lensq.engine.request import RequestError
from lensq.protocol.chat import ChatRequest
from lensq.protocol.errors import JobError
from lensq.protocol.recipe import Recipe
from lensq.workers.adapter import prompt_task_of
from lensq.workers.packed_prompt import pack_prompt, unpack_prompt
from lensq.workers.preprocess import messages as reading
from lensq.workers.preprocess.messages import Messages
from tests.support.documents import pdf_of, tiff_of
from tests.support.samples import Picture, encoded

PAGES = [Picture(24, 16), Picture(9, 30), Picture(8, 8)]


@cache
def input_processor(model):
    return InputProcessor(Checkpoint(model))


def messages(*parts):
    """Of texts and files."""
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    content = [{"type": "text", "text": x} if isinstance(x, str) else image for x in parts]
    request = ChatRequest.model_validate({"messages": [{"role": "user", "content": content}]})
    return Messages(prompt_task_of(request, [x for x in parts if isinstance(x, bytes)], "").turns)


def key(model, *parts):
    """All that the engine's caches know of a prompt."""
    prompt = input_processor(model).build(messages(*parts))
    return prompt.token_ids, [span.digest for span in prompt.spans]


def refusal(model, *parts):
    given = messages(*parts)
    with pytest.raises(RequestError) as caught:
        input_processor(model).build(given)
    return given.located(caught.value).message


def test_a_documents_pages_stand_in_order_where_it_stands(tiny):
    document, last = tiff_of(*(x.image() for x in PAGES)), Picture(5, 5).png()
    apart = [x.png() for x in PAGES]
    assert key(tiny, "A", document, "B", last) == key(tiny, "A", *apart, "B", last)


def test_a_document_that_is_too_long_is_refused_before_its_later_pages_are_read(tiny):
    pattern = r"page \d+: the prompt has at least \d+ tokens.*context is 2048; send fewer pages.*"
    assert re.fullmatch(pattern, refusal(tiny, pdf_of(*[""] * 100, None)))


def test_an_error_names_the_image_and_the_page_that_caused_it(models, tiny):
    model, good = models("qwen2"), PAGES[0]
    thin = tiff_of(good.image(), Picture(300, 1).image())
    assert refusal(model, good.png(), thin).startswith("messages[0].content[1]: page 2: ")
    assert refusal(tiny, good.png(), good.png(), "word " * 10**4).startswith("the prompt has")
    with pytest.raises(JobError, match=r"^messages\[0\].content\[2\]: page 2: the PDF is damaged"):
        key(model, good.png(), "and", pdf_of("", None))


@pytest.mark.parametrize("name", TINY)
def test_files_share_a_cache_key_only_if_they_look_the_same(models, name):
    def key_of(image, kind="PNG"):
        return key(models(name), encoded(image, kind))

    buffer = Picture(30, 100).image().tobytes()
    tall, wide = (Image.frombytes("RGB", size, buffer) for size in [(30, 100), (100, 30)])
    assert key_of(tall) == key_of(tall, "BMP") != key_of(wide)
    indexed = tall.convert("P")
    recoloured = indexed.copy()
    recoloured.putpalette(indexed.getpalette()[::-1])
    assert key_of(indexed) != key_of(recoloured)
    red, blue = (Image.new("RGBA", (9, 9), x) for x in [(255, 0, 0, 0), (0, 0, 255, 0)])
    assert key_of(red) == key_of(blue) != key_of(red.convert("RGB"))


@pytest.mark.parametrize("name", TINY)
def test_every_familys_prompt_passes_the_engines_checks(models, name):
    prompt = input_processor(models(name)).build(messages("A", PAGES[0].png(), PAGES[1].png()))
    vocabulary = family_of(Checkpoint(models(name))).decoder.vocabulary
    unpacked = unpack_prompt(pack_prompt(prompt), vocabulary)
    assert unpacked.token_ids == prompt.token_ids
    assert np.array_equal(unpacked.positions, prompt.positions)
    for found, span in zip(unpacked.spans, prompt.spans, strict=True):
        assert np.array_equal(found.pixels, span.pixels)


def test_blank_pictures_of_one_area_and_two_shapes_have_two_keys(models):
    tall, wide = (encoded(Image.new("RGB", size), "PNG") for size in [(56, 112), (112, 56)])
    assert key(models("qwen2"), tall) != key(models("qwen2"), wide)


def test_a_file_is_decoded_again_only_for_another_tenant_or_size_or_once_it_is_forgotten(
    tiny, monkeypatch
):
    def decodes(picture, tenant="", detail="low"):
        before, request = len(decoded), Recipe(detail=detail).request("")
        prompts.append(
            own.build(Messages(prompt_task_of(request, [picture.png()], "").turns, tenant))
        )
        return len(decoded) > before

    own, decoded, prompts, real = InputProcessor(Checkpoint(tiny)), [], [], reading.pictures_of
    monkeypatch.setattr(reading, "pictures_of", lambda x: decoded.append(x) or real(x))
    a, b = Picture(90, 60, 1), Picture(90, 60, 2)
    seen = [decodes(a), decodes(a), decodes(b), decodes(a, "other"), decodes(a, detail="high")]
    assert seen == [True, False, True, True, True]
    assert prompts[0].spans[0].digest == prompts[1].spans[0].digest != prompts[2].spans[0].digest
    monkeypatch.setattr(input_processing, "RECENT_BYTES", prompts[0].spans[0].pixels.nbytes)
    assert decodes(Picture(9, 9))
    assert not decodes(Picture(9, 9))
    assert decodes(a)
