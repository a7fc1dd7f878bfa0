"""Makes sure that llguidance enforces a JSON schema's numbers exactly, or refuses the schema.

llguidance reads each number as a 64-bit float and computes `multipleOf` in 32 bits. It gives no
warning when either loses digits.
"""

import math
from decimal import Decimal
from typing import Any, NoReturn

from llmdeploy.errors import InputError
from llmdeploy.text.json_schema import DEFINITION_KEYWORDS
from llmdeploy.text.json_values import Json, RoundedFloat

_MAX_SAFE_INTEGER = 2**53  # A float holds every integer up to this one.
_INT64_MAX = 2**63 - 1
_UINT32_END = 2**32
# This stands in for the float next to zero, which has too many digits for a grammar.
_NEXT_TO_ZERO = 1e-40

_BOUND_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
# The value of each of these maps names to schemas, so its keys are not keywords.
_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "dependentSchemas", *DEFINITION_KEYWORDS)
_COMBINING_KEYWORDS = ("allOf", "anyOf", "oneOf", "$ref")
# Each exclusive bound has an inclusive counterpart, and a direction that leads into the range.
_EXCLUSIVE_BOUNDS = (("exclusiveMinimum", "minimum", 1), ("exclusiveMaximum", "maximum", -1))


def with_exact_numbers(schema: Json) -> Json:
    """Returns the copy of a schema to give to llguidance, or raises InputError."""
    visitor = _SchemaVisitor()
    result = visitor.visit(schema)
    if visitor.combines_schemas:
        _check_common_multiple(visitor.multiples)
    return result


class _SchemaVisitor:
    """Checks each number of a schema while it copies the schema."""

    def __init__(self) -> None:
        self.multiples: list[Decimal] = []  # the value of every `multipleOf`
        self.combines_schemas = False  # whether several subschemas may apply to one value

    def visit(self, node: Any) -> Any:
        """Unknown keywords are visited too, because a `$ref` can point into them."""
        if isinstance(node, list | tuple):
            return [self.visit(item) for item in node]
        if not isinstance(node, dict):
            return node
        copy = {keyword: self._visit_keyword(keyword, value) for keyword, value in node.items()}
        return _add_inclusive_bounds(copy)

    def _visit_keyword(self, keyword: str, value: Any) -> Any:
        if keyword in _COMBINING_KEYWORDS:
            self.combines_schemas = True
        if keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            return {name: self.visit(subschema) for name, subschema in value.items()}
        if keyword in ("const", "enum"):
            _check_literals(keyword, value)
        elif keyword in _BOUND_KEYWORDS and _is_number(value):
            _check_bound(keyword, value)
        elif keyword == "multipleOf" and _is_number(value):
            self.multiples.append(_parse_multiple(value))
        elif keyword not in ("default", "examples"):
            return self.visit(value)
        return value


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_exact(number: float) -> bool:
    """Whether the number is unchanged once llguidance has read it as a float."""
    if isinstance(number, RoundedFloat) or not abs(number) <= _INT64_MAX:
        return False
    if abs(number) <= _MAX_SAFE_INTEGER:
        return True
    # A larger number is written out as the float's value or as its shortest digits. Both must fit.
    return float(number) == number == Decimal(repr(float(number)))


def _check_literals(keyword: str, value: Any) -> None:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            _check_literals(keyword, item)
    elif _is_number(value) and not _is_exact(value):
        _refuse(keyword, value)


def _check_bound(keyword: str, value: float) -> None:
    if keyword == "maximum" and value == _INT64_MAX:  # Its float converts back to exactly this.
        return
    if not _is_exact(value):
        _refuse(keyword, value)
    if keyword.startswith("exclusive") and abs(value) >= _MAX_SAFE_INTEGER:
        _refuse(keyword, value)


def _add_inclusive_bounds(schema: Json) -> Json:
    """Backs an exclusive bound at a whole number with an inclusive bound just inside the range.

    Otherwise llguidance lets 0 through for 0 < x <= 0.5, and does the like at any whole number.
    """
    for exclusive, inclusive, inward in _EXCLUSIVE_BOUNDS:
        bound = schema.get(exclusive)
        inclusive_bound = schema.get(inclusive)
        if bound is True and _is_number(inclusive_bound):  # Draft 4 of JSON Schema writes it so.
            bound = schema[inclusive]
            _check_bound(exclusive, bound)
            schema = schema | {exclusive: bound}
        if bound is None or not _is_number(bound) or bound % 1 or bound * inward < 0:
            continue
        nearest = math.nextafter(bound, inward * math.inf) if bound else inward * _NEXT_TO_ZERO
        if inclusive_bound is None or (
            _is_number(inclusive_bound) and inclusive_bound * inward < nearest * inward
        ):
            schema = schema | {inclusive: nearest}
    return schema


def _parse_multiple(value: float) -> Decimal:
    """Returns the value of a `multipleOf`, if llguidance's 32 bits are enough for it."""
    if not _is_exact(value) or value <= 0:
        _refuse("multipleOf", value)
    multiple = Decimal(repr(value)).normalize()
    scale = _decimal_scale(multiple)
    digits = int(multiple * scale)
    # llguidance keeps a running remainder, which each further digit multiplies by ten.
    remainder_overflows = digits > 1 and 10 * (digits + scale) >= _UINT32_END
    if scale >= _UINT32_END or remainder_overflows:
        _refuse("multipleOf", value)
    return multiple


def _decimal_scale(number: Decimal) -> int:
    """The smallest power of ten that makes the number whole."""
    return 10 ** max(0, -int(number.as_tuple().exponent))


def _check_common_multiple(multiples: list[Decimal]) -> None:
    """Where two `multipleOf`s apply to one value, llguidance multiplies them."""
    if len(multiples) > 1:
        scale = max(map(_decimal_scale, multiples))
        *others, largest = sorted(int(multiple * scale) for multiple in multiples)
        if math.lcm(*set(others)) * largest >= _UINT32_END:
            _refuse("multipleOf", float(max(multiples)), "is too large to combine with the others")


def _refuse(keyword: str, value: float, problem: str = "cannot be kept exactly") -> NoReturn:
    text = value.text if isinstance(value, RoundedFloat) else repr(value)
    raise InputError(
        f"the grammar cannot be enforced: {keyword} {text:.60} {problem}; "
        "use fewer digits, or a string"
    )
