"""Makes sure that llguidance keeps a JSON schema's numbers exactly, or refuses the schema.

It reads each number as a 64-bit float, and computes `multipleOf` in 32 bits, without a warning.
"""

from __future__ import annotations

import math
from decimal import Decimal
from typing import Any, NoReturn

from llmdeploy.errors import InputError
from llmdeploy.text.dialects import Json
from llmdeploy.text.exact_json import Rounded

_SAFE_INTEGER, _INT64_MAX, _UINT32_END = 2**53, 2**63 - 1, 2**32
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_COMBINATIONS = ("allOf", "anyOf", "oneOf", "$ref")
_NEXT_TO_ZERO = 1e-40  # the nearest float has too many digits for a grammar


def exact_schema(schema: Json) -> Json:
    """A copy to give to llguidance."""
    walk = _Walk()
    result = walk.schema(schema)
    if walk.combines:
        _check_common_multiple(walk.multiples)
    return result


class _Walk:
    def __init__(self) -> None:
        self.multiples: list[Decimal] = []
        self.combines = False  # whether several subschemas may apply to one value

    def schema(self, value: Any) -> Any:
        """Unknown keywords are walked too, since a $ref can point into them."""
        if isinstance(value, list | tuple):
            return [self.schema(item) for item in value]
        if not isinstance(value, dict):
            return value
        return _with_inclusive_bounds({key: self._keyword(key, v) for key, v in value.items()})

    def _keyword(self, key: str, value: Any) -> Any:
        self.combines |= key in _COMBINATIONS
        if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            return {name: self.schema(own) for name, own in value.items()}
        if key in ("const", "enum"):
            _check_literals(key, value)
        elif key in _BOUNDS and _is_number(value):
            _check_bound(key, value)
        elif key == "multipleOf" and _is_number(value):
            self.multiples.append(_checked_multiple(value))
        elif key not in ("default", "examples"):
            return self.schema(value)
        return value


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_exact(number: float) -> bool:
    if isinstance(number, Rounded) or not abs(number) <= _INT64_MAX:
        return False
    if abs(number) <= _SAFE_INTEGER:
        return True
    # Past that, it is written out as either the float's value or the float's shortest digits.
    return float(number) == number == Decimal(repr(float(number)))


def _check_literals(key: str, value: Any) -> None:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _check_literals(key, item)
    elif _is_number(value) and not _is_exact(value):
        _refuse(key, value)


def _check_bound(key: str, value: float) -> None:
    if key == "maximum" and value == _INT64_MAX:  # its float converts back to just this
        return
    if not _is_exact(value) or key.startswith("exclusive") and abs(value) >= _SAFE_INTEGER:
        _refuse(key, value)


def _with_inclusive_bounds(schema: Json) -> Json:
    """llguidance lets 0 through for 0 < x <= 0.5, and does the like at any whole number."""
    sides = ("exclusiveMinimum", "minimum", 1), ("exclusiveMaximum", "maximum", -1)
    for exclusive, inclusive, inward in sides:
        bound, other = schema.get(exclusive), schema.get(inclusive)
        if bound is True and _is_number(other):  # as draft 4 writes it
            _check_bound(exclusive, bound := schema[inclusive])
            schema = schema | {exclusive: bound}
        if bound is None or not _is_number(bound) or bound % 1 or bound * inward < 0:
            continue
        nearest = math.nextafter(bound, inward * math.inf) if bound else inward * _NEXT_TO_ZERO
        if other is None or _is_number(other) and other * inward < nearest * inward:
            schema = schema | {inclusive: nearest}
    return schema


def _checked_multiple(value: float) -> Decimal:
    if not _is_exact(value) or value <= 0:
        _refuse("multipleOf", value)
    multiple = Decimal(repr(value)).normalize()
    scale = _scale(multiple)
    digits = int(multiple * scale)
    # A remainder is kept, and each further digit makes it ten times as large.
    if scale >= _UINT32_END or digits > 1 and 10 * (digits + scale) >= _UINT32_END:
        _refuse("multipleOf", value)
    return multiple


def _scale(multiple: Decimal) -> int:
    """The power of ten that makes it whole."""
    return 10 ** max(0, -int(multiple.as_tuple().exponent))


def _check_common_multiple(multiples: list[Decimal]) -> None:
    """Where two apply to one value, they are multiplied."""
    if len(multiples) > 1:
        scale = max(map(_scale, multiples))
        *others, largest = sorted(int(multiple * scale) for multiple in multiples)
        if math.lcm(*set(others)) * largest >= _UINT32_END:
            _refuse("multipleOf", float(max(multiples)), "is too large to combine with the others")


def _refuse(key: str, value: float, problem: str = "cannot be kept exactly") -> NoReturn:
    written = value.text if isinstance(value, Rounded) else repr(value)
    raise InputError(
        f"the grammar cannot be enforced: {key} {written:.60} {problem}; "
        "use fewer digits, or a string"
    )
