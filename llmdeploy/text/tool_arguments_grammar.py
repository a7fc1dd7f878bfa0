"""Translates the JSON schema of a tool's parameters to a grammar in the model's own notation."""

import json
import re
from typing import Any, NamedTuple

from llmdeploy.errors import InputError
from llmdeploy.text.json_schema import DEFINITION_KEYWORDS, allowed_types, constraining_keywords
from llmdeploy.text.json_values import Json
from llmdeploy.text.lark_builder import LarkBuilder
from llmdeploy.text.tool_arguments import GEMMA_QUOTE, ArgumentSyntax

_SIMPLE_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_SIMPLE_NAME = re.compile(r"[\w.-]+")
_XML_PARAMETER_END = "\n</parameter>\n"


class _Untranslatable(Exception):
    """The notation's grammar cannot enforce all that the schema says."""


class _Property(NamedTuple):
    name: str
    schema: Json
    optional: bool


def arguments_grammar(lark: LarkBuilder, syntax: ArgumentSyntax, schema: Json, strict: bool) -> str:
    """Returns a Lark expression for a call's arguments.

    If `syntax` cannot express the schema, the arguments are JSON, which every parser takes too.
    That JSON must follow the schema only if `strict`.
    """
    try:
        if syntax == "xml":
            return _xml_arguments(lark, schema)
        if syntax == "gemma":
            return _gemma_value(lark, schema)
    except _Untranslatable:
        pass
    except InputError:  # The schema has a number that cannot be enforced exactly.
        if strict:
            raise
    return lark.json_value(schema if strict else {"type": "object"})


def _xml_arguments(lark: LarkBuilder, schema: Json) -> str:
    definitions = {key: schema[key] for key in DEFINITION_KEYWORDS if key in schema}
    parameters = []
    for name, value_schema, optional in _properties(schema):
        start = lark.literal(f"<parameter={name}>\n")
        parameter = f"({start} {_xml_value_and_end(lark, value_schema, definitions)})"
        parameters.append(f"{parameter}?" if optional else parameter)
    return " ".join(parameters)


def _xml_value_and_end(lark: LarkBuilder, schema: Json, definitions: Json) -> str:
    """A string is written without quotes, and any other value as JSON."""
    types = allowed_types(schema)
    if types == {"string"}:
        return _unquoted_string(lark, schema, _XML_PARAMETER_END)
    if _is_nullable_string(schema):
        return lark.text_until(_XML_PARAMETER_END)
    if "string" in types or (not types and "$ref" not in schema):
        raise _Untranslatable
    return f"{lark.json_value(definitions | schema)} {lark.literal(_XML_PARAMETER_END)}"


def _gemma_value(lark: LarkBuilder, schema: Any) -> str:
    types = allowed_types(schema)
    if types == {"string"}:
        return f"{lark.literal(GEMMA_QUOTE)} {_unquoted_string(lark, schema, GEMMA_QUOTE)}"
    if types and types <= {"integer", "number", "boolean", "null"}:
        return lark.json_value(schema)
    if types == {"array"} and constraining_keywords(schema) == {"type", "items"}:
        item = lark.rule(_gemma_value(lark, schema["items"]))
        return f'"[" ({item} ("," {item})*)? "]"'
    return _gemma_object(lark, schema)


def _gemma_object(lark: LarkBuilder, schema: Any) -> str:
    """Gemma's template sorts an object's members by name, so the grammar does too."""
    # The rules are built from the last member backwards. Both match the remaining members: one for
    # when no member came before them, and one for when a comma must come first.
    without_comma = ""
    with_comma = ""
    properties = sorted(_properties(schema), key=lambda member: member.name.lower())
    for name, value_schema, optional in reversed(properties):
        member = lark.rule(f"{lark.literal(f'{name}:')} {_gemma_value(lark, value_schema)}")
        if optional:
            without_comma = lark.rule(f"{member} {with_comma} | {without_comma}")
            with_comma = lark.rule(f'("," {member})? {with_comma}')
        else:
            without_comma = lark.rule(f"{member} {with_comma}")
            with_comma = lark.rule(f'("," {member}) {with_comma}')
    return f'"{{" {without_comma} "}}"'


def _unquoted_string(lark: LarkBuilder, schema: Json, end_marker: str) -> str:
    """Matches free text or one value of an enum, and then `end_marker`."""
    keywords = constraining_keywords(schema) - {"type"}
    if not keywords:
        return lark.text_until(end_marker)
    if keywords != {"enum"}:
        raise _Untranslatable
    if not all(isinstance(value, str) and value for value in schema["enum"]):
        raise _Untranslatable
    choices = " | ".join(map(lark.literal, schema["enum"]))
    return f"({choices}) {lark.literal(end_marker)}"


def _is_nullable_string(schema: Json) -> bool:
    if constraining_keywords(schema) != {"anyOf"}:
        return False
    return sorted(map(json.dumps, schema["anyOf"])) == ['{"type": "null"}', '{"type": "string"}']


def _properties(schema: Any) -> list[_Property]:
    """The properties of an object's schema that does no more than list them."""
    if allowed_types(schema) != {"object"}:
        raise _Untranslatable
    if not constraining_keywords(schema) <= _SIMPLE_OBJECT_KEYWORDS:
        raise _Untranslatable
    properties = schema.get("properties")
    required = schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        raise _Untranslatable
    for name, value_schema in properties.items():
        if not isinstance(value_schema, dict) or not _SIMPLE_NAME.fullmatch(name):
            raise _Untranslatable
    if not all(isinstance(name, str) and name in properties for name in required):
        raise _Untranslatable
    return [
        _Property(name, value_schema, optional=name not in required)
        for name, value_schema in properties.items()
    ]
