"""Tell the model what form its answer must take: the labels, or the fields and their meaning.

The wording was chosen with `python -m benchmarks.accuracy`.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, reduce
from operator import getitem
from string import ascii_uppercase
from typing import Any, NamedTuple

from pydantic_core import to_json

from lensq.jobs.request import ChatRequest

FIELDS_HEADING = "Return a JSON object with these keys:"
MOST_INDENTS = 8
MOST_VALUES = 32  # of an enum that is listed


class LabelHint(NamedTuple):
    text: str = ""
    lists: bool = False  # whether it has the labels in a list, whose order may sway a small model
    letters: str = ""  # that stand for the labels


class SchemaHint(NamedTuple):
    text: str
    described: bool  # whether the schema has any description


def hint_for(request: ChatRequest) -> str:
    """What to add to the last user message. Empty if there is nothing to tell."""
    if request.format_hint is False:
        return ""
    if request.labels:
        return label_hint_for(request).text
    if form := request.response_format and request.response_format.json_schema:
        hint = schema_hint(form.schema_, form.description)
        return hint.text if hint.described else ""
    return ""


def label_hint_for(request: ChatRequest) -> LabelHint:
    hinted = request.labels and request.format_hint is not False
    return label_hint(tuple(request.labels or ())) if hinted else LabelHint()


def with_hint(prompt: str, hint: str) -> str:
    return "\n".join(filter(None, [prompt.rstrip(), hint])) if hint else prompt


@lru_cache(maxsize=64)  # the rows of a batch repeat one list
def label_hint(labels: tuple[str, ...]) -> LabelHint:
    """Multiple choice, which models are trained on, unless letters run out or are labels."""
    names = neutral_spellings(labels)
    if sorted(names) == ["no", "yes"]:
        return LabelHint("Answer yes or no.")
    letters = ascii_uppercase[: len(names)]
    if len(letters) < len(names) or {x.rstrip(".!").upper() for x in names} & {*letters}:
        return LabelHint(f"Answer with one of: {', '.join(names)}.", lists=True)
    choices = "".join(f"{letter}. {name}\n" for letter, name in zip(letters, names, strict=True))
    return LabelHint(f"Choices:\n{choices}Answer with the letter.", True, letters)


def neutral_spellings(labels: tuple[str, ...]) -> list[str]:
    """The same for `cat`, `Cat.` and `CAT`, so that the caller's habit does not sway the model.

    Capitals stay where they may carry meaning, as in `iPhone`, or `TV` beside `sofa`.
    """
    cores = [label.rstrip(".!").rstrip() or label for label in labels]
    shouted = all(x == x.upper() for x in cores)
    names = [x.lower() if shouted or x in (x.capitalize(), x.title()) else x for x in cores]
    return names if len({x.casefold() for x in names}) == len(names) else list(labels)


def schema_hint(schema: dict[str, Any], description: str | None = None) -> SchemaHint:
    return _schema_hint(to_json(schema), description)


@lru_cache(maxsize=64)
def _schema_hint(text: bytes, description: str | None) -> SchemaHint:
    """A line for each field, indented under its parent. The schema need not be a valid one."""
    root = json.loads(text)
    notes, fields, described = [description] if description else [], [], bool(description)
    listed: set[int] = set()  # objects whose fields have a line already
    todo: list[tuple[int, str | None, Any]] = [(-1, None, root)]
    while todo:
        depth, name, schema = todo.pop()
        parts = list(_parts(schema, root, listed))
        meaning = next((x for part in parts if isinstance(x := part.get("description"), str)), "")
        described |= bool(meaning := " ".join(meaning.split()))
        if name is None:
            notes += [meaning] if meaning and meaning not in notes else []
        else:
            # After a colon, a small model would copy the description as the value.
            about = "; ".join(filter(None, [meaning.rstrip("."), _choices(parts)]))
            line = f'{"  " * min(depth, MOST_INDENTS)}- "{name}"'
            fields.append(f"{line} ({about})" if about else line)
        inner = [x for part in parts if isinstance(x := part.get("properties"), dict)]
        todo += reversed([(depth + 1, *field) for own in inner for field in own.items()])
    lines = [*notes, FIELDS_HEADING, *fields] if fields else notes
    return SchemaHint("\n".join(lines), described)


def _parts(schema: Any, root: Any, listed: set[int]) -> Iterator[dict[str, Any]]:
    """A field's schema, and those that it refers to, offers as options, or holds as items."""
    todo, seen = [schema], set[int]()
    while todo:
        if isinstance(part := todo.pop(), list):
            todo += reversed(part)
        elif isinstance(part, dict) and id(part) not in seen:
            seen.add(id(part))
            if id(part) in listed:  # so the hint grows no faster than the schema
                yield {"enum": part.get("enum")}
                continue
            listed.add(id(part))
            yield part
            todo += [part.get(x) for x in ("prefixItems", "items", "oneOf", "anyOf", "allOf")]
            todo += [part.get("additionalProperties"), _target(part.get("$ref"), root)]


def _target(reference: Any, root: Any) -> Any:
    with suppress(AttributeError, LookupError, TypeError):
        return reduce(getitem, reference.split("/")[1:], root)
    return None


def _choices(parts: list[dict[str, Any]]) -> str:
    values = next((x for part in parts if isinstance(x := part.get("enum"), list)), [])
    if not 1 < len(values) <= MOST_VALUES:
        return ""
    return f"one of: {', '.join(x if isinstance(x, str) else json.dumps(x) for x in values)}"
