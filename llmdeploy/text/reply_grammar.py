"""The grammar of a whole reply: free reasoning, then the answer or calls that are asked for."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark

from llmdeploy.errors import InputError
from llmdeploy.text.chat import Chat, Tool
from llmdeploy.text.dialects import HARMONY, HARMONY_ANSWER, LLAMA, QUOTE, Dialect, Json, types_of
from llmdeploy.text.exact_json import parse_float
from llmdeploy.text.grammar_trial import as_lark
from llmdeploy.text.reader import Start
from llmdeploy.text.schemas import exact_schema

# Bounded, or a weak model can fill its whole answer with white space.
_JSON_STYLE = {"whitespace_flexible": True, "whitespace_pattern": r"[\x20\x0A\x09]{1,24}"}
_REMARKS = {"description", "title", "default", "examples", "$schema", "$defs", "definitions"}
_ANY_TEXT = r"/(?s:.)*/"
_LARK_SCHEMA = re.compile(r"%json\s*(?=\{)")


@dataclass(frozen=True)
class Format:
    """What the answer's text must be. At most one is set."""

    json_schema: Json | None = None
    grammar: str | None = None  # GBNF or Lark
    regex: str | None = None

    def __post_init__(self) -> None:
        if sum(value is not None for value in vars(self).values()) > 1:
            raise InputError("give only one of a JSON schema, a grammar and a regex")

    def __bool__(self) -> bool:
        return self != Format()


class _Untranslatable(Exception):
    pass


class Shape:
    def __init__(self, dialect: Dialect, reserved: Mapping[str, int]) -> None:
        """`reserved` are the markers that are single tokens, which no free text can hold."""
        self._dialect, self._reserved = dialect, reserved
        self._rules: list[str] = []
        self._others: list[Json] = []

    def of_text(self, wanted: Format) -> list[Json]:
        return self._whole(self._answer(wanted))

    def of_reply(self, chat: Chat, wanted: Format, start: Start) -> list[Json] | None:
        """None if the model is free."""
        dialect, required = self._dialect, chat.tool_choice == "required"
        if not (wanted or required or any(tool.strict for tool in chat.offered)):
            return None
        opening = self._literal(HARMONY_ANSWER if dialect is HARMONY and start != "answer" else "")
        ways = [] if required else [f"{opening} {self._answer(wanted)}"]
        if chat.offered:
            first, rest = self._calls(chat)
            ways.append(f"{self._literal(first)} {rest}")
            if first and not required and not wanted:
                ways[-1] = f"{self._until(first)} {rest}"
        reply = self._rule(" | ".join(ways))
        if start == "answer":
            return self._whole(reply)
        thought = self._until(dialect.thought[1]) + r" /\n{0,2}/" * (dialect is not HARMONY)
        if start == "open":
            thought = f"({self._literal(dialect.thought[0])} {thought})?"
        return self._whole(f"{thought} {reply}")

    def _whole(self, start: str) -> list[Json]:
        return [{"lark_grammar": "\n".join([f"start: {start}", *self._rules])}, *self._others]

    def _rule(self, body: str, options: str = "") -> str:
        self._rules.append(f"r{len(self._rules)}{options}: {body}")
        return f"r{len(self._rules) - 1}"

    def _other(self, **grammar: Any) -> str:
        self._others.append({"name": f"g{len(self._others)}", **grammar})
        return f"@g{len(self._others) - 1}"

    def _json(self, schema: Any) -> str:
        return self._other(
            json_schema=exact_schema({} if schema is True else schema) | {"x-guidance": _JSON_STYLE}
        )

    def _split(self, text: str) -> list[str]:
        tokens = "|".join(re.escape(marker) for marker in self._reserved if marker in text)
        return list(filter(None, re.split(f"({tokens or '(?!)'})", text)))

    def _literal(self, text: str) -> str:
        parts = self._split(text)
        return " ".join(
            f"<[{self._reserved[p]}]>" if p in self._reserved else json.dumps(p, ensure_ascii=False)
            for p in parts
        )

    def _until(self, marker: str) -> str:
        """Any text, and then the marker."""
        first, *rest = self._split(marker)
        if first in self._reserved:
            return f"{_ANY_TEXT} {self._literal(marker)}"
        shortest = self._rule(f"{_ANY_TEXT} {self._literal(first)}", "[lazy]")
        return f"{shortest} {self._literal(''.join(rest))}"

    def _answer(self, wanted: Format) -> str:
        if wanted.json_schema is not None:
            return self._json(wanted.json_schema)
        if wanted.regex is not None:
            return f"/{regex_to_lark(wanted.regex.removeprefix('^'), 'dw')}/"
        if wanted.grammar is None:
            return r"/(\s*[^{\s](?s:.)*)?/" if self._dialect is LLAMA else _ANY_TEXT
        return self._other(lark_grammar=_with_exact_schemas(as_lark(wanted.grammar)))

    def _calls(self, chat: Chat) -> tuple[str, str]:
        """The marker that starts the calls, and the grammar of all that follows it."""
        dialect, required = self._dialect, chat.tool_choice == "required"
        call = self._rule(
            " | ".join(self._call(tool, required or tool.strict) for tool in chat.offered)
        )
        call, opening = f"{call} {self._literal(dialect.call[1])}", self._literal(dialect.call[0])
        single = chat.one_call or chat.named_tool or dialect.one_call
        more = "" if single else f'("\\n"? {opening} {call})*'
        if dialect.section[0]:
            return dialect.section[
                0
            ], f"{opening} {call} {more} {self._literal(dialect.section[1])}"
        return dialect.call[0], f"{call} {more}"

    def _call(self, tool: Tool, held: bool) -> str:
        before, after = self._dialect.written
        pieces = (self._literal(part.replace("NAME", tool.name)) for part in before.split("INDEX"))
        return (
            f"{' /[0-9]{1,4}/ '.join(pieces)} {self._arguments(tool, held)} {self._literal(after)}"
        )

    def _arguments(self, tool: Tool, held: bool) -> str:
        """In the model's own notation where that can say all that the schema does; else as JSON."""
        kind, schema = self._dialect.arguments, tool.schema
        try:
            if kind == "xml":
                return " ".join(
                    f"({self._xml(schema, name, own)}){'?' * optional}"
                    for name, own, optional in _properties(schema)
                )
            if kind == "gemma":
                return self._gemma(schema)
        except _Untranslatable:
            pass
        except InputError:
            if held:
                raise
        return self._json(schema if held else {"type": "object"})

    def _xml(self, whole: Json, name: str, schema: Json) -> str:
        opening, closing = self._literal(f"<parameter={name}>\n"), "\n</parameter>\n"
        if (
            (types := types_of(schema)) == {"string"}
            or _keys(schema) == {"anyOf"}
            and _is_optional_text(schema)
        ):
            return f"{opening} {self._string(schema if types == {'string'} else {}, closing)}"
        if "string" in types or not types and "$ref" not in schema:
            raise _Untranslatable
        definitions = {key: whole[key] for key in ("$defs", "definitions") if key in whole}
        return f"{opening} {self._json(definitions | schema)} {self._literal(closing)}"

    def _string(self, schema: Json, closing: str) -> str:
        if _keys(schema) <= {"type"}:
            return self._until(closing)
        if _keys(schema) - {"type"} != {"enum"} or not all(
            isinstance(v, str) and v for v in schema["enum"]
        ):
            raise _Untranslatable
        return f"({' | '.join(map(self._literal, schema['enum']))}) {self._literal(closing)}"

    def _gemma(self, schema: Any) -> str:
        types = types_of(schema)
        if types == {"string"}:
            return f"{self._literal(QUOTE)} {self._string(schema, QUOTE)}"
        if types and types <= {"integer", "number", "boolean", "null"}:
            return self._json(schema)
        if types == {"array"} and _keys(schema) == {"type", "items"}:
            item = self._rule(self._gemma(schema["items"]))
            return f'"[" ({item} ("," {item})*)? "]"'
        first, later = "", ""  # the grammar of the remaining members, with and without any before
        for name, own, optional in sorted(_properties(schema), key=lambda p: p[0].lower())[::-1]:
            member = self._rule(f"{self._literal(f'{name}:')} {self._gemma(own)}")
            first = self._rule(f"{member} {later}" + f" | {first}" * optional)
            later = self._rule(f'("," {member}){"?" * optional} {later}')
        return f'"{{" {first} "}}"'


def _with_exact_schemas(lark: str) -> str:
    """A Lark grammar can hold JSON schemas, each after `%json`."""
    decoder, parts, done = json.JSONDecoder(parse_float=parse_float), [], 0
    for match in _LARK_SCHEMA.finditer(lark):
        if match.start() >= done:
            try:
                schema, end = decoder.raw_decode(lark, match.end())
            except (ValueError, RecursionError):
                raise InputError("the grammar has a %json that no JSON follows") from None
            parts += [lark[done : match.end()], json.dumps(exact_schema(schema))]
            done = end
    return "".join(parts) + lark[done:]


def _keys(schema: Json) -> set[str]:
    return schema.keys() - _REMARKS


def _is_optional_text(schema: Json) -> bool:
    return sorted(map(json.dumps, schema["anyOf"])) == ['{"type": "null"}', '{"type": "string"}']


def _properties(schema: Any) -> Sequence[tuple[str, Json, bool]]:
    """Each name, schema, and whether it may be left out."""
    plain = {"type", "properties", "required", "additionalProperties"}
    if types_of(schema) != {"object"} or not _keys(schema) <= plain:
        raise _Untranslatable
    properties, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        raise _Untranslatable
    simple: Iterable[bool] = (
        isinstance(own, dict) and bool(re.fullmatch(r"[\w.-]+", name))
        for name, own in properties.items()
    )
    if not all(simple) or any(name not in list(properties) for name in required):
        raise _Untranslatable
    return [(name, own, name not in required) for name, own in properties.items()]
