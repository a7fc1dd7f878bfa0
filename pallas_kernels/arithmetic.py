"""Integer arithmetic for Python numbers and traced values alike. Imports no JAX."""

from __future__ import annotations

from typing import Any, TypeVar

_Integer = TypeVar("_Integer")


def ceil_div(value: _Integer, divisor: Any) -> _Integer:
    number: Any = value
    return -(-number // divisor)


def round_up(value: _Integer, multiple: Any) -> _Integer:
    return ceil_div(value, multiple) * multiple
