"""Reads and writes JSON without changing its numbers, and repairs its strings."""

import json
import re
from decimal import Decimal, InvalidOperation
from typing import Any

Json = dict[str, Any]  # a JSON object

_SURROGATE = re.compile("[\ud800-\udfff]")


class RoundedFloat(float):
    """A JSON number that no float holds exactly. Its value is the nearest float."""

    text: str  # the number as it was written


def parse_float(text: str) -> float:
    """A `parse_float` hook for `json.loads`. It gives a `RoundedFloat` if digits would be lost."""
    value = float(text)
    try:
        if repr(value) == text or Decimal(repr(value)) == Decimal(text):
            return value
    except InvalidOperation:  # The exponent is beyond even Decimal's range.
        pass
    rounded = RoundedFloat(value)
    rounded.text = text
    return rounded


# Models write raw line breaks in strings, and numbers that a float would round.
MODEL_JSON = json.JSONDecoder(strict=False, parse_float=parse_float)


def dumps_exact(value: Any) -> str:
    """Works like `json.dumps`, but a `RoundedFloat` keeps all of its digits."""
    if isinstance(value, dict):
        members = (f"{dumps_exact(key)}: {dumps_exact(item)}" for key, item in value.items())
        return "{" + ", ".join(members) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(dumps_exact, value)) + "]"
    if isinstance(value, RoundedFloat):
        return value.text
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def replace_lone_surrogates(text: str) -> str:
    """A JSON string can hold half of a surrogate pair, which UTF-8 cannot encode."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
