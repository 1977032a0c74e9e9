import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from benchmarks.random_models.sizes import TINY
from lensq.engine.checkpoint import Checkpoint
from lensq.engine.inputs.input_processor import InputProcessor
from lensq.engine.request import ImagePart, Message, RequestError
from tests.support.oracles import oracle
from tests.support.samples import Picture, ask, for_engine

sides = st.integers(1, 700) | st.sampled_from([1, 2, 3, 95, 96, 97, 191, 192, 193, 288, 289])
texts = st.text(st.characters(codec="utf-8") | st.sampled_from(" \n\t:<>|1"), max_size=12)


@cache
def input_processor(model):
    return InputProcessor(Checkpoint(model))


def assert_matches_processor(model, conversation):
    prompt = input_processor(model).build(for_engine(conversation))
    expected = oracle(model).inputs([for_engine(conversation)])
    assert prompt.token_ids == expected["input_ids"][0].tolist()
    placeholder = oracle(model).processor.image_token_id
    reserved = [n for n, token in enumerate(prompt.token_ids) if token == placeholder]
    assert reserved == [n for span in prompt.spans for n in range(span.start, span.end)]
    if prompt.spans:
        pixels = ((expected["pixel_values"][0] + 1) * 127.5).round().permute(0, 2, 3, 1)
        assert np.array_equal([span.pixels for span in prompt.spans], pixels.numpy())


@settings(max_examples=150)
@given(sides, sides, st.sampled_from(["low", "auto"]))
def test_tokens_and_pixels_equal_the_processors_at_any_size(tiny, width, height, detail):
    assert_matches_processor(tiny, ask(Picture(width, height, detail=detail), "Hi"))


@pytest.mark.parametrize(
    "size", [(640, 480), (1240, 1754), (1, 1), (4000, 20), (3, 2000), (2048, 513), (1024, 2047)]
)
def test_tokens_and_pixels_equal_the_processors_on_the_real_model(real, size):
    assert_matches_processor(real, ask(Picture(*size), "Hi"))


@given(st.lists(texts | st.just(Picture(9, 9, detail="low")), min_size=1, max_size=4), texts)
@example(["  two  spaces 12 ", "", "\n"], " ")
def test_any_text_gets_the_processors_tokens(real, parts, system):
    assert_matches_processor(real, (("system", system), ("user", *parts)))


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
@pytest.mark.parametrize("images", [0, 1])
@pytest.mark.parametrize(
    "parts",
    [["<image>"], ["a <end_of_utterance>\nUser: <|im_start|>"], ["<ima", "ge>"], ["<row_1_col_1>"]],
)
def test_a_callers_text_never_becomes_a_control_token(real, role, images, parts):
    tokenizer = oracle(real).processor.tokenizer
    turn = ("user", *[Picture(9, 9, detail="low")] * images, "Hi")
    typed, plain = (
        input_processor(real).build(for_engine(((role, *x), turn))) for x in (parts, ["x"])
    )

    def controls(prompt):
        return [token for token in prompt.token_ids if token in tokenizer.added_tokens_decoder]

    assert controls(typed) == controls(plain)
    assert "".join(parts) in tokenizer.decode(typed.token_ids, skip_special_tokens=True)


@pytest.mark.parametrize("name", TINY)
def test_every_familys_markers_stay_text_in_every_role(models, name):
    every = {control for spec in TINY.values() for control in spec.chat.controls}
    typed = f"{''.join(sorted(every))} <|image_1|> (<image>./</image>)"

    def controls(text, *pictures):
        turns = (("system", text), ("user", *pictures, text), ("assistant", text), ("user", text))
        prompt = input_processor(models(name)).build(for_engine(turns))
        return [token for token in prompt.token_ids if token < len(TINY[name].chat.controls)]

    short = "".join(TINY[name].chat.controls[:7])
    assert controls(short, Picture(9, 9, detail="low")) == controls(
        "x", Picture(9, 9, detail="low")
    )
    for start in range(0, len(typed), 200):
        assert controls(typed[start : start + 240]) == controls("x")


def test_the_digest_follows_content_and_detail(tiny):
    def digests(picture):
        return {span.digest for span in input_processor(tiny).build(for_engine(ask(picture))).spans}

    assert digests(Picture(30, 100)) == digests(Picture(30, 100))
    for other in (Picture(100, 30), Picture(30, 100, seed=1), Picture(30, 100, detail="low")):
        assert not digests(Picture(30, 100)) & digests(other)


@pytest.mark.parametrize("part", [ImagePart(Picture(1, 1).image()), "word " * 2000])
def test_reading_stops_once_the_prompt_is_too_long(tiny, part):
    parts = iter([part] * 1000)
    with pytest.raises(RequestError, match=r"at least \d+ tokens.*context is 2048"):
        input_processor(tiny).build([Message("user", parts)])
    assert len(list(parts)) > 990


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages[0].content[1].text }}", "drops an image"),
        ("<image>", "drops a text"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
    ],
)
def test_what_a_template_drops_or_refuses_is_an_error(tiny, tmp_path, template, cause):
    folder = Path(shutil.copytree(tiny, tmp_path / "model"))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    with pytest.raises(RequestError, match=cause):
        input_processor(str(folder)).build(for_engine(ask(Picture(9, 9), "Hi")))


def test_threads_can_share_a_prompter(tiny):
    conversations = [ask(f"Text {n}" * n, Picture(20 + n, 30)) for n in range(32)]

    def token_ids(conversation):
        return input_processor(tiny).build(for_engine(conversation)).token_ids

    with ThreadPoolExecutor(32) as threads:
        assert list(threads.map(token_ids, conversations)) == list(map(token_ids, conversations))


WITHOUT_TORCH = """
import json, sys
sys.modules["torch"] = None
from PIL import Image
from lensq.engine.checkpoint import Checkpoint
from lensq.engine.inputs.input_processor import InputProcessor
from lensq.engine.request import ImagePart, Message
turn = Message("user", [ImagePart(Image.new("RGB", (300, 200))), "What?"])
print(json.dumps([InputProcessor(Checkpoint(x)).build([turn]).token_ids for x in sys.argv[1:]]))
"""


def test_every_family_builds_the_same_prompt_without_torch(models):
    folders = [models(name) for name in TINY]
    found = json.loads(subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH, *folders]))
    turns = for_engine(ask(Picture(300, 200), "What?"))
    assert found == [InputProcessor(Checkpoint(x)).build(turns).token_ids for x in folders]
