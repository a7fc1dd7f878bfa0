"""Answers simple questions about a JSON schema."""

from typing import Any

from llmdeploy.text.json_values import Json

DEFINITION_KEYWORDS = ("$defs", "definitions")
_ANNOTATION_KEYWORDS = {"description", "title", "default", "examples", "$schema"}
# bool comes before int, because a bool is an int too.
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}


def allowed_types(schema: Any) -> set[str]:
    """The names of the JSON types that a schema allows. It is empty if the schema does not say."""
    if not isinstance(schema, dict):
        return set()
    declared = schema.get("type", [])
    types = {declared} if isinstance(declared, str) else set(map(str, declared))
    if "enum" in schema:
        types.update(map(json_type_name, schema["enum"]))
    elif "const" in schema:
        types.add(json_type_name(schema["const"]))
    for keyword in ("anyOf", "oneOf"):
        for branch in schema.get(keyword, ()):
            types |= allowed_types(branch)
    return types


def json_type_name(value: Any) -> str:
    for python_type, name in _TYPE_NAMES.items():
        if isinstance(value, python_type):
            return name
    return "null"


def constraining_keywords(schema: Json) -> set[str]:
    """The schema's keywords, without those that only describe it or define other schemas."""
    return schema.keys() - _ANNOTATION_KEYWORDS - set(DEFINITION_KEYWORDS)
