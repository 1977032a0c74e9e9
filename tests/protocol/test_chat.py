import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from lensq.protocol.chat import ChatRequest
from lensq.protocol.errors import describe

LABELS, OBJECT = {"labels": ["a", "b"]}, {"response_format": {"type": "json_object"}}

names = st.sampled_from(["tools", "store", "schema", "z", "a"])
values = st.recursive(
    st.sampled_from([None, False, 0, 1.0, "", "é"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=4),
)


def read(**fields):
    body = {"messages": [{"role": "user", "content": "Hi"}]} | fields
    return ChatRequest.model_validate_json(json.dumps(body))


def held_to(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def test_a_prediction_is_cut_to_64_000_characters_and_is_not_stored_if_absent():
    parts = [{"type": "text", "text": letter * 40_000} for letter in "ab"]
    request = read(prediction={"type": "content", "content": parts})
    assert request.prediction.text == "a" * 40_000 + "b" * 24_000
    assert "prediction" not in read(prediction=None).model_dump_json(exclude_defaults=True)


def nested(depth):
    return {"items": nested(depth - 1)} if depth > 1 else {}


@given(st.dictionaries(names, values))
def test_a_stored_schema_keeps_its_nulls_and_its_order(schema):
    stored = read(**held_to(schema)).model_dump_json(exclude_defaults=True)
    again = ChatRequest.model_validate_json(stored).schema_text()
    assert again.decode() == json.dumps(schema, separators=",:", ensure_ascii=False)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (LABELS | OBJECT, "labels cannot be combined with response_format"),
        (LABELS | {"stop": "x"}, "labels cannot be combined with stop"),
        (LABELS | {"n": 2}, "labels cannot be combined with n"),
        (LABELS | {"temperature": 1}, "labels cannot be combined with a temperature"),
        (OBJECT | {"ignore_eos": True}, "response_format cannot be combined with ignore_eos"),
        ({"labels": ["a", "a"]}, "labels: a label may be listed only once"),
        ({"labels": ["a", " b"]}, "labels: a label may not begin or end with white space"),
        ({"labels": [str(n) for n in range(257)]}, "at most 256"),
        ({"labels": [f"{n:200}".replace(" ", "x") for n in range(90)]}, "16 KiB together"),
        ({"response_format": {"type": "json_schema"}}, "json_schema go together"),
        (held_to(nested(65)), "may nest 64"),
        (held_to({"description": "x" * 2**18}), "256 KiB"),
        (held_to({"maximum": float("inf")}), "must be finite"),
        ({"n": 17}, "n: "),
        ({"chat_template_kwargs": {"a": "x" * 2**14}}, "chat_template_kwargs: it may have 16 KiB"),
        ({"logit_bias": {"cat": 1}}, "logit_bias.cat"),
        ({"logit_bias": {"1": 101}}, "logit_bias.1"),
        ({"tool_choice": "required"}, "does not support tool_choice"),
    ],
)
def test_contradictions_and_excess_are_refused_by_name(fields, cause):
    with pytest.raises(ValidationError) as refused:
        read(**fields)
    assert cause in describe(refused.value.errors()[0]).message


@pytest.mark.parametrize(
    "name",
    ["max_tokens", "max_completion_tokens", "max_pixels", "n", "seed", "top_k", "top_logprobs"],
)
def test_a_whole_number_may_be_written_with_a_point(name):
    assert repr(getattr(read(logprobs=True, **{name: 4.0}), name)) == "4"
    for wrong in (4.5, True, "4"):
        with pytest.raises(ValidationError, match=name):
            read(logprobs=True, **{name: wrong})


def test_a_setting_that_turns_the_checkpoints_off_is_stored():
    stored = read(repetition_penalty=1, top_p=1, top_k=0).model_dump_json(exclude_defaults=True)
    again = ChatRequest.model_validate_json(stored)
    assert again.repetition_penalty == 1
    assert again.top_p == 1
    assert again.top_k == 0


def test_what_asks_for_nothing_goes_with_anything():
    idle = {"n": 1, "top_p": 1, "stop": [], "logit_bias": {}, "presence_penalty": 0, "tools": []}
    request = read(**LABELS, **idle, temperature=0, response_format={"type": "text"})
    assert request.labels == ["a", "b"]
    assert (request.wants_json) is False
    assert read(**idle, **held_to(nested(64))).wants_json
