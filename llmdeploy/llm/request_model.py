"""The pydantic base class of every object in a request. It never drops a key silently."""

import json
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, model_validator

# Validation stops at the first bad item, so a million of them do not make a million errors.
type FailFastList[Item] = Annotated[list[Item], Field(fail_fast=True)]

NeutralValues = Mapping[str, tuple[Any, ...]]


class RequestModel(BaseModel):
    """Each key must be a field, be ignored or have a neutral value. Any other is refused by name.

    A key whose value is null counts as absent, because clients send null for what they leave out.
    """

    model_config = ConfigDict(allow_inf_nan=False)

    # Keys that cannot change the answer, whatever their value.
    ignored_keys: ClassVar[set[str]] = set()
    # Keys of features that are not implemented, each with the values that leave the feature off.
    neutral_values: ClassVar[NeutralValues] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        field_by_key = _field_names_by_key(cls)
        first_key_by_field: dict[str, str] = {}
        field_values = {}
        for key, value in data.items():
            if value is None:
                continue
            if key in field_by_key:
                first_key = first_key_by_field.setdefault(field_by_key[key], key)
                if data[first_key] != value:
                    raise ValueError(f"{first_key} and {key} are the same setting, and differ")
                field_values[key] = value
            elif key not in cls.ignored_keys and value not in cls.neutral_values.get(key, ()):
                message = f"{key!s:.100} is not supported"
                if key in cls.neutral_values:
                    message += f", except as {json.dumps(cls.neutral_values[key][0])}"
                raise ValueError(message)
        return field_values


@cache
def _field_names_by_key(model: type[RequestModel]) -> dict[str, str]:
    """Maps each JSON key that the model accepts, aliases included, to the name of its field."""
    names = {}
    for name, field in model.model_fields.items():
        alias = field.validation_alias
        keys = alias.choices if isinstance(alias, AliasChoices) else [alias or name]
        for key in keys:
            names[str(key)] = name
    return names


def describe_validation_error(error: ValidationError) -> str:
    """One line that says where the input is wrong and how, such as `stop.0: Input should be...`."""
    # A union reports an error for each member. The deepest is from the member that fits best.
    deepest = max(
        error.errors(), key=lambda detail: (len(detail["loc"]), detail["type"] == "value_error")
    )
    # A part with brackets is pydantic's name for a type, such as `list[str]`, and not a key.
    parts = map(str, deepest["loc"])
    path = ".".join(part for part in parts if "[" not in part and "]" not in part)
    message = deepest["msg"].removeprefix("Value error, ")
    return f"{path}: {message}" if path else message
