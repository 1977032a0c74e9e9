"""A run's lines as CSV that is safe to open: what a model or a file name says stays text."""

import csv
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self, TextIO

from lensq.protocol.answer_line import AnswerLine
from lensq.protocol.recipe import Recipe

ENCODING = "utf-8-sig"  # Excel reads UTF-8 only after this mark
FIRST, OUTCOME = ["input", "page"], ["text", "finish_reason", "error"]
LAST = ["length_reason", "reasoning_content", "label_coverage"]  # the third only beside labels
MOST_COLUMNS = 1000
FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


@dataclass
class Columns:
    """One for each field of the JSON, and for each label's probability."""

    fields: dict[str, None] = field(default_factory=dict)
    labels: dict[str, None] = field(default_factory=dict)

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        schema = recipe.schema_ or {}
        fields = _fields_of(schema, schema, set())
        return cls(dict.fromkeys(fields), dict.fromkeys(recipe.labels or ()))

    def add(self, line: AnswerLine) -> None:
        """Past the limit, a field is only in `text`."""
        if len(self.fields) + len(self.labels) < MOST_COLUMNS:
            self.fields |= dict.fromkeys(_object_in(line))
            self.labels |= dict.fromkeys(line.labels or ())


class Spreadsheet:
    def __init__(self, file: TextIO, columns: Columns) -> None:
        self._writer, self._columns = csv.writer(file), columns
        self._last = LAST if columns.labels else LAST[:-1]
        own = FIRST + OUTCOME + self._last
        names = [f"json.{x}" if x in own else x for x in columns.fields]
        names += [f"labels.{x}" for x in columns.labels]
        self._writer.writerow(map(cell, FIRST + names + OUTCOME + self._last))

    def write(self, line: AnswerLine) -> None:
        error = line.error and f"{line.error.code}: {line.error.message}"
        fields = [*map(_object_in(line).get, self._columns.fields)]
        fields += map((line.labels or {}).get, self._columns.labels)
        row = [line.input, line.page, *fields, line.text, line.finish_reason, error]
        self._writer.writerow(map(cell, row + [getattr(line, name) for name in self._last]))


def cell(value: object) -> str:
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    is_formula = value.lstrip().startswith(FORMULA_STARTS) or value.startswith(("\t", "\r"))
    return f"'{value}" if is_formula else value


def answered_in(file: TextIO) -> Iterator[str]:
    """The `input` cell of each row that has an answer. Raises `ValueError` for any other file."""
    csv.field_size_limit(2**30)
    try:
        rows = csv.reader(file)
        error = (names := next(rows, [])).index("error")
        own = names[: len(FIRST)] + names[error + 1 - len(OUTCOME) :]
        if own not in [FIRST + OUTCOME + last for last in ([], LAST[:-1], LAST)]:
            raise ValueError
        yield from (row[0] for row in rows if len(row) == len(names) and not row[error])
    except csv.Error as error:
        raise ValueError from error


def _object_in(line: AnswerLine) -> dict[str, Any]:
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
