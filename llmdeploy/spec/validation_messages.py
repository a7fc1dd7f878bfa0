"""Rewords pydantic's validation errors for the author of a recipe or a profile."""

import types
from collections.abc import Iterator, Sequence
from typing import Any, Union, get_args, get_origin

from pydantic import BaseModel

from llmdeploy.credentials import redact_credentials
from llmdeploy.errors import suggest
from pallas_kernels.tiles import CHOICES

_MESSAGES_BY_ERROR_TYPE = {
    "missing": "this key is required",
    "model_type": "expected a map of keys and values",
    "tuple_type": "expected a list",
}


def explain_validation_error(schema: type[BaseModel], error: Any) -> str:
    """Returns the message for one item of `ValidationError.errors()`, without its key."""
    error_type = error["type"]
    if error_type == "extra_forbidden":
        return f"unknown key; {_suggest_key(schema, error['loc'])}"
    if error_type == "unexpected_keyword_argument":
        # Only a dataclass gives this error, and the schemas' one dataclass is a profile's Tile.
        return f"unknown key; {suggest(str(error['loc'][-1]), CHOICES)}"
    if error_type == "value_error":  # One of our validators has worded it already.
        return str(error["ctx"]["error"])
    if error_type in _MESSAGES_BY_ERROR_TYPE:
        return _MESSAGES_BY_ERROR_TYPE[error_type]
    value = redact_credentials(repr(error["input"]))
    return f"{error['msg'].lower()} (got {value:.60})"


def _suggest_key(schema: type[BaseModel], unknown_key: Sequence[str | int]) -> str:
    """Suggests a key of the same name in another section, or else a near spelling in this one."""
    *parents, name = unknown_key
    for path in _field_paths(schema):
        if path[-1] == name:
            return f"did you mean '{'.'.join(path)}'?"
    valid_names = list(_section_schema(schema, parents).model_fields)
    if not parents:
        valid_names.append("extends")
    return suggest(str(name), valid_names)


def _field_paths(schema: type[BaseModel]) -> Iterator[tuple[str, ...]]:
    """Yields the path of each field, and of the fields of each section that is always present."""
    for name, field in schema.model_fields.items():
        yield (name,)
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            for inner_path in _field_paths(field.annotation):
                yield (name, *inner_path)


def _section_schema(schema: type[BaseModel], key: Sequence[str | int]) -> type[BaseModel]:
    """Returns the schema of the map at `key`. Indices of lists and maps in it are skipped."""
    for name in key:
        if name in schema.model_fields:
            schema = _schema_in(schema.model_fields[str(name)].annotation) or schema
    return schema


def _schema_in(annotation: Any) -> type[BaseModel] | None:
    """Returns the schema that a type such as `Rule | None` or `tuple[Rule, ...]` holds."""
    if get_origin(annotation) in (Union, types.UnionType, tuple, dict):
        for argument in get_args(annotation):
            if schema := _schema_in(argument):
                return schema
        return None
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return None
