"""pydantic's schema for a `Decimal`, rewritten so that llguidance can enforce it.

pydantic writes "a number or a string", and puts `max_digits` and `decimal_places` on neither
(2.14) or only in a pattern that looks ahead (2.12 and 2.13). The rewrite holds both to them.
"""

import re
from typing import Any

Digits = tuple[int | None, int | None]  # the most before the point, and after it

MOST_NUMBER_PLACES = 9  # llguidance computes multipleOf in 32 bits; a string may have more
MOST_NUMBER_DIGITS = 15  # parsers read a JSON number as a double
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}


def _template(ending: str) -> re.Pattern[str]:
    """A capital letter stands for a count."""
    escaped = re.escape(r"^(?!^[-+.]*$)[+-]?0*" + ending)
    return re.compile(re.sub("[A-Z]", r"([0-9]{1,3})", escaped))


_NO_LIMIT = _template(r"\d*\.?\d*$")
_DECIMAL_PLACES = _template(r"\d*\.?\d{0,P}0*$")
_MAX_DIGITS = _template(r"(?:\d{0,M}|(?=[\d.]{1,N}0*$)\d*\.\d*0*$)")
_BOTH = _template(r"(?:\d{0,W}|(?=[\d.]{1,N}0*$)\d{0,W}\.\d{0,P}0*$)")


def rewrite_decimal(schema: dict[str, Any]) -> None:
    """In place, if it has pydantic's pattern. Any other schema stays as it is."""
    if limits := _limits_in(_options(schema)[1]):
        limit_decimal(schema, *limits)


def limit_decimal(schema: dict[str, Any], max_digits: int | None, places: int | None) -> None:
    """In place. `schema` is a string, or an `anyOf` whose second option is one."""
    forms, options = _forms(max_digits, places), _options(schema)
    options[1]["pattern"] = f"^-?({'|'.join(_pattern(*form) for form in forms)})$"
    if isinstance(number := options[0], dict) and number.get("type") == "number":
        bounds = [number[name] for name in _BOUNDS & number.keys()]
        if all(isinstance(bound, int | float) for bound in bounds):
            numbers = [x for form in forms if (x := _narrowed(number, *form))]
            # A string cannot be held to ge, le or multiple_of.
            options[:2] = numbers if bounds and numbers else [*numbers, options[1]]


def _options(schema: dict[str, Any]) -> list[Any]:
    """The number, if there is one, and then the string."""
    options = schema.get("anyOf")
    return options if isinstance(options, list) and len(options) > 1 else [None, schema]


def _limits_in(schema: Any) -> tuple[int | None, int | None] | None:
    """`max_digits` and `decimal_places`, if its pattern is pydantic's."""
    if not (isinstance(schema, dict) and isinstance(pattern := schema.get("pattern"), str)):
        return None
    if _NO_LIMIT.fullmatch(pattern):
        return None, None
    if found := _DECIMAL_PLACES.fullmatch(pattern):
        return None, int(found[1])
    if found := _MAX_DIGITS.fullmatch(pattern):
        return int(found[1]), None
    if found := _BOTH.fullmatch(pattern):
        return max(int(found[2]) - 1, 0), int(found[4])
    return None


def _forms(max_digits: int | None, places: int | None) -> list[Digits]:
    if max_digits is None:
        return [(None, places)]
    if places is None:
        return [(whole, max_digits - whole) for whole in range(max_digits + 1)]
    return [(max(max_digits - places, 0), min(places, max_digits))]


def _pattern(whole: int | None, places: int | None) -> str:
    before = "[0-9]+" if whole is None else f"[0-9]{{1,{whole}}}" if whole else "0"
    if places is None:
        return rf"{before}(\.[0-9]+)?"
    after = rf"(\.[0-9]{{1,{places}}})" if places else ""
    return before + after + ("?" if places and whole != 0 else "")  # "0" counts as a whole digit


def _narrowed(
    number: dict[str, Any], whole: int | None, places: int | None
) -> dict[str, Any] | None:
    """None if llguidance cannot hold a number to so many places."""
    if (places or 0) > MOST_NUMBER_PLACES or whole == 0:
        return None
    narrowed = ({} if places is None else {"multipleOf": 10**-places}) | number
    limit = 10 ** min(whole or MOST_NUMBER_DIGITS, MOST_NUMBER_DIGITS - (places or 0))
    narrowed["exclusiveMaximum"] = min(limit, number.get("exclusiveMaximum", limit))
    narrowed["exclusiveMinimum"] = max(-limit, number.get("exclusiveMinimum", -limit))
    return narrowed
