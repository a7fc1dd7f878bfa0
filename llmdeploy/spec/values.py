"""Field types that read values as people type them: `32k`, `24 GiB`, `q8_0` in any letter case."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, WithJsonSchema

from llmdeploy.errors import suggest


# The base of every schema. It is immutable, and refuses unknown keys, NaN and infinity.
class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def one_of(names: Iterable[str]) -> BeforeValidator:
    """Returns a validator that accepts a name in any letter case, and gives its proper spelling."""
    spellings = {name.lower(): name for name in names}

    def normalize(value: Any) -> str:
        lower_case = str(value).strip().lower()
        if lower_case not in spellings:
            raise ValueError(f"'{value}' is not valid; {suggest(lower_case, spellings.values())}")
        return spellings[lower_case]

    return BeforeValidator(normalize, json_schema_input_type=Literal[tuple(spellings.values())])


def one_of_literal(literal: Any) -> BeforeValidator:
    """Is `one_of` for the names of a `Literal` type."""
    return one_of(get_args(literal))


_TOKEN_COUNT = re.compile(r"(?P<digits>\d{1,3}(?:[,_ ]\d{3})+|\d+) ?(?P<suffix>[km]?)")
_TOKEN_MULTIPLIERS = {"": 1, "k": 1 << 10, "m": 1 << 20}


def parse_token_count(value: Any) -> Any:
    """Reads "32768", "32,768" or "32k". A value that is not a string is left to pydantic."""
    if not isinstance(value, str):
        return value
    match = _TOKEN_COUNT.fullmatch(value.strip().lower())
    if not match:
        raise ValueError(f"'{value}' is not a number of tokens, such as 32768 or 32k")
    return int(re.sub(r"\D", "", match["digits"])) * _TOKEN_MULTIPLIERS[match["suffix"]]


_TOKEN_COUNT_SCHEMA = WithJsonSchema({"type": ["integer", "string"], "examples": [32768, "32k"]})
TokenCount = Annotated[
    int, Field(gt=0, le=1 << 27), BeforeValidator(parse_token_count), _TOKEN_COUNT_SCHEMA
]
TokenCountOrZero = Annotated[
    int, Field(ge=0, le=1 << 27), BeforeValidator(parse_token_count), _TOKEN_COUNT_SCHEMA
]


Basis = Literal["measured", "published", "assumed"]  # It says how a figure is known.
_UNIT_PREFIXES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "p": 1e15}
_UNIT_PREFIXES |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_FIGURE = re.compile(
    r"(?P<number>\d{1,3}(?:,\d{3})+|\d+(?:\.\d+)?)\s*(?P<prefix>[kmgt]i|[kmgtp]?)(?P<unit>[a-z/]+)"
    rf"(?:[\s,]+\(?(?P<basis>{'|'.join(get_args(Basis))})\)?)?"
)


class Figure(StrictModel):
    """A hardware quantity and how it is known, which is written as "936 GB/s published"."""

    value: float = Field(gt=0)  # It is in bytes, bytes a second or operations a second.
    basis: Basis


def _figure_parser(units: tuple[str, ...], example: str) -> BeforeValidator:
    def parse(value: Any) -> Any:
        if isinstance(value, Figure):
            return value
        match = _FIGURE.fullmatch(str(value).strip().lower())
        if not match or match["unit"] not in units:
            raise ValueError(f"'{value}' should look like '{example}' or '{example} measured'")
        number = float(match["number"].replace(",", "")) * _UNIT_PREFIXES[match["prefix"]]
        return {"value": round(number), "basis": match["basis"] or "assumed"}

    return BeforeValidator(parse, json_schema_input_type=str)


def _figure_serializer(unit: str, unit_size: float) -> PlainSerializer:
    def serialize(figure: Figure) -> str:
        return f"{figure.value / unit_size:.15g} {unit} {figure.basis}"

    return PlainSerializer(serialize, return_type=str)


MemorySize = Annotated[
    Figure, _figure_parser(units=("b",), example="24 GiB"), _figure_serializer("MiB", 2**20)
]
Bandwidth = Annotated[
    Figure, _figure_parser(units=("b/s",), example="936 GB/s"), _figure_serializer("GB/s", 1e9)
]
ComputeRate = Annotated[
    Figure,
    _figure_parser(units=("flop/s", "flops", "op/s", "ops"), example="71 TFLOP/s"),
    _figure_serializer("TOP/s", 1e12),
]
