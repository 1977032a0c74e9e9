"""The columns that a recipe's answers add to a table of results."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from lensq.protocol.answer_line import AnswerLine
from lensq.protocol.recipe import Recipe

MAX_COLUMNS = 1000


@dataclass
class Columns:
    """A column for each field of the JSON, and one for each label's probability."""

    fields: dict[str, None] = field(default_factory=dict)
    labels: dict[str, None] = field(default_factory=dict)

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        schema = recipe.schema_ or {}
        fields = _fields_of(schema, schema, set())
        return cls(dict.fromkeys(fields), dict.fromkeys(recipe.labels or ()))

    def add(self, line: AnswerLine) -> None:
        """Add the line's fields and labels. Past the limit, a field appears only in `text`."""
        if len(self.fields) + len(self.labels) < MAX_COLUMNS:
            self.fields |= dict.fromkeys(object_in(line))
            self.labels |= dict.fromkeys(line.labels or ())


def object_in(line: AnswerLine) -> dict[str, Any]:
    return line.json_ if isinstance(line.json_, dict) else {}


def _fields_of(schema: Any, root: dict[str, Any], entered: set[str]) -> Iterator[str]:
    if not isinstance(schema, dict):
        return
    if isinstance(properties := schema.get("properties"), dict):
        yield from properties
    inner = [x for word in ("allOf", "anyOf", "oneOf") for x in _list(schema.get(word))]
    if isinstance(ref := schema.get("$ref"), str) and ref not in entered:
        entered.add(ref)
        target: Any = root
        for step in ref.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        inner.append(target)
    for other in inner:
        yield from _fields_of(other, root, entered)


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
