"""How each family of models writes its reasoning and its tool calls."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from llmdeploy.text.exact_json import dump_exactly, parse_float

Json = dict[str, Any]
Schemas = Mapping[str, Json]  # each tool's parameters, by its name
QUOTE = '<|"|>'  # Gemma's
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class Dialect:
    sign: str  # which only this family's templates hold
    call: tuple[str, str]  # the markers around one call
    # What stands between them, as a pattern for `parse` and as the text around a call's arguments.
    pattern: str
    written: tuple[str, str]
    arguments: str = "json"  # or `xml`, or `gemma`
    section: tuple[str, str] = ("", "")  # around all the calls of an answer
    thought: tuple[str, str] = ("<think>", "</think>")
    inner: tuple[str, ...] = ()  # other markers
    one_call: bool = False  # in each of the assistant's messages

    @property
    def markers(self) -> set[str]:
        return {*self.call, *self.section, *self.thought, *self.inner} - {""}

    def parse(self, text: str, tools: Schemas) -> Call | None:
        """None if the text between a call's markers is not a whole call."""
        try:
            if not self.pattern:
                whole = _loads(text)
                name, arguments = whole["name"], whole.get("arguments", whole.get("parameters", {}))
                arguments = _loads(arguments) if isinstance(arguments, str) else arguments
            elif match := re.fullmatch(self.pattern, text.strip(), re.DOTALL):
                name, body = match[1], match[2].strip()
                arguments = _ARGUMENTS[self.arguments](body, tools.get(name, {}))
            else:
                return None
            if isinstance(name, str) and isinstance(arguments, dict):
                return Call(name, well_formed(dump_exactly(arguments)))
        except (ValueError, LookupError, TypeError, RecursionError):
            pass
        return None


def _loads(text: str) -> Any:
    """Models write raw line breaks in strings, and numbers that a float would change."""
    return json.loads(text, strict=False, parse_float=parse_float)


def well_formed(text: str) -> str:
    """JSON can carry half a surrogate pair, which UTF-8 cannot."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _json_arguments(text: str, schema: Json) -> Any:
    return _loads(text or "{}")


def _xml_arguments(text: str, schema: Json) -> Any:
    """Values are not quoted, so the schema says which of them are strings."""
    if text.startswith("{"):
        return _json_arguments(text, schema)
    pattern = r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))"
    arguments, at, properties = {}, 0, schema.get("properties")
    while at < len(text):
        if not (match := re.compile(pattern, re.DOTALL).match(text, at)):
            raise ValueError("not a parameter")
        own = properties.get(match[1]) if isinstance(properties, dict) else None
        arguments[match[1]], at = _typed(match[2], types_of(own)), match.end()
    return arguments


def types_of(schema: Any) -> set[str]:
    """Empty if the schema does not say."""
    if not isinstance(schema, dict):
        return set()
    stated, values = (
        schema.get("type", []),
        schema.get("enum", [schema["const"]] if "const" in schema else []),
    )
    found = {stated} if isinstance(stated, str) else set(map(str, stated))
    branches = (types_of(branch) for key in ("anyOf", "oneOf") for branch in schema.get(key, ()))
    return found.union(map(_type_name, values), *branches)


def _type_name(value: Any) -> str:
    names = {
        str: "string",
        bool: "boolean",
        int: "integer",
        float: "number",
        list: "array",
        dict: "object",
    }
    return next((name for kind, name in names.items() if isinstance(value, kind)), "null")


def _typed(text: str, types: set[str]) -> Any:
    try:  # the template writes these three as Python does
        value = _loads({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
    except ValueError:
        return text
    fits = _type_name(value) in types | ({"integer"} if "number" in types else set())
    return value if "string" not in types or fits and not isinstance(value, str) else text


def _gemma_arguments(text: str, schema: Json) -> Any:
    """JSON, but with bare keys and with strings between `QUOTE`s."""
    if re.match(r'\{\s*"', text):
        return _json_arguments(text, schema)
    parts = text.split(QUOTE)
    for i, part in enumerate(parts):
        bare = re.sub(
            r"(?<=[{,])\s*([^{}\[\],:]+?)\s*:", lambda key: f"{json.dumps(key[1])}:", part
        )
        parts[i] = json.dumps(part) if i % 2 else re.sub(r"(?<=[:,\[])None\b", "null", bare)
    return _loads("".join(parts))


_ARGUMENTS: dict[str, Callable[[str, Json], Any]] = {
    "json": _json_arguments,
    "xml": _xml_arguments,
    "gemma": _gemma_arguments,
}

HARMONY = Dialect(
    "<|channel|>",
    ("", ""),
    r".*?to=functions\.([^\s<]+).*?<\|message\|>(.*)",
    ("<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>", ""),
    thought=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    inner=("<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"),
    one_call=True,
)
HARMONY_ANSWER = "<|channel|>final<|message|>"
# Llama 3 marks nothing: an answer that is a JSON object naming a tool is a call.
LLAMA = Dialect("ipython", ("", ""), "", ('{"name": "NAME", "parameters": ', "}"), one_call=True)
# Also for models that know no tools, which the prompt then teaches this form.
PLAIN = Dialect(
    "", ("<tool_call>", "</tool_call>"), "", ('\n{"name": "NAME", "arguments": ', "}\n")
)

DIALECTS = (
    HARMONY,
    Dialect(
        "<｜tool▁sep｜>",
        ("<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"),
        r"(?:function<｜tool▁sep｜>(?=\w))?([^\s<]+)(?:<｜tool▁sep｜>|\s*```json)(.*?)(?:```)?",
        ("NAME<｜tool▁sep｜>", ""),
        section=("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
        inner=("<｜tool▁sep｜>",),
    ),
    Dialect(
        "<|tool_call_argument_begin|>",
        ("<|tool_call_begin|>", "<|tool_call_end|>"),
        r"(?:functions\.)?([^\s<]+?)(?::\d+)?\s*<\|tool_call_argument_begin\|>(.*)",
        ("functions.NAME:INDEX<|tool_call_argument_begin|>", ""),
        section=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        inner=("<|tool_call_argument_begin|>",),
    ),
    Dialect(
        "<|tool_call>",
        ("<|tool_call>", "<tool_call|>"),
        r"call:([^\s{]+)(.*)",
        ("call:NAME", ""),
        "gemma",
        thought=("<|channel>thought", "<channel|>"),
        inner=(QUOTE, "<|channel>"),
    ),
    Dialect(
        "<parameter=",
        ("<tool_call>", "</tool_call>"),
        r"<function=([^>\s]+)>(.*)</function>",
        ("\n<function=NAME>\n", "</function>\n"),
        "xml",
    ),
    LLAMA,
    PLAIN,
)


def dialect_of(template: str) -> Dialect:
    return next(dialect for dialect in DIALECTS if dialect.sign in template)
