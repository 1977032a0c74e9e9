"""Tell the model what form its answer must take: the labels, or the fields and their meaning.

The wording was chosen with `python -m benchmarks.accuracy`.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, reduce
from operator import getitem
from string import ascii_uppercase
from typing import Any, NamedTuple

from pydantic_core import to_json

from lensq.protocol.chat import ChatRequest

FIELDS_HEADING = "Return a JSON object with these keys:"
LIST_HEADING = "Return a JSON array of objects with these keys:"
BRIEFLY = "\nGive a very brief answer."
NO_LABEL = "none of these"  # a last choice, whose probability is what `label_coverage` lacks
CATCH_ALLS = {NO_LABEL, "none", "neither", "other", "others", "something else", "unknown"}
SEARCHED_CHARACTERS = 16_384  # at the end of a conversation, for the labels
MOST_INDENTS = 8
MOST_PASTED = 2048  # bytes of a schema that a small model reads whole
MOST_VALUES = 32  # of an enum that is listed

_WORD = re.compile(r"\w+")


class Wording(NamedTuple):
    before: str  # the question
    after: str
    letters: str = ""  # that stand for the labels


class Hint(NamedTuple):
    text: str = ""  # for a line after the question
    letters: str = ""
    small: tuple[Wording, ...] = ()  # for a small model instead; see `Prompt.voters`
    described: bool = False  # whether a schema has any description


def hint_for(request: ChatRequest) -> Hint:
    """Nothing is added to a prompt that names every label, since it may say what they mean."""
    if request.format_hint is False:
        return Hint()
    if labels := tuple(request.labels or ()):
        texts = (x.text for turn in request.messages for x in turn.content if x.type == "text")
        said = _words(" ".join(texts)[-SEARCHED_CHARACTERS:])
        return Hint() if all(_words(x) in said for x in labels) else label_hint(labels)
    form = request.response_format and request.response_format.json_schema
    hint = schema_hint(form.schema_, form.description) if form else Hint()
    return hint if hint.described else Hint()


def _words(text: str) -> str:
    """Spaced so that one such string holds another only as whole words."""
    return f" {' '.join(_WORD.findall(text.casefold()))} "


def with_hint(prompt: str, hint: str) -> str:
    return "\n".join(filter(None, [prompt.rstrip(), hint])) if hint else prompt


@lru_cache(maxsize=64)  # the rows of a batch repeat one list
def label_hint(labels: tuple[str, ...]) -> Hint:
    """Multiple choice, which models are trained on, unless letters run out or are labels.

    A small model favours some places in a list and is drawn to `NO_LABEL`. So the usual hint only
    measures its coverage, and it votes with the list in both orders and with no list.
    """
    names = neutral_spellings(labels)
    others = [x for x in names if x.casefold() not in ("yes", "no")]
    if len(others) == len(names) - 2:
        *most, last = ["yes", "no", *others]
        options = f"{', '.join(most)} or {last}."
        # Without "Please", SmolVLM2 says yes too often.
        return Hint(f"Please answer {options}", "", (Wording("Question: ", f"\nAnswer {options}"),))
    taken = {x.rstrip(".!").upper() for x in names} & {*ascii_uppercase[: len(names) + 1]}
    letters = "" if taken or len(names) >= len(ascii_uppercase) else ascii_uppercase[: len(names)]
    is_closed = not letters or CATCH_ALLS & {x.casefold() for x in names}
    usual = _listed(names if is_closed else [*names, NO_LABEL], letters)
    voters = _listed(names, letters), _listed(names[::-1], letters[::-1]), Wording("", BRIEFLY)
    return Hint(usual.after.lstrip(), letters, (usual, *voters))


def _listed(names: list[str], letters: str) -> Wording:
    if not letters:
        return Wording("", f"\nAnswer with one of: {', '.join(names)}.")
    lines = "".join(f"{x}. {name}\n" for x, name in zip(ascii_uppercase, names, strict=False))
    return Wording("", f"\nChoices:\n{lines}Answer with the letter.", letters)


def neutral_spellings(labels: tuple[str, ...]) -> list[str]:
    """The same for `cat`, `Cat.` and `CAT`, so that the caller's habit does not sway the model.

    Capitals stay where they may have meaning: `iPhone`, `TV` beside `sofa`, or `US` and `UK`.
    """
    cores = [label.rstrip(".!").rstrip() or label for label in labels]
    shouted = all(x == x.upper() for x in cores) and max(map(len, cores)) > 3
    names = [x.lower() if shouted or x in (x.capitalize(), x.title()) else x for x in cores]
    return names if len({x.casefold() for x in names}) == len(names) else list(labels)


def schema_hint(schema: dict[str, Any], description: str | None = None) -> Hint:
    return _schema_hint(to_json(schema), description)


@lru_cache(maxsize=64)
def _schema_hint(text: bytes, description: str | None) -> Hint:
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
    heading = LIST_HEADING if root.get("type") == "array" else FIELDS_HEADING
    hint = Hint("\n".join([*notes, heading, *fields] if fields else notes), described=described)
    if len(text) > MOST_PASTED:
        return hint
    pasted = f"Follow this JSON schema: {json.dumps(root, ensure_ascii=False)}"
    return hint._replace(small=(Wording("", "\n" + with_hint(description or "", pasted)),))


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
