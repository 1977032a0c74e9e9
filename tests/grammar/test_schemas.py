"""JSON schemas, from the caller's text to the engine's answers."""

import calendar
import datetime
import json
import random
import re
import uuid
from dataclasses import replace
from decimal import Decimal
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pytest
from PIL import Image
from pydantic import BaseModel, Field, create_model

from benchmarks.random_models.sizes import TINY
from examples.photos import photo_paths
from lensq.client.client import _checked
from lensq.engine.checkpoint import Checkpoint
from lensq.engine.inputs.vocabulary import Vocabulary
from lensq.engine.models.family import family_of
from lensq.engine.request import ImagePart, Message, Request, RequestError, Sampling
from lensq.grammar import schemas
from lensq.grammar.masks import Grammars
from lensq.protocol.errors import JobError
from tests.support.engine_driver import Driver, seen
from tests.support.samples import Picture, ask, assert_same, reference

SHORT = {"type": "string", "maxLength": 12}
QUESTION = ask(Picture(40, 40, detail="low"), "As JSON:")


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(default=9, ge=0, le=9, description="What is left")


class Dog(BaseModel):
    kind: Literal["dog"]
    puppy: Dog | None = None


class Record(BaseModel):
    format: Annotated[str, Field(max_length=5)] | None
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    seen: datetime.date
    id: uuid.UUID
    size: tuple[Annotated[int, Field(gt=0, lt=50)], bool]


def record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields)}


SMALL = record(name=SHORT, mood={"enum": ["<image>", "é🦜"]}, sure={"type": "boolean"})


def text_of(schema):
    return json.dumps(schema).encode()


def allowed(mask):
    bits = np.unpackbits(np.frombuffer(mask.allowed(), np.uint8), bitorder="little")
    return np.flatnonzero(bits).tolist()


def walk(vocabulary, mask, pick):
    """The answer of a model that picks this way from the tokens it is allowed."""
    tokens = [pick(allowed(mask))]
    while not mask.take(tokens[-1]):
        forced, free = mask.forced(), allowed(mask)
        assert not forced or free == forced[:1]
        tokens.append(pick(free))
        assert len(tokens) < 2000
    return vocabulary.say(tokens).decode()


@pytest.fixture(scope="module")
def driver(tiny):
    driver = Driver(tiny)
    driver.grammars = Grammars(driver.engine.vocabulary)
    return driver


def accepts(driver, schema, text):
    schemas.check(text_of(schema))
    mask = driver.grammars.mask(text_of(schema))
    try:
        return [mask.take(token) for token in driver.engine.vocabulary.tokens_of(text)][-1]
    except RequestError:
        return False


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in TINY if name != "awq"])
def test_every_family_meets_a_schema_and_ends_on_its_closing_brace(models, name):
    driver = Driver(models(name))
    vocabulary, hot = driver.engine.vocabulary, Sampling(temperature=2, seed=1, n=4)
    answer = driver.answer(QUESTION, hot, mask=Grammars(vocabulary).mask(text_of(SMALL)))
    for choice in (answer, *answer.others):
        jsonschema.validate(json.loads(choice.text), SMALL)
        assert choice.finish_reason == "stop"
        assert vocabulary.say(choice.token_ids[-1:]).endswith(b"}")


@pytest.mark.parametrize("name", ["phi", "minicpm"])
def test_no_control_or_spare_token_is_in_a_string_and_any_end_token_ends_a_number(models, name):
    checkpoint = Checkpoint(models(name))
    known = len(checkpoint.tokenizer)
    vocabulary = Vocabulary(
        checkpoint, family_of(checkpoint).image_processor.end_tokens, size=known + 45
    )
    grammars, controls = Grammars(vocabulary), set(range(len(TINY[name].chat.controls)))
    string, number = (grammars.mask(text_of({"type": x})) for x in ("string", "integer"))
    string.take(*vocabulary.tokens_of('"'))
    number.take(*vocabulary.tokens_of("7"))
    assert len(allowed(string)) > 200
    assert set(allowed(string)) <= set(range(known)) - controls
    assert controls & set(allowed(number)) == vocabulary.end_tokens
    assert len(vocabulary.end_tokens) == 2


def test_whatever_a_model_picks_pydantic_accepts(driver):
    schema, kinds = text_of(Record.model_json_schema()), set()
    schemas.check(schema)
    for seed in range(40):
        pick = random.Random(seed).choice
        text = walk(driver.engine.vocabulary, driver.grammars.mask(schema), pick)
        kinds.add(Record.model_validate_json(text).pet.kind)
    assert kinds == {"cat", "dog"}


def test_a_model_that_always_prefers_whitespace_still_finishes(driver):
    vocabulary = driver.engine.vocabulary

    def blankest(tokens):
        return max(
            tokens, key=lambda x: (vocabulary.spell(x) == b"\n", vocabulary.spell(x).isspace())
        )

    schema = record(a={"type": "boolean"}, b={"type": "null"})
    text = walk(vocabulary, driver.grammars.mask(text_of(schema)), blankest)
    jsonschema.validate(json.loads(text), schema)
    assert max(map(len, re.findall(r"\s+", text))) == 33


@pytest.mark.parametrize("style", [{}, {"separators": ",:"}, {"indent": 4}, {"indent": "\t"}])
def test_ordinary_spacing_is_left_to_the_model(driver, style):
    text = json.dumps({"a": [{"b": 1}, []], "c": "d  e"}, **style)
    assert accepts(driver, {"type": "object"}, text)
    assert accepts(driver, {"type": "object"}, f" {text}")


def test_only_days_and_seconds_that_exist_are_allowed(driver):
    def date(text, kind="date"):
        return accepts(driver, {"type": "string", "format": kind}, f'"{text}"')

    years = [*range(1890, 2030), 1200, 1600, 2100]
    assert [x for x in years if date(f"{x}-02-29")] == list(filter(calendar.isleap, years))
    days = ["2023-02-28", "2023-12-31", "2023-04-31", "0000-01-01"]
    assert list(map(date, days)) == [True, True, False, False]
    assert [date(f"2024-02-29T23:59:{x}Z", "date-time") for x in (59, 60)] == [True, False]


ONE = record(a={"type": "null"})


@pytest.mark.parametrize(
    ("schema", "text", "verdict"),
    [
        (ONE, '{"a":null,"b":1}', False),
        (ONE | {"additionalProperties": True}, '{"a":null,"b":1}', True),
        (ONE | {"required": ["a", "b"]}, '{"a":null,"b":1}', True),
        ({"allOf": [ONE, record(b={"type": "integer"})]}, '{"a":null,"b":1}', True),
        (ONE | {"anyOf": [record(b={"type": "integer"})]}, '{"a":null,"b":1}', True),
        (record(a={"const": {"title": None}}), '{"a":{"title":null}}', True),
        (record(title={"type": "number", "format": "float", "x-unit": "m"}), '{"title":1.5}', True),
        ({"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, '"-1.50"', True),
    ],
)
def test_an_object_has_only_its_listed_fields_unless_the_schema_says_more(
    driver, schema, text, verdict
):
    assert accepts(driver, schema, text) == verdict


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (record(foo="bar"), "#/properties/foo must be a schema"),
        (record(a={"type": "string", "minLenght": 3}), "#/properties/a/minLenght is not a keyword"),
        ({"name": "x", "schema": ONE}, "#/name is not a keyword"),
        ({"$defs": {"a": {"type": "array", "uniqueItems": True}}}, "#/$defs/a/uniqueItems"),
        ({"anyOf": [{"type": "string", "nullable": True}]}, "#/anyOf/0/nullable"),
        ({"x-guidance": {"lenient": True}}, "x-guidance"),
        ({"type": "integer", "format": "int32"}, "#/format must be one of"),
        ({"enum": [[2**60 + 1]]}, "beyond 2^53"),
        ({"type": "text"}, "Invalid type: text"),
        ({"type": "object", "required": True}, "'required'"),
        ({"type": "string", "pattern": "(?=a)b"}, "look-ahead"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"oneOf": [ONE, record(b=SHORT) | {"required": []}]}, "oneOf"),
        ({"$ref": "#/$defs/missing"}, "/$defs/missing"),
        ({"$ref": "other.json"}, "other.json"),
        ({"$defs": {f"{n}": {"$ref": f"#/$defs/{n + 1}"} for n in range(501)}}, "500 different"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(schema, cause):
    with pytest.raises(JobError, match=re.escape(cause)):
        schemas.check(text_of(schema))


@pytest.mark.parametrize(
    "field",
    [
        {"type": "text"},
        {"type": "string", "pattern": "(?=a)b"},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"oneOf": [{"type": "integer"}, {"type": "number"}]},
        {"$ref": "#/$defs/missing"},
    ],
)
def test_what_the_compiler_refuses_is_named_by_its_field(field):
    schema = record(a={"$ref": "#/$defs/a"}, b=record(c=SHORT, total=field)) | {"$defs": {"a": ONE}}
    with pytest.raises(JobError, match="#/properties/b/properties/total: "):
        schemas.check(text_of(schema))


# As pydantic 2.12 and 2.13 end the pattern, with a value that is allowed and one that is not.
DECIMALS = [
    ({}, r"\d*\.?\d*$", "-1234.5678", "1.2.3"),
    ({"decimal_places": 2}, r"\d*\.?\d{0,2}0*$", "1234.56", "1.234"),
    ({"decimal_places": 0}, r"\d*\.?\d{0,0}0*$", "12", "1.5"),
    ({"max_digits": 4}, r"(?:\d{0,4}|(?=[\d.]{1,5}0*$)\d*\.\d*0*$)", "1.234", "12.345"),
    (
        {"max_digits": 10, "decimal_places": 2},
        r"(?:\d{0,8}|(?=[\d.]{1,11}0*$)\d{0,8}\.\d{0,2}0*$)",
        "99999999.99",
        "100000000",
    ),
    (
        {"max_digits": 5, "decimal_places": 2, "ge": 0},
        r"(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)",
        "12.5",
        "-1",
    ),
    (
        {"max_digits": 2, "decimal_places": 2},
        r"(?:\d{0,0}|(?=[\d.]{1,3}0*$)\d{0,0}\.\d{0,2}0*$)",
        "0.25",
        "1.5",
    ),
    (
        {"max_digits": 36, "decimal_places": 18},
        r"(?:\d{0,18}|(?=[\d.]{1,37}0*$)\d{0,18}\.\d{0,18}0*$)",
        "1.000000000000000001",
        "1.0000000000000000001",
    ),
]


@pytest.mark.parametrize(("limits", "ending", "good", "bad"), DECIMALS)
@pytest.mark.parametrize("writer", ["pydantic", "client"])
def test_a_decimal_is_held_to_what_pydantic_accepts(driver, writer, limits, ending, good, bad):
    model = create_model("Money", v=(Decimal | None, Field(**limits)))
    schema = model.model_json_schema()
    schema["properties"]["v"]["anyOf"][1]["pattern"] = r"^(?!^[-+.]*$)[+-]?0*" + ending
    if writer == "client":
        schema = _checked({"schema": model}).schema_

    def allows(value):
        return any(accepts(driver, schema, f'{{"v":{x}}}') for x in (value, f'"{value}"'))

    assert allows(good)
    assert not any(map(allows, [bad, "$1", "NaN", "1e999"]))
    for seed in range(25):
        mask = driver.grammars.mask(text_of(schema))
        model.model_validate_json(walk(driver.engine.vocabulary, mask, random.Random(seed).choice))


def test_a_schema_that_leads_nowhere_fails_alone(driver):
    stuck = driver.add(QUESTION, Sampling(n=2), mask=driver.grammars.mask(b'{"$ref":"#"}'))
    plain = driver.add(QUESTION)
    outcomes = driver.finish()
    assert_same(seen(outcomes[plain]), reference(driver.model, QUESTION))
    failure = outcomes[stuck].error
    assert failure.code == "invalid_schema"
    assert "no JSON satisfies it" in failure.message


def test_forced_tokens_save_steps_and_change_no_token(driver, monkeypatch):
    monkeypatch.setattr(driver.engine, "_histories", None)  # drafts would save steps too

    def answer(**settings):
        sampling = replace(Sampling(temperature=1, seed=3, frequency_penalty=1), **settings)
        driver.add(QUESTION, sampling, mask=driver.grammars.mask(text_of(SMALL)))
        steps = 1
        while not (ended := driver.engine.step()):
            steps += 1
        return ended[0], steps

    (quick, few), (slow, many) = answer(), answer(top_logprobs=0)
    assert quick.token_ids == slow.token_ids
    assert few < many == len(slow.token_ids) == len(slow.logprobs)
    for limit in range(1, 12):
        cut, _ = answer(max_tokens=limit)
        assert cut.token_ids == slow.token_ids[:limit]
        assert cut.finish_reason == "length"


@pytest.mark.slow
def test_real_weights_meet_every_schema_in_fifty_sampled_runs_and_name_the_cat(real):
    several = [
        record(animal=SHORT, outdoors={"type": "boolean"}),
        record(count={"type": "integer", "maximum": 20000000000}, day={"format": "date"} | SHORT),
        {"type": "array", "items": {"enum": ["fur", "eyes", "ears"]}, "minItems": 2, "maxItems": 3},
        record(pet={"anyOf": [record(age={"type": "number"}), {"type": "null"}]}),
        record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{2}$"}),
    ]
    driver, photo = Driver(real), Image.open(photo_paths()[1])
    grammars = Grammars(driver.engine.vocabulary)

    def prompt(question):
        return driver.input_processor.build([Message("user", [ImagePart(photo, "low"), question])])

    labels = ("Dog.", "Cat.", "Cattle egret.")
    driver.engine.add(Request("labels", prompt("Which animal is this?"), labels=labels))
    for n, schema in enumerate(several):
        request = Request(str(n), prompt("As JSON:"), Sampling(36, temperature=1, seed=n, n=10))
        driver.engine.add(request, grammars.mask(text_of(schema)))
    outcomes = driver.finish()
    assert outcomes["labels"].labels["Cat."] > 0.9
    for n, schema in enumerate(several):
        first = outcomes[str(n)]
        completed = [x.text for x in (first, *first.others) if x.finish_reason == "stop"]
        assert len(completed) >= 4
        for text in completed:
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
