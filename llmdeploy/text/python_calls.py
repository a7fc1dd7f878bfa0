"""Tool calls in Python's notation, as LFM2 writes them: `[forecast(city='Oslo', days=2)]`.

Python's own parser cannot read them. A name may hold a hyphen or be a keyword, JSON's constants
mix with Python's, and a string may hold raw line breaks and quotes.
"""

import json
import re
from typing import Any

from llmdeploy.text.json_values import MODEL_JSON, Json

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}

_LITERAL = re.compile(
    r"""
    # A quote ends the string only if the value can end there.
    (?P<quote>["'])(?P<string>(?:[^\\]|\\.)*?)(?P=quote)(?=\s*[,:)\]}])
    | \b(?P<constant>True|False|None)(?=\s*[,)\]}])
    """,
    re.DOTALL | re.VERBOSE,
)
_ESCAPE = re.compile(r"""\\(?:u[0-9a-fA-F]{4}|["\\/bfnrt'])""")
_CALL_START = re.compile(r"\s*([\w.:-]+)\(\s*")
_KEYWORD = re.compile(r"([\w.-]+)\s*=\s*")
_COMMA = re.compile(r"\s*,?\s*")


def parse_python_calls(text: str) -> list[tuple[str, Any]]:
    """Returns each call's name and arguments. Raises ValueError if `text` is no list of calls."""
    text = text.strip()
    if not (text.startswith("[") and text.endswith("]")):
        raise ValueError("not a list")
    text = _LITERAL.sub(_literal_as_json, text[1:-1])
    calls = []
    position = 0
    while position < len(text):
        start = _expect(_CALL_START, text, position)
        arguments, position = _parse_arguments(text, start.end())
        calls.append((start[1], arguments))
        position = _expect(_COMMA, text, position).end()
    return calls


def write_python_arguments(arguments: Json) -> str:
    return ", ".join(f"{name}={_write_value(value)}" for name, value in arguments.items())


def _write_value(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return repr(value)
    return json.dumps(value, ensure_ascii=False)


def _parse_arguments(text: str, position: int) -> tuple[Json, int]:
    """Reads keyword arguments, or one JSON object, up to and including the closing bracket."""
    arguments: Json = {}
    while not text.startswith(")", position):
        if text.startswith("{", position):
            members, position = MODEL_JSON.raw_decode(text, position)
            arguments |= members
        else:
            keyword = _expect(_KEYWORD, text, position)
            arguments[keyword[1]], position = MODEL_JSON.raw_decode(text, keyword.end())
        position = _expect(_COMMA, text, position).end()
    return arguments, position + 1


def _expect(pattern: re.Pattern[str], text: str, position: int) -> re.Match[str]:
    if match := pattern.match(text, position):
        return match
    raise ValueError("not a call")


def _literal_as_json(literal: re.Match[str]) -> str:
    if literal["constant"]:
        return PYTHON_CONSTANTS[literal["constant"]]
    return json.dumps(_ESCAPE.sub(_unescape, literal["string"]))


def _unescape(escape: re.Match[str]) -> str:
    return "'" if escape[0] == r"\'" else json.loads(f'"{escape[0]}"')
