"""JSON numbers that a float would change."""

from __future__ import annotations

import json
from decimal import Decimal, InvalidOperation
from typing import Any


class Rounded(float):
    """The nearest float to a number, with the number as it was written."""

    text: str


def parse_float(text: str) -> float:
    """For `json.loads`."""
    value = float(text)
    try:
        if repr(value) == text or Decimal(repr(value)) == Decimal(text):
            return value
    except InvalidOperation:  # an exponent past even Decimal's range
        pass
    rounded = Rounded(value)
    rounded.text = text
    return rounded


def dump_exactly(value: Any) -> str:
    """As `json.dumps`, but each number keeps all of its digits."""
    if isinstance(value, dict):
        members = (f"{dump_exactly(key)}: {dump_exactly(item)}" for key, item in value.items())
        return "{" + ", ".join(members) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(dump_exactly, value)) + "]"
    if isinstance(value, Rounded):
        return value.text
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
