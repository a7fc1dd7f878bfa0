"""Request bodies as JSON within limits, and failures as HTTP statuses."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, NoReturn, TypeVar

import numpy as np
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, model_validator

from llmdeploy.errors import InputError, LlmdeployError
from llmdeploy.text.chat import MAX_TURNS
from llmdeploy.text.dialects import Json, well_formed
from llmdeploy.text.exact_json import parse_float
from llmdeploy.text.prompting import PromptTooLong

MAX_BODY_BYTES, MAX_NESTING = 16 << 20, 64
# Parsed, each value takes tens of bytes, and nothing else runs while they are made.
MAX_VALUES, MAX_STRINGS_AND_CONTAINERS = 2_000_000, 300_000
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
Item = TypeVar("Item")
# A million wrong items must not make a million errors.
Many = Annotated[list[Item], Field(fail_fast=True)]


class Refusal(LlmdeployError):
    def __init__(self, http_status: int, message: str) -> None:
        super().__init__(message)
        self.http_status = http_status


class Body(BaseModel):
    """An object of a request. Each key is a field, `ignored` or `neutral`, or else is refused.

    Clients send null for what they leave out.
    """

    model_config = ConfigDict(allow_inf_nan=False)

    ignored: ClassVar[frozenset[str]] = frozenset()  # no value of these changes the answer
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {}  # not built; the values that ask nothing

    @model_validator(mode="before")
    @classmethod
    def _only_known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        fields, given, spelled = _fields_by_key(cls), {}, dict[str, str]()
        for key, value in data.items():
            if value is None:
                continue
            if key in fields:
                first = spelled.setdefault(fields[key], key)
                if data[first] != value:
                    raise ValueError(f"{first} and {key} are the same setting, and differ")
                given[key] = value
            elif key not in cls.ignored and value not in cls.neutral.get(key, ()):
                but = f", except as {json.dumps(cls.neutral[key][0])}" if key in cls.neutral else ""
                raise ValueError(f"{key!s:.100} is not supported{but}")
        return given


@cache
def _fields_by_key(body: type[Body]) -> dict[str, str]:
    keys = {}
    for name, field in body.model_fields.items():
        alias = field.validation_alias
        for key in alias.choices if isinstance(alias, AliasChoices) else [alias or name]:
            keys[str(key)] = name
    return keys


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def parse_json(data: bytes | bytearray | str) -> Json:
    try:
        _check_size(data)
        parsed = json.loads(data, parse_float=parse_float, parse_constant=_refuse_constant)
    except RecursionError:
        raise _too_deep() from None
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"not JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise InputError("expected a JSON object")
    return _cleaned(parsed, 1)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is no number")


def _check_size(data: bytes | bytearray | str) -> None:
    """Counts the values without making them."""
    if len(data) < MAX_STRINGS_AND_CONTAINERS:
        return
    if not isinstance(data, str) and not (coding := json.detect_encoding(data)).startswith("utf-8"):
        data = data.decode(coding, "surrogatepass")
    if isinstance(data, str):
        data = data.encode(errors="surrogatepass")
    text = np.frombuffer(bytes(data).replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    quotes = text == ord('"')
    strings = np.count_nonzero(quotes) // 2
    outside = text[~np.logical_xor.accumulate(quotes, out=quotes)].tobytes()
    if strings + outside.count(b"[") + outside.count(b"{") > MAX_STRINGS_AND_CONTAINERS:
        raise InputError(
            f"the JSON is limited to {MAX_STRINGS_AND_CONTAINERS:,} strings, arrays and objects, "
            f"and a conversation to {MAX_TURNS:,} messages"
        )
    if outside.count(b",") > MAX_VALUES:
        raise InputError(f"the JSON is limited to {MAX_VALUES:,} values")


def _cleaned(value: Any, depth: int) -> Any:
    if not isinstance(value, dict | list):
        return well_formed(value) if isinstance(value, str) else value
    if depth > MAX_NESTING:
        raise _too_deep()
    if isinstance(value, list):
        return [item if type(item) is int else _cleaned(item, depth + 1) for item in value]
    return {well_formed(key): _cleaned(item, depth + 1) for key, item in value.items()}


def _too_deep() -> InputError:
    return InputError(f"the JSON is nested deeper than the limit of {MAX_NESTING} levels")


def explain(error: Exception) -> tuple[int, Json]:
    """The HTTP status, and a body that OpenAI's and Anthropic's clients can both read."""
    status = 400 if isinstance(error, InputError | ValidationError) else 500
    if isinstance(error, ValidationError):
        # Of a union's errors, the one from the member that the input came nearest to.
        nearest = max(error.errors(), key=lambda e: (len(e["loc"]), e["type"] == "value_error"))
        where = ".".join(str(part) for part in nearest["loc"] if not set(str(part)) & set("[]"))
        message = f"{where}{': ' * bool(where)}{nearest['msg'].removeprefix('Value error, ')}"
    else:
        message = str(error)
    if isinstance(error, Refusal):
        status = error.http_status
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
    return status, {
        "type": "error",
        "error": {"message": message, "type": kind, "param": None, "code": code},
    }
