"""Request bodies as JSON within limits, and failures as HTTP statuses."""

from __future__ import annotations

import json
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from llmdeploy.errors import InputError, LlmdeployError
from llmdeploy.text.dialects import Json, well_formed
from llmdeploy.text.exact_json import parse_float
from llmdeploy.text.prompting import PromptTooLong

MAX_BODY_BYTES, MAX_NESTING = 16 << 20, 64
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class Refusal(LlmdeployError):
    def __init__(self, http_status: int, message: str) -> None:
        super().__init__(message)
        self.http_status = http_status


class Body(BaseModel):
    """Clients send null for what they leave out, and fields that mean nothing here."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


def parse_json(data: bytes | bytearray | str) -> Json:
    try:
        parsed = json.loads(data, parse_float=parse_float)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise InputError(f"not JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise InputError("expected a JSON object")
    return _cleaned(parsed, 1)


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
    status, message = 400 if isinstance(error, InputError | ValidationError) else 500, str(error)
    if isinstance(error, ValidationError):
        deepest = max(error.errors(), key=lambda each: len(each["loc"]))
        where = ".".join(str(part) for part in deepest["loc"] if not set(str(part)) & set("[]"))
        message = f"{where}{': ' * bool(where)}{deepest['msg'].removeprefix('Value error, ')}"
    elif isinstance(error, Refusal):
        status = error.http_status
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
    return status, {
        "type": "error",
        "error": {"message": message, "type": kind, "param": None, "code": code},
    }
