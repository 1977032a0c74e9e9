"""The forms that an answer can be held to: a JSON schema, or a list of labels."""

from functools import lru_cache
from typing import Annotated, Any

from pydantic import AfterValidator, Field
from pydantic_core import PydanticSerializationError, from_json, to_json

SCHEMA_SECONDS = 5  # to compile
MAX_SCHEMA_BYTES = 256 * 1024
MAX_SCHEMA_DEPTH = 64  # of JSON objects and arrays; each level of `properties` takes two
MAX_LABELS_BYTES = 16 * 1024
_TOO_DEEP = f"a schema may nest {MAX_SCHEMA_DEPTH} objects and arrays at most"


def _within_limits(schema: dict[str, Any]) -> dict[str, Any]:
    try:
        text = to_json(schema)
    except PydanticSerializationError as error:
        raise ValueError(f"a schema must be plain JSON, and {_TOO_DEEP}") from error
    if len(text) > MAX_SCHEMA_BYTES:
        raise ValueError(f"a schema may have {MAX_SCHEMA_BYTES // 1024} KiB at most")
    _check_nesting(text)
    return schema


@lru_cache(maxsize=64)  # the rows of a batch repeat one schema
def _check_nesting(text: bytes) -> None:
    try:
        level = [from_json(text, allow_inf_nan=False)]
    except ValueError as error:
        raise ValueError(f"a schema's numbers must be finite, and {_TOO_DEEP}") from error
    for _ in range(MAX_SCHEMA_DEPTH):
        inner = (x for outer in level for x in (outer.values() if type(outer) is dict else outer))
        if not (level := [x for x in inner if type(x) in (dict, list)]):
            return
    raise ValueError(_TOO_DEEP)


def _told_apart(labels: list[str]) -> list[str]:
    if any(label != label.strip() for label in labels):
        raise ValueError("a label may not begin or end with white space")
    if len(set(labels)) < len(labels):
        raise ValueError("a label may be listed only once")
    if len("".join(labels).encode()) > MAX_LABELS_BYTES:
        raise ValueError(f"the labels may have {MAX_LABELS_BYTES // 1024} KiB together")
    return labels


Schema = Annotated[dict[str, Any], AfterValidator(_within_limits)]
Labels = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=200)]],
    Field(min_length=2, max_length=256),
    AfterValidator(_told_apart),
]
