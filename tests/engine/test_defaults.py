"""What a request gets when it names no length and no sampling setting."""

import json
import shutil
from dataclasses import replace

import pytest

from lensq.engine.request import ModelError, Sampling
from tests.support.engine_driver import Driver
from tests.support.oracles import oracle
from tests.support.samples import Picture, ask, for_engine

QUESTION = ask(Picture(40, 40, detail="low"), "Go on.")
ENDLESS = Sampling(ignore_eos=True)


def copy_with(tiny, folder, name, change):
    shutil.copytree(tiny, folder, dirs_exist_ok=True)
    stored = json.loads((folder / name).read_text())
    change(stored)
    (folder / name).write_text(json.dumps(stored))
    return str(folder)


def published_with(tiny, folder, **settings):
    return copy_with(tiny, folder, "generation_config.json", lambda x: x.update(settings))


def test_the_checkpoints_repetition_penalty_applies_as_in_transformers(tiny, tmp_path):
    model = published_with(tiny, tmp_path, repetition_penalty=1.5, do_sample=True, temperature=2.0)
    inputs, forty = oracle(model).inputs([for_engine(QUESTION)]), replace(ENDLESS, max_tokens=40)
    made = oracle(model).model.generate(
        **inputs, max_new_tokens=40, do_sample=False, eos_token_id=[], pad_token_id=0
    )
    driver = Driver(model)
    assert driver.answer(QUESTION, forty).token_ids == made[0, -40:].tolist()
    turned_off = driver.answer(QUESTION, replace(forty, repetition_penalty=1)).token_ids
    assert turned_off == Driver(tiny).answer(QUESTION, forty).token_ids != made[0, -40:].tolist()


@pytest.mark.parametrize(
    ("published", "same_as"),
    [
        ({"top_k": 3}, {"top_k": 3}),
        ({"top_p": 0.2, "top_k": 0}, {"top_p": 0.2}),
        ({"min_p": 0.5}, {"min_p": 0.5}),
        ({"top_k": 1, "top_p": 0.001}, {}),
    ],
)
def test_the_checkpoints_cuts_apply_when_a_request_samples(tiny, tmp_path, published, same_as):
    hot = replace(ENDLESS, max_tokens=20, temperature=1, seed=3)
    driver, plain = Driver(published_with(tiny, tmp_path, **published)), Driver(tiny)
    expected = plain.answer(QUESTION, replace(hot, **same_as)).token_ids
    assert driver.answer(QUESTION, hot).token_ids == expected
    uncut = replace(hot, top_k=0, top_p=1, min_p=0)
    assert driver.answer(QUESTION, uncut).token_ids == plain.answer(QUESTION, hot).token_ids


def test_a_senseless_published_setting_is_refused_at_start(tiny, tmp_path):
    with pytest.raises(ModelError, match=r"repetition_penalty 0 in generation_config\.json"):
        Driver(published_with(tiny, tmp_path, repetition_penalty=0))


@pytest.mark.slow
def test_an_answer_may_have_8192_tokens_and_holds_only_the_blocks_it_fills(tiny, tmp_path):
    def lengthen(config):
        config["text_config"]["max_position_embeddings"] = 10_000

    driver = Driver(copy_with(tiny, tmp_path, "config.json", lengthen), blocks=600)
    request_id = driver.add(QUESTION, ENDLESS)
    driver.engine.step()
    assert driver.scheduler.cache.pool.free >= 595
    answer = driver.finish()[request_id]
    assert len(answer.token_ids) == 8192
    assert answer.length_reason == "max_tokens"


def test_an_answer_that_fills_the_context_says_so(tiny):
    answer = Driver(tiny, blocks=6).answer(QUESTION, ENDLESS)
    assert len(answer.prompt_token_ids) + len(answer.token_ids) == 6 * 16
    assert answer.length_reason == "context"
