"""Parses the arguments of a tool call, in each notation that models use for them."""

import json
import re
from collections.abc import Callable
from typing import Any, Literal

from llmdeploy.text.json_schema import allowed_types, json_type_name
from llmdeploy.text.json_values import Json, parse_float

ArgumentSyntax = Literal["json", "xml", "gemma"]

GEMMA_QUOTE = '<|"|>'
_GEMMA_BARE_KEY = re.compile(r"(?<=[{,])\s*([^{}\[\],:]+?)\s*:")
_GEMMA_NONE = re.compile(r"(?<=[:,\[])None\b")

_XML_PARAMETER = re.compile(
    r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))", re.DOTALL
)
# The templates with XML parameters write these three values as Python does.
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


def parse_arguments(syntax: ArgumentSyntax, text: str, schema: Json) -> Any:
    """Raises ValueError if `text` is malformed. `schema` is that of the tool's parameters."""
    return _PARSERS[syntax](text, schema)


def loads_model_json(text: str) -> Any:
    """Models write raw line breaks in strings, and numbers that a float would round."""
    return json.loads(text, strict=False, parse_float=parse_float)


def _parse_json(text: str, schema: Json) -> Any:
    return loads_model_json(text or "{}")


def _parse_xml(text: str, schema: Json) -> Any:
    """Parses a series of `<parameter=NAME>VALUE</parameter>`, or else a JSON object."""
    if text.startswith("{"):
        return _parse_json(text, schema)
    properties = schema.get("properties")
    arguments = {}
    position = 0
    while position < len(text):
        match = _XML_PARAMETER.match(text, position)
        if not match:
            raise ValueError("not a parameter")
        name, value = match.groups()
        value_schema = properties.get(name) if isinstance(properties, dict) else None
        arguments[name] = _parse_xml_value(value, allowed_types(value_schema))
        position = match.end()
    return arguments


def _parse_xml_value(text: str, types: set[str]) -> Any:
    """XML values have no quotes, so only the schema's `types` can tell "12" from 12."""
    try:
        value = loads_model_json(_PYTHON_CONSTANTS.get(text.strip(), text))
    except ValueError:
        return text
    if "string" not in types:
        return value
    if isinstance(value, str):
        return text
    type_name = json_type_name(value)
    if type_name in types or (type_name == "integer" and "number" in types):
        return value
    return text


def _parse_gemma(text: str, schema: Json) -> Any:
    """Gemma 4 writes JSON with unquoted keys, and with strings between `GEMMA_QUOTE`s."""
    if re.match(r'\{\s*"', text):
        return _parse_json(text, schema)
    json_parts = []
    for i, part in enumerate(text.split(GEMMA_QUOTE)):
        is_string = i % 2 == 1
        if is_string:
            json_parts.append(json.dumps(part))
        else:
            with_quoted_keys = _GEMMA_BARE_KEY.sub(lambda key: f"{json.dumps(key[1])}:", part)
            json_parts.append(_GEMMA_NONE.sub("null", with_quoted_keys))
    return loads_model_json("".join(json_parts))


_PARSERS: dict[ArgumentSyntax, Callable[[str, Json], Any]] = {
    "json": _parse_json,
    "xml": _parse_xml,
    "gemma": _parse_gemma,
}
