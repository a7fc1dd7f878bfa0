"""Integer arithmetic for Python numbers and traced values alike. Imports no JAX."""

from typing import Any


def ceil_div[Integer](value: Integer, divisor: Any) -> Integer:
    number: Any = value
    return -(-number // divisor)


def round_up[Integer](value: Integer, multiple: Any) -> Integer:
    return ceil_div(value, multiple) * multiple
