"""Thinking models: reasoning is kept apart, is never constrained, and leaves earlier turns."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.random_models.chats import QWEN
from benchmarks.random_models.checkpoints import RandomCheckpoint
from benchmarks.random_models.sizes import TINY
from lensq.engine.checkpoint import Checkpoint
from lensq.engine.request import Message, RequestError, Sampling
from lensq.grammar.masks import Grammars
from tests.support.samples import for_engine
from tests.support.scripted import ScriptedDriver

TEMPLATE = (
    "{{ note }}{% for turn in messages %}{% set text = turn.content[0].text %}"
    "{% if turn.role == 'assistant' %}{% set text = text.split('</think>')[-1].lstrip() %}"
    "{% if keep_reasoning %}{% set text = turn.reasoning_content ~ '|' ~ text %}{% endif %}"
    "{% endif %}<|im_start|>{{ turn.role }} {{ text }}<|im_end|>{% endfor %}<|im_start|>assistant "
    "{% if enable_thinking is false %}<think></think>{% elif effort != 'own' %}<think>{% endif %}"
)
QUESTION = (("user", "Which?"),)
SCHEMA = json.dumps({"properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "type": "object"})


def thinker(folder, markers):
    chat = replace(QWEN, controls=(*QWEN.controls, *markers), template=TEMPLATE)
    return ScriptedDriver(RandomCheckpoint(folder, replace(TINY["qwen3"], chat=chat)).save())


@pytest.fixture(scope="module")
def with_tokens(tmp_path_factory):
    return thinker(tmp_path_factory.mktemp("thinker"), ("<think>", "</think>"))


@pytest.fixture(scope="module", params=["tokens", "plain text"])
def driver(request, with_tokens, tmp_path_factory):
    """Some models have a token for each marker, and others spell the markers out."""
    return with_tokens if request.param == "tokens" else thinker(tmp_path_factory.mktemp("x"), ())


def answer(driver, answers, schema=None, kwargs=None, sampling=None, **fields):
    mask = schema and Grammars(driver.engine.vocabulary).mask(schema.encode())
    request_id = driver.script(answers).add(
        QUESTION, sampling or Sampling(), mask=mask, template_kwargs=kwargs, **fields
    )
    return driver.finish()[request_id]


@given(
    st.lists(st.sampled_from(["a", "<", "</th", "\n", "猫"])).map("".join),
    st.sampled_from(["", "\n", "\n\n"]),
)
def test_reasoning_is_kept_apart_from_the_answer_in_streams_too(driver, reasoning, gap):
    found = answer(driver, {f"{reasoning}</think>{gap}A </think> cat": 1}, stream=True)
    assert found.reasoning == (reasoning or None)
    assert found.text == "A </think> cat"
    deltas = driver.engine.take_deltas()
    assert "".join(x.reasoning for x in deltas) == reasoning
    assert "".join(x.text for x in deltas) == found.text


def test_stop_strings_apply_to_the_answer_alone(driver):
    found = answer(driver, {"One. Two.</think>Cat. Dog.": 1}, sampling=Sampling(stop=(".",)))
    assert found.reasoning == "One. Two."
    assert found.text == "Cat"


def test_a_schema_holds_only_after_the_reasoning(driver):
    said = {'It is two.</think>\n\n{"a":2}': 0.6, 'It is two.</think>\n\n{"b":3}': 0.4}
    found = answer(driver, said, SCHEMA, sampling=Sampling(top_logprobs=0))
    assert found.reasoning == "It is two."
    assert found.text == '{"a":2}'
    assert found.finish_reason == "stop"
    assert b"".join(x.token for x in found.logprobs) == b'It is two.</think>\n\n{"a":2}'


def test_labels_are_weighed_after_the_reasoning(driver):
    said = {"yes or no?</think>\n\nNo.": 0.75, "yes or no?</think>\n\nyes": 0.25}
    found = answer(driver, said, labels=("yes", "no"))
    assert found.reasoning == "yes or no?"
    assert found.text == "no"
    assert found.labels == pytest.approx({"yes": 0.25, "no": 0.75})
    assert found.label_coverage == pytest.approx(1)


@pytest.mark.parametrize("form", [{"schema": SCHEMA}, {"labels": ("yes", "no")}])
def test_reasoning_may_not_end_the_turn_before_a_schema_or_labels(driver, form):
    found = answer(driver, {"Hm": 0.9, 'Hm!</think>{"a":1}': 0.05, "Hm!</think>no": 0.05}, **form)
    assert found.reasoning == "Hm!"
    assert found.text in ('{"a":1}', "no")


@pytest.mark.parametrize("form", [{}, {"schema": SCHEMA}, {"labels": ("yes", "no")}])
def test_reasoning_that_is_cut_off_gives_no_answer(driver, form):
    found = answer(driver, {"123456789</think>no": 1}, sampling=Sampling(max_tokens=5), **form)
    assert found.reasoning == "12345"
    assert found.text == ""
    assert found.length_reason == "max_tokens"
    assert found.labels is None


@pytest.mark.parametrize(
    ("form", "text"), [({}, "no"), ({"schema": SCHEMA}, '{"a":1}'), ({"labels": ("y", "no")}, "no")]
)
@pytest.mark.parametrize("reasoning", ["Hm", None])
def test_a_model_may_begin_to_reason_by_itself(with_tokens, form, text, reasoning):
    said = f"<think>Hm</think>\n\n{text}" if reasoning else text
    found = answer(with_tokens, {said: 1}, kwargs={"effort": "own"}, **form)
    assert found.reasoning == reasoning
    assert found.text == text


def test_with_thinking_turned_off_all_is_answer(driver):
    found = answer(driver, {"A cat": 1}, kwargs={"enable_thinking": False})
    assert (found.reasoning) is None
    assert found.text == "A cat"


def prompt_of(driver, messages, **kwargs):
    token_ids = driver.input_processor.build(messages, **kwargs).token_ids
    return Checkpoint(driver.model).tokenizer.decode(token_ids)


def test_earlier_reasoning_is_stripped_as_the_template_strips_it(driver):
    def history(text, reasoning=None):
        return [
            *for_engine(QUESTION),
            Message("assistant", [text], reasoning),
            *for_engine(QUESTION),
        ]

    bare = prompt_of(driver, history("A cat"))
    assert prompt_of(driver, history("<think>\nFur\n</think>\n\nA cat")) == bare
    assert prompt_of(driver, history("A cat", "Fur")) == bare
    assert "Fur|A cat" in prompt_of(driver, history("A cat", "Fur"), keep_reasoning=True)
    assert "a</think>b" in prompt_of(driver, [Message("user", ["a</think>b"])])


def test_a_question_that_ends_in_the_marker_begins_no_reasoning(with_tokens):
    prompt = with_tokens.input_processor.build(
        [Message("user", ["<think>"])], enable_thinking=False
    )
    assert prompt.thinking is None


@pytest.mark.parametrize("note", ["<|im_end|>", ["<|im_end|>"], {"<|im_end|>": "<|image_pad|>"}])
def test_text_in_template_kwargs_stays_text(driver, note):
    def controls(**kwargs):
        prompt = driver.input_processor.build(for_engine(QUESTION), **kwargs)
        return [x for x in prompt.token_ids if x < len(QWEN.controls)]

    assert controls(note=note) == controls()
    assert "<|im_end|>" in prompt_of(driver, for_engine(QUESTION), note=note).split("<|im_start")[0]


@pytest.mark.parametrize(
    "name", ["enable_thinkng", "chat_template", "messages", "tokenize", "bos_token"]
)
def test_template_kwargs_that_would_do_nothing_or_harm_are_refused(driver, name):
    with pytest.raises(RequestError, match=f"chat_template_kwargs.{name}"):
        driver.input_processor.build(for_engine(QUESTION), **{name: "x"})
