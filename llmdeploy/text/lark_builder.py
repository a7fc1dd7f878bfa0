"""Assembles a grammar in llguidance's dialect of Lark, piece by piece."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llmdeploy.errors import InputError
from llmdeploy.text.json_values import Json, parse_float
from llmdeploy.text.schema_numbers import with_exact_numbers

ANY_TEXT = r"/(?s:.)*/"
# The white space is bounded, or else a weak model could fill its whole answer with it.
_JSON_STYLE = {"whitespace_flexible": True, "whitespace_pattern": r"[\x20\x0A\x09]{1,24}"}
_EMBEDDED_SCHEMA = re.compile(r"%json\s*(?=\{)")


class LarkBuilder:
    """Collects the rules of one grammar. All methods but `build` return a Lark expression."""

    def __init__(self, reserved_tokens: Mapping[str, int]) -> None:
        """`reserved_tokens` has the id of each marker that is one token and cannot be text."""
        self._reserved_tokens = reserved_tokens
        self._rules: list[str] = []
        self._subgrammars: list[Json] = []

    def build(self, start: str) -> list[Json]:
        """Returns the main grammar with `start` as its start rule, and then its subgrammars."""
        main = "\n".join([f"start: {start}", *self._rules])
        return [{"lark_grammar": main}, *self._subgrammars]

    def rule(self, body: str, lazy: bool = False) -> str:
        """Adds a rule and returns its name. A lazy rule matches as little as it can."""
        name = f"r{len(self._rules)}"
        self._rules.append(f"{name}[lazy]: {body}" if lazy else f"{name}: {body}")
        return name

    def literal(self, text: str) -> str:
        """Matches exactly `text`, with each reserved token in it as that token."""
        terms = []
        for part in self._split_at_reserved_tokens(text):
            if part in self._reserved_tokens:
                terms.append(f"<[{self._reserved_tokens[part]}]>")
            else:
                terms.append(json.dumps(part, ensure_ascii=False))
        return " ".join(terms)

    def text_until(self, marker: str) -> str:
        """Matches any text, up to and including the first `marker`."""
        first, *rest = self._split_at_reserved_tokens(marker)
        if first in self._reserved_tokens:
            return f"{ANY_TEXT} {self.literal(marker)}"
        if not rest:
            return self.rule(f"{ANY_TEXT} {self.literal(first)}", lazy=True)
        # The reserved token ends the text. Before it, the marker's start may occur many times.
        name = f"T{len(self._rules)}"
        self._rules.append(f"{name}: {ANY_TEXT} {self.literal(first)}")
        return f"{name} {self.literal(''.join(rest))}"

    def json_value(self, schema: Any) -> str:
        """Matches JSON that is valid under `schema`."""
        schema = with_exact_numbers({} if schema is True else schema)
        return self._add_subgrammar({"json_schema": schema | {"x-guidance": _JSON_STYLE}})

    def subgrammar(self, lark: str) -> str:
        """Matches a whole Lark grammar from a client."""
        return self._add_subgrammar({"lark_grammar": _with_exact_schemas(lark)})

    def _add_subgrammar(self, grammar: Json) -> str:
        name = f"g{len(self._subgrammars)}"
        self._subgrammars.append({"name": name, **grammar})
        return f"@{name}"

    def _split_at_reserved_tokens(self, text: str) -> list[str]:
        present = [re.escape(token) for token in self._reserved_tokens if token in text]
        parts = re.split(f"({'|'.join(present)})", text) if present else [text]
        return [part for part in parts if part]


def _with_exact_schemas(lark: str) -> str:
    """Applies `with_exact_numbers` to each JSON schema that a grammar embeds with `%json`."""
    decoder = json.JSONDecoder(parse_float=parse_float)
    parts = []
    position = 0
    for match in _EMBEDDED_SCHEMA.finditer(lark):
        if match.start() < position:  # It is inside the previous schema.
            continue
        try:
            schema, schema_end = decoder.raw_decode(lark, match.end())
        except ValueError, RecursionError:
            raise InputError("the grammar has a %json that no JSON follows") from None
        parts += [lark[position : match.end()], json.dumps(with_exact_numbers(schema))]
        position = schema_end
    return "".join(parts) + lark[position:]
