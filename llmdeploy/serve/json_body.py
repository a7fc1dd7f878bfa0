"""Parses a request's JSON within limits on its size and nesting."""

import json
from typing import Any, NoReturn

import numpy as np

from llmdeploy.errors import InputError
from llmdeploy.text.chat import MAX_MESSAGES
from llmdeploy.text.json_values import Json, parse_float, replace_lone_surrogates

MAX_BODY_BYTES = 16 << 20
_MAX_NESTING = 64
# Each parsed value takes tens of bytes, and no other thread runs while the parser makes them.
_MAX_VALUES = 2_000_000
_MAX_STRINGS_AND_CONTAINERS = 300_000
_TOO_DEEP = f"the JSON is nested deeper than the limit of {_MAX_NESTING} levels"


def parse_json(data: bytes | bytearray | str) -> Json:
    """Returns a JSON object whose strings are all valid Unicode, or raises InputError."""
    try:
        _check_value_count(data)
        parsed = json.loads(data, parse_float=parse_float, parse_constant=_refuse_constant)
    except RecursionError:
        raise InputError(_TOO_DEEP) from None
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"not JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise InputError("expected a JSON object")
    return _sanitize(parsed, depth=1)


def _refuse_constant(name: str) -> NoReturn:
    """Python's parser takes NaN and Infinity, which are not JSON."""
    raise ValueError(f"{name} is no number")


def _check_value_count(data: bytes | bytearray | str) -> None:
    """Counts the values from their punctuation, without parsing them."""
    if len(data) < _MAX_STRINGS_AND_CONTAINERS:
        return
    # Without escaped backslashes and escaped quotes, every quote opens or closes a string.
    unescaped = _to_utf8(data).replace(b"\\\\", b"").replace(b'\\"', b"")
    characters = np.frombuffer(unescaped, np.uint8)
    is_quote = characters == ord('"')
    num_strings = np.count_nonzero(is_quote) // 2
    is_in_string = np.logical_xor.accumulate(is_quote, out=is_quote)
    outside_strings = characters[~is_in_string].tobytes()
    num_containers = outside_strings.count(b"[") + outside_strings.count(b"{")
    if num_strings + num_containers > _MAX_STRINGS_AND_CONTAINERS:
        raise InputError(
            f"the JSON is limited to {_MAX_STRINGS_AND_CONTAINERS:,} strings, arrays and objects, "
            f"and a conversation to {MAX_MESSAGES:,} messages"
        )
    if outside_strings.count(b",") > _MAX_VALUES:
        raise InputError(f"the JSON is limited to {_MAX_VALUES:,} values")


def _to_utf8(data: bytes | bytearray | str) -> bytes:
    if not isinstance(data, str):
        encoding = json.detect_encoding(data)
        if encoding.startswith("utf-8"):
            return bytes(data)
        data = data.decode(encoding, "surrogatepass")
    return data.encode(errors="surrogatepass")


def _sanitize(value: Any, depth: int) -> Any:
    """Returns a copy without lone surrogates, and checks the nesting on the way."""
    if isinstance(value, str):
        return replace_lone_surrogates(value)
    if not isinstance(value, dict | list):
        return value
    if depth > _MAX_NESTING:
        raise InputError(_TOO_DEEP)
    if isinstance(value, list):  # A list of token ids is long, so integers skip the call.
        return [item if type(item) is int else _sanitize(item, depth + 1) for item in value]
    return {replace_lone_surrogates(key): _sanitize(item, depth + 1) for key, item in value.items()}
