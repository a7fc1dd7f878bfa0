"""Parses the arguments of a tool call, in each notation that models use for them."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from llmdeploy.text.json_schema import allowed_types, json_type_name
from llmdeploy.text.json_values import MODEL_JSON, Json
from llmdeploy.text.python_calls import PYTHON_CONSTANTS

GEMMA_QUOTE = '<|"|>'
_GEMMA_BARE_KEY = re.compile(r"(?<=[{,])\s*([^{}\[\],:]+?)\s*:")
_GEMMA_NONE = re.compile(r"(?<=[:,\[])None\b")


@dataclass(frozen=True)
class ParameterTags:
    """A notation that puts each argument between tags: a string as it is, all else as JSON."""

    start: str  # NAME stands for the parameter's name, and IS_STRING for true or false.
    end: str
    pattern: str  # It matches one argument, whatever the white space around its tags.
    opening: str  # the text with which any argument starts

    def parse(self, text: str, schema: Json) -> Json:
        # An end tag is part of the value, unless the end or another argument follows it.
        pattern = re.compile(rf"(?s)\s*{self.pattern}(?=\s*(?:{self.opening}|\Z))")
        properties = schema.get("properties")
        arguments = {}
        position = 0
        while position < len(text):
            match = pattern.match(text, position)
            if not match:
                raise ValueError("not a parameter")
            name = match["name"]
            types = allowed_types(properties.get(name) if isinstance(properties, dict) else None)
            if is_string := match.groupdict().get("is_string"):
                types = {"string"} if is_string == "true" else set()
            arguments[name] = _parse_unquoted_value(match["value"], types)
            position = match.end()
        return arguments


ArgumentSyntax = Literal["json", "gemma", "python"] | ParameterTags

QWEN_TAGS = ParameterTags(
    start="<parameter=NAME>\n",
    end="\n</parameter>\n",
    pattern=r"<parameter=(?P<name>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
    opening="<parameter=",
)
GLM_TAGS = ParameterTags(
    start="<arg_key>NAME</arg_key><arg_value>",
    end="</arg_value>",
    pattern=r"<arg_key>(?P<name>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    opening="<arg_key>",
)
MINIMAX_TAGS = ParameterTags(
    start='<parameter name="NAME">',
    end="</parameter>\n",
    pattern=r'<parameter name="(?P<name>[^"]+)">(?P<value>.*?)</parameter>',
    opening="<parameter name=",
)
DSML_TAGS = ParameterTags(
    start='<｜DSML｜parameter name="NAME" string="IS_STRING">',
    end="</｜DSML｜parameter>\n",
    pattern=(
        r'<｜DSML｜parameter name="(?P<name>[^"]+)" string="(?P<is_string>true|false)">'
        r"(?P<value>.*?)</｜DSML｜parameter>"
    ),
    opening="<｜DSML｜parameter",
)


def parse_arguments(syntax: ArgumentSyntax, text: str, schema: Json) -> Any:
    """Raises ValueError if `text` is malformed. `schema` is that of the tool's parameters.

    A JSON object is accepted in place of any notation.
    """
    if isinstance(syntax, ParameterTags) and not text.startswith("{"):
        return syntax.parse(text, schema)
    if syntax == "gemma" and not re.match(r'\{\s*"', text):
        return _parse_gemma(text)
    return MODEL_JSON.decode(text or "{}")


def _parse_unquoted_value(text: str, types: set[str]) -> Any:
    """Without quotes, only the schema's `types` can tell "12" from 12."""
    try:
        value = MODEL_JSON.decode(PYTHON_CONSTANTS.get(text.strip(), text))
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


def _parse_gemma(text: str) -> Any:
    """Gemma 4 writes JSON with unquoted keys, and with strings between `GEMMA_QUOTE`s."""
    json_parts = []
    for i, part in enumerate(text.split(GEMMA_QUOTE)):
        is_string = i % 2 == 1
        if is_string:
            json_parts.append(json.dumps(part))
        else:
            with_quoted_keys = _GEMMA_BARE_KEY.sub(lambda key: f"{json.dumps(key[1])}:", part)
            json_parts.append(_GEMMA_NONE.sub("null", with_quoted_keys))
    return MODEL_JSON.decode("".join(json_parts))
