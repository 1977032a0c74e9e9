"""From a caller's JSON schema to llguidance's grammar. Each keyword is honoured or refused."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from lensq.protocol.decimals import rewrite_decimal
from lensq.protocol.errors import JobError

LIMITS = LLParserLimits(verbose_errors=False)  # verbose ones would quote the answer so far
MAX_REFERENCES = 500  # llguidance follows a chain of them on its stack
LOCATE_SECONDS = 1  # to find the field that llguidance refused
WHITESPACE = r" |\n[ \t]{0,32}"  # between two of JSON's tokens: a space, or an indented line

_ONE_SCHEMA = {"items", "additionalItems", "additionalProperties"}
_LISTED_SCHEMAS = {"items", "prefixItems", "anyOf", "oneOf", "allOf"}
_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_RULES = {
    *("type", "enum", "const", "$ref", "$id", "$anchor", "$schema", "required", "pattern"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "format"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
}
_HONOURED = _ONE_SCHEMA | _LISTED_SCHEMAS | _NAMED_SCHEMAS | _RULES
_NOTES = {
    *("title", "description", "default", "example", "examples", "$comment", "deprecated"),
    *("readOnly", "writeOnly", "discriminator"),
}
_ASKS_NOTHING: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "nullable": (False,),
    "propertyNames": ({"type": "string"},),
    "format": ("float", "double", "path", "password"),
}
_FORMATS = (
    *("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
)
# llguidance's formats allow 29 February in any year, the year 0 and leap seconds. Parsers do not.
_FOURTH = "([2468][048]|[13579][26])"
_DAY = (
    r"([1-9]\d{3}-((0[13-9]|1[0-2])-\d\d|02-([01]\d|2[0-8]))"
    rf"|([1-9]\d(0[48]|{_FOURTH})|{_FOURTH}00)-02-29)"
)
_CLOCK = r"\d\d:\d\d:[0-5]"
_CALENDAR = {"date": f"^{_DAY}", "time": f"^{_CLOCK}", "date-time": f"^{_DAY}T{_CLOCK}"}


def grammar_of(text: bytes) -> str:
    """Raises `JobError`."""
    schema = json.loads(text)
    parts = [part for _, part in _tidy(schema, "#")]
    if len({str(part["$ref"]) for part in parts if "$ref" in part}) > MAX_REFERENCES:
        raise refusal(f"it may have {MAX_REFERENCES} different $ref at most")
    combined = any(map(_combines, parts))
    for part in parts:
        _split_by_tag(part, schema)
        if part.get("format") in _CALENDAR and isinstance(part.setdefault("allOf", []), list):
            part["allOf"].append({"pattern": _CALENDAR[part["format"]]})
    # A closed object can meet one option of a oneOf, and yet two of the caller's open ones.
    if not (combined or any("oneOf" in part for part in parts)):
        for part in parts:
            _close(part)
    schema["x-guidance"] = {"whitespace_pattern": WHITESPACE}
    start = "start: /[ \\n]/? @answer"  # many models begin their answer with a space
    grammars = [{"lark_grammar": start}, {"name": "answer", "json_schema": schema}]
    return json.dumps({"grammars": grammars})


def check(text: bytes) -> None:
    """Compile the schema, which may take any time or memory. Raises `JobError`."""
    if cause := _fault_of(text):
        place = _place_of(cause, json.loads(text))
        raise refusal(cause if place == "#" else f"{place}: {cause}")


def refusal(cause: str) -> JobError:
    cause = " ".join(cause.removesuffix("<non-verbose/>").split()).partition(" Enable '")[0]
    return JobError("invalid_schema", f"the schema cannot be enforced: {cause[:500]}")


def _fault_of(text: bytes) -> str | None:
    failed, remarks = LLMatcher.validate_grammar_with_warnings(grammar_of(text), limits=LIMITS)
    return remarks[0] if failed or remarks else None


def _place_of(cause: str, root: dict[str, Any]) -> str:
    """llguidance names no field, so find the innermost schema that has the same fault alone."""
    deadline = time.monotonic() + LOCATE_SECONDS
    definitions = {name: root[name] for name in ("$defs", "definitions") if name in root}
    for place, part in [*_tidy(root, "#")][:-1]:
        if time.monotonic() > deadline:
            break
        text = json.dumps(part)
        own = _fault_of((json.dumps(definitions | part) if '"$ref"' in text else text).encode())
        if own and own.partition(":")[0] == cause.partition(":")[0]:
            return place
    return "#"


def _tidy(schema: Any, place: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Drop notes, refuse what llguidance would pass over, and yield each schema, inner first."""
    if isinstance(schema, bool):
        return
    if not isinstance(schema, dict):
        raise refusal(f'{place} must be a schema, such as {{"type": "string"}}')
    rewrite_decimal(schema)
    for keyword, value in list(schema.items()):
        own = f"{place}/{keyword}"
        is_note = keyword in _NOTES or (keyword.startswith("x-") and keyword != "x-guidance")
        if is_note or value in _ASKS_NOTHING.get(keyword, ()):
            del schema[keyword]
        elif keyword not in _HONOURED:
            raise refusal(f"{own} is not a keyword that lensq supports")
        elif keyword == "format" and value not in _FORMATS:
            raise refusal(f"{own} must be one of {', '.join(_FORMATS)}")
        elif keyword in ("const", "enum") and _has_inexact_integer(value):
            raise refusal(f"{own} has an integer beyond 2^53")
        for name, inner in _within(keyword, value):
            yield from _tidy(inner, own + name)
    yield place, schema


def _within(keyword: str, value: Any) -> list[tuple[str, Any]]:
    if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
        return [(f"/{name}", inner) for name, inner in value.items()]
    if keyword in _LISTED_SCHEMAS and isinstance(value, list):
        return [(f"/{index}", inner) for index, inner in enumerate(value)]
    return [("", value)] if keyword in _ONE_SCHEMA else []


def _has_inexact_integer(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_inexact_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > 2**53


def _combines(schema: dict[str, Any]) -> bool:
    """Whether several schemas describe one object, so that none of them lists all its fields."""
    ways = [x for x in ("anyOf", "oneOf", "allOf", "$ref") if x in schema]
    own = bool(schema.keys() & {"properties", "required", "minProperties"})
    joined = schema.get("allOf")
    return len(ways) + own > 1 or (isinstance(joined, list) and len(joined) > 1)


def _close(schema: dict[str, Any]) -> None:
    """Left open, an object invites the model to invent fields until it runs out of tokens."""
    fields, required = schema.get("properties"), schema.get("required", [])
    if not (fields and isinstance(fields, dict) and isinstance(required, list)):
        return
    if "minProperties" not in schema and all(str(name) in fields for name in required):
        schema.setdefault("additionalProperties", False)


def _split_by_tag(schema: dict[str, Any], root: dict[str, Any]) -> None:
    """A `oneOf` whose objects differ in a constant field is an `anyOf` that requires that field.

    llguidance takes only a `oneOf` that it can prove disjoint, and does not look behind `$ref`.
    """
    with suppress(LookupError, TypeError, AttributeError):  # it is no such union
        options = schema["oneOf"]
        objects = [
            reduce(getitem, x["$ref"].split("/")[1:], root) if "$ref" in x else x for x in options
        ]
        if "anyOf" in schema or any(x["type"] != "object" for x in objects):
            return
        for tag in objects[0]["properties"]:
            values = [x["properties"].get(tag, {}).get("const") for x in objects]
            if all(type(x) is str for x in values) and len(set(values)) == len(values):
                for option, own in zip(options, objects, strict=True):
                    if tag not in own.get("required", ()):
                        option["required"] = [*option.get("required", ()), tag]
                schema["anyOf"] = schema.pop("oneOf")
                return
