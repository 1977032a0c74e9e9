from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from lensq.protocol.chat import ChatRequest
from lensq.protocol.format_hint import (
    FIELDS_HEADING,
    NO_LABEL,
    label_hint,
    neutral_spellings,
    schema_hint,
)
from lensq.protocol.recipe import Recipe
from lensq.workers.adapter import prompt_task_of

URL = "https://images.example/a.png"


class Line(BaseModel):
    item: str
    cents: int = Field(description="The price,\n  in cents")


class Invoice(BaseModel):
    """A supplier's invoice."""

    ref: str = Field(description="The invoice number")
    state: Literal["paid", "open"] | None
    lines: list[Line]
    discount: Line | None


def said(request):
    """All the text that the model is given."""
    turns = prompt_task_of(request, [b""], "").turns
    return "|".join(part for _, parts, _ in turns for part in parts if isinstance(part, str))


def chat(**fields):
    content = [{"type": "image_url", "image_url": {"url": URL}}, {"type": "text", "text": "What?"}]
    return ChatRequest.model_validate(
        {"model": "m", "messages": [{"role": "user", "content": content}], **fields}
    )


def formatted(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


def recipe(**fields):
    return Recipe.model_validate({"prompt": "What?", **fields}).request(url=URL)


def test_fields_are_listed_with_their_meaning_and_a_shared_part_is_listed_once():
    assert schema_hint(Invoice.model_json_schema()).text.splitlines() == [
        "A supplier's invoice.",
        FIELDS_HEADING,
        '- "ref" (The invoice number)',
        '- "state" (one of: paid, open)',
        '- "lines"',
        '  - "item"',
        '  - "cents" (The price, in cents)',
        '- "discount"',
    ]


@pytest.mark.parametrize("make", [chat, recipe])
def test_labels_reach_the_model_once_unless_the_hint_is_off(make):
    assert said(make(labels=["owl", "sea lion"])).count("sea lion") == 1
    assert said(make(labels=["owl", "sea lion"], format_hint=False)) == "What?"


def test_a_prompt_that_names_every_label_stays_as_it_is():
    prompt = "Answer 1 for a cat, and 0 otherwise."
    assert said(recipe(prompt=prompt, labels=["0", "1"])) == prompt
    assert said(recipe(prompt=prompt, labels=["cat", "other"])).endswith("with the letter.")


def test_yes_and_no_with_a_third_label_are_not_lettered():
    assert label_hint(("Unsure", "NO", "YES")).text == "Please answer yes, no or unsure."


def test_a_small_model_reads_a_schema_whole_unless_it_is_long():
    (wording,) = schema_hint({"description": "Größe"}, "A shoe.").small
    assert wording.after == '\nA shoe.\nFollow this JSON schema: {"description": "Größe"}'
    assert not schema_hint({"description": "A number", "enum": [*range(1000)]}).small


def test_the_model_may_choose_no_label_unless_one_is_a_catch_all():
    assert f"C. {NO_LABEL}" in label_hint(("cat", "dog")).text
    assert NO_LABEL not in label_hint(("cat", "Other")).text


def test_an_array_is_asked_for_as_an_array():
    assert "array" in schema_hint({"type": "array", "items": Line.model_json_schema()}).text


def test_descriptions_reach_the_model_once_unless_the_hint_is_off():
    schema = Invoice.model_json_schema()
    for make, fields in (
        (chat, {"response_format": formatted(schema)}),
        (recipe, {"schema": schema}),
    ):
        assert said(make(**fields)).count("The invoice number") == 1
        assert said(make(**fields, format_hint=False)) == "What?"


def test_a_schema_without_descriptions_changes_a_recipes_prompt_but_not_a_chat_requests():
    schema = {"type": "object", "properties": {"description": {"type": "string"}}}
    assert said(chat(response_format=formatted(schema))) == "What?"
    assert said(recipe(schema=schema)) == f'What?\n{FIELDS_HEADING}\n- "description"'


@given(
    st.sampled_from([("yes", "no"), ("cat", "cat food", "dog")]),
    st.sampled_from([str.upper, str.capitalize, str.title]),
    st.sampled_from(["", "."]),
)
def test_the_callers_spelling_does_not_change_the_hint(labels, case, stop):
    assert label_hint(tuple(case(x) + stop for x in labels)) == label_hint(labels)


@pytest.mark.parametrize(
    ("labels", "letters"),
    [(("cat", "dog", "x"), "ABC"), (("B.", "A."), ""), (tuple(map(str, range(26))), "")],
)
def test_labels_get_letters_unless_there_are_too_many_or_a_letter_is_a_label(labels, letters):
    hint = label_hint(labels)
    assert hint.letters == letters
    assert all(label.rstrip(".").lower() in hint.text for label in labels)


@pytest.mark.parametrize("labels", [("iPhone", "TV", "sofa"), ("US", "us"), ("US", "UK")])
def test_capitals_that_carry_meaning_stay(labels):
    assert neutral_spellings(labels) == list(labels)


KEYS = st.sampled_from(["properties", "items", "anyOf", "$ref", "description", "enum", "a"])
LEAVES = st.sampled_from([None, True, 3, "text", "#", "#/properties", "#/a/0"])


@given(
    st.dictionaries(KEYS, st.recursive(LEAVES, lambda x: st.lists(x) | st.dictionaries(KEYS, x)))
)
def test_any_json_gives_a_hint_no_longer_than_a_few_times_itself(schema):
    assert len(schema_hint(schema).text) <= len(FIELDS_HEADING) + 4 * len(str(schema))
