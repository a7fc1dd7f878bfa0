"""Translates the JSON schema of a tool's parameters to a grammar in the model's own notation."""

import json
import re
from typing import Any, NamedTuple

from llmdeploy.errors import InputError
from llmdeploy.text.json_schema import DEFINITION_KEYWORDS, allowed_types, constraining_keywords
from llmdeploy.text.json_values import Json
from llmdeploy.text.lark_builder import LarkBuilder
from llmdeploy.text.tool_arguments import GEMMA_QUOTE, ArgumentSyntax, ParameterTags

_SIMPLE_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_SIMPLE_NAME = re.compile(r"[\w.-]+")
_PYTHON_BOOLEAN = '"True" | "False"'
# A quote before a letter is an apostrophe, which LFM2's template does not escape.
_SINGLE_QUOTED_STRING = r"/'([^'\\]|\\(?s:.)|'[a-zA-Z])*'/"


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
        if isinstance(syntax, ParameterTags):
            return _tagged_arguments(lark, syntax, schema)
        if syntax == "python":
            return _python_arguments(lark, schema)
        if syntax == "gemma":
            return _gemma_value(lark, schema)
    except _Untranslatable:
        pass
    except InputError:  # The schema has a number that cannot be enforced exactly.
        if strict:
            raise
    return lark.json_value(schema if strict else {"type": "object"})


def _tagged_arguments(lark: LarkBuilder, tags: ParameterTags, schema: Json) -> str:
    parameters = []
    for name, value_schema, optional in _properties(schema):
        parameter = f"({_tagged_argument(lark, tags, name, value_schema, _definitions(schema))})"
        parameters.append(f"{parameter}?" if optional else parameter)
    return " ".join(parameters)


def _tagged_argument(
    lark: LarkBuilder, tags: ParameterTags, name: str, schema: Json, definitions: Json
) -> str:
    """A string is written without quotes, and any other value as JSON."""
    string_start, json_start = (
        lark.literal(tags.start.replace("IS_STRING", is_string).replace("NAME", name))
        for is_string in ("true", "false")
    )
    types = allowed_types(schema)
    if types == {"string"}:
        return f"{string_start} {_unquoted_string(lark, schema, tags.end)}"
    if _is_nullable_string(schema):
        string = f"{string_start} {lark.text_until(tags.end)}"
        if string_start == json_start:  # Free text can spell null.
            return string
        return f"{string} | {json_start} {lark.literal(f'null{tags.end}')}"
    if "string" in types or (not types and "$ref" not in schema):
        raise _Untranslatable
    value = lark.json_value(definitions | schema)
    if _is_any(schema, "boolean"):  # Qwen's templates write it as Python does.
        value = f"({value} | {_PYTHON_BOOLEAN})"
    return f"{json_start} {value} {lark.literal(tags.end)}"


def _python_arguments(lark: LarkBuilder, schema: Json) -> str:
    members = []
    for name, value_schema, optional in _properties(schema):
        value = _python_value(lark, value_schema, _definitions(schema))
        members.append((f"{lark.literal(f'{name}=')} {value}", optional))
    return _separated(lark, members, separator=", ")


def _python_value(lark: LarkBuilder, schema: Any, definitions: Json) -> str:
    """Any value may be JSON. The simple ones may be in Python's spelling too."""
    if not isinstance(schema, dict):
        raise _Untranslatable
    types = allowed_types(schema)
    keywords = constraining_keywords(schema)
    if types == {"array"} and keywords == {"type", "items"}:
        item = _python_value(lark, schema["items"], definitions)
        return f'"[" ({item} (", " {item})*)? "]"'
    spellings = [lark.json_value(definitions | schema)]
    if _is_any(schema, "string") or _is_nullable_string(schema):
        spellings.append(_SINGLE_QUOTED_STRING)
    if _is_nullable_string(schema):
        spellings.append('"None"')
    if _is_any(schema, "boolean"):
        spellings.append(_PYTHON_BOOLEAN)
    if types == {"string"} and keywords - {"type"} == {"enum"}:
        spellings += [lark.literal(repr(value)) for value in schema["enum"] if value.isprintable()]
    return lark.rule(" | ".join(spellings))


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
    properties = sorted(_properties(schema), key=lambda member: member.name.lower())
    members = [
        (f"{lark.literal(f'{name}:')} {_gemma_value(lark, value_schema)}", optional)
        for name, value_schema, optional in properties
    ]
    return f'"{{" {_separated(lark, members, separator=",")} "}}"'


def _separated(lark: LarkBuilder, members: list[tuple[str, bool]], separator: str) -> str:
    """Matches expressions in order, between separators. Each is paired with whether it may lack."""
    # The rules are built from the last member backwards. Both match the remaining members: one for
    # when no member came before them, and one for when a comma must come first.
    comma = lark.literal(separator)
    without_comma = ""
    with_comma = ""
    for expression, optional in reversed(members):
        member = lark.rule(expression)
        if optional:
            without_comma = lark.rule(f"{member} {with_comma} | {without_comma}")
            with_comma = lark.rule(f"({comma} {member})? {with_comma}")
        else:
            without_comma = lark.rule(f"{member} {with_comma}")
            with_comma = lark.rule(f"({comma} {member}) {with_comma}")
    return without_comma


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


def _definitions(schema: Json) -> Json:
    return {key: schema[key] for key in DEFINITION_KEYWORDS if key in schema}


def _is_any(schema: Json, type_name: str) -> bool:
    """Whether the schema allows every value of one type, and no other."""
    return constraining_keywords(schema) == {"type"} and schema["type"] == type_name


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
