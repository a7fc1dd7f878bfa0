"""Values as people type them: `32k`, `24 GiB`, `q8_0` in any letter case."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, WithJsonSchema

from llmdeploy.errors import suggest


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def one_of(names: Iterable[str]) -> BeforeValidator:
    """Accepts a name in any letter case, and gives its proper spelling."""
    spellings = {name.lower(): name for name in names}

    def spell(value: Any) -> str:
        if (key := str(value).strip().lower()) not in spellings:
            raise ValueError(f"'{value}' is not valid; {suggest(key, spellings.values())}")
        return spellings[key]

    return BeforeValidator(spell, json_schema_input_type=Literal[tuple(spellings.values())])


def choice(literal: Any) -> BeforeValidator:
    return one_of(get_args(literal))


def parse_tokens(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not (match := re.fullmatch(r"(\d{1,3}(?:[,_ ]\d{3})+|\d+) ?([km]?)", value.strip().lower())):
        raise ValueError(f"'{value}' is not a number of tokens, such as 32768 or 32k")
    return int(re.sub(r"\D", "", match[1])) * {"": 1, "k": 1 << 10, "m": 1 << 20}[match[2]]


Tokens = Annotated[
    int,
    Field(gt=0, le=1 << 27),
    BeforeValidator(parse_tokens),
    WithJsonSchema({"type": ["integer", "string"], "examples": [32768, "32k"]}),
]

Basis = Literal["measured", "published", "assumed"]
_PREFIXES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "p": 1e15}
_PREFIXES |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_FIGURE = re.compile(
    r"(?P<number>\d{1,3}(?:,\d{3})+|\d+(?:\.\d+)?)\s*(?P<prefix>[kmgt]i|[kmgtp]?)(?P<unit>[a-z/]+)"
    rf"(?:[\s,]+\(?(?P<basis>{'|'.join(get_args(Basis))})\)?)?"
)


class Figure(Strict):
    """A hardware quantity in bytes, bytes a second or operations a second, and how it is known."""

    value: float = Field(gt=0)
    basis: Basis


def _figure(units: tuple[str, ...], example: str) -> BeforeValidator:
    def parse(value: Any) -> Any:
        if isinstance(value, Figure):
            return value
        match = _FIGURE.fullmatch(str(value).strip().lower())
        if not match or match["unit"] not in units:
            raise ValueError(f"'{value}' should look like '{example}' or '{example} measured'")
        number = float(match["number"].replace(",", "")) * _PREFIXES[match["prefix"]]
        return {"value": round(number), "basis": match["basis"] or "assumed"}

    return BeforeValidator(parse, json_schema_input_type=str)


def _written(scale: float, unit: str) -> PlainSerializer:
    return PlainSerializer(lambda figure: f"{figure.value / scale:.15g} {unit} {figure.basis}", str)


Size = Annotated[Figure, _figure(("b",), "24 GiB"), _written(2**20, "MiB")]
Bandwidth = Annotated[Figure, _figure(("b/s",), "936 GB/s"), _written(1e9, "GB/s")]
Rate = Annotated[
    Figure, _figure(("flop/s", "flops", "op/s", "ops"), "71 TFLOP/s"), _written(1e12, "TOP/s")
]
