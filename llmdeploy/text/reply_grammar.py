"""Builds the grammar of a whole reply: free reasoning, then a structured answer or tool calls."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from llguidance import regex_to_lark

from llmdeploy.errors import InputError
from llmdeploy.text.chat import Chat, Tool
from llmdeploy.text.grammar_sandbox import to_lark
from llmdeploy.text.json_values import Json
from llmdeploy.text.lark_builder import ANY_TEXT, LarkBuilder
from llmdeploy.text.output_parser import OutputStart
from llmdeploy.text.tool_arguments_grammar import arguments_grammar
from llmdeploy.text.tool_call_families import HARMONY, HARMONY_ANSWER_START, LLAMA
from llmdeploy.text.tool_call_formats import CALL_ID_LENGTH, ToolCallFormat

_TEXT_NOT_STARTING_WITH_BRACE = r"/(\s*[^{\s](?s:.)*)?/"
_UP_TO_TWO_NEWLINES = r"/\n{0,2}/"
_PLACEHOLDERS = {"INDEX": "/[0-9]{1,4}/", "UNIQUE": f"/[a-zA-Z0-9]{{{CALL_ID_LENGTH}}}/"}
_ASCII_CLASSES = "dw"  # In a client's regex, \d and \w match only ASCII.


@dataclass(frozen=True)
class StructuredOutput:
    """The structured output that a request asks for. At most one field is set; false if none is."""

    json_schema: Json | None = None
    grammar: str | None = None  # GBNF or Lark
    regex: str | None = None

    def __post_init__(self) -> None:
        given = [value for value in vars(self).values() if value is not None]
        if len(given) > 1:
            raise InputError("give only one of a JSON schema, a grammar and a regex")

    def __bool__(self) -> bool:
        return self != StructuredOutput()


class ReplyGrammarBuilder:
    """Builds one grammar for `GrammarCompiler`. The result is None if nothing is constrained."""

    def __init__(self, call_format: ToolCallFormat, reserved_tokens: Mapping[str, int]) -> None:
        self._format = call_format
        self._lark = LarkBuilder(reserved_tokens)
        self._leading_space = _UP_TO_TWO_NEWLINES if call_format.answer_starts_with_space else ""

    def for_raw_prompt(self, structured_output: StructuredOutput) -> list[Json] | None:
        if not structured_output:
            return None
        return self._lark.build(self._answer(structured_output))

    def for_chat(
        self, chat: Chat, structured_output: StructuredOutput, start: OutputStart
    ) -> list[Json] | None:
        lark = self._lark
        call_required = chat.tool_choice == "required"
        has_strict_tool = any(tool.strict for tool in chat.callable_tools)
        if not (structured_output or call_required or has_strict_tool):
            return None

        alternatives = []
        if not call_required:
            needs_header = self._format is HARMONY and start != "answer"
            header = lark.literal(HARMONY_ANSWER_START) if needs_header else ""
            alternatives.append(f"{header} {self._answer(structured_output)}")
        if chat.callable_tools:
            allow_text_before = not call_required and not structured_output
            alternatives.append(self._tool_calls(chat, allow_text_before))
        reply = lark.rule(" | ".join(alternatives))
        if start == "answer":
            return lark.build(reply)
        return lark.build(f"{self._reasoning(start)} {reply}")

    def _reasoning(self, start: OutputStart) -> str:
        reasoning = self._lark.text_until(self._format.reasoning_end)
        if self._format is not HARMONY:
            reasoning += f" {_UP_TO_TWO_NEWLINES}"
        if start == "undecided":
            opening = self._lark.literal(self._format.reasoning_start)
            return f"({self._leading_space} {opening} {reasoning})?"
        return reasoning

    def _answer(self, structured_output: StructuredOutput) -> str:
        if structured_output.json_schema is not None:
            return self._lark.json_value(structured_output.json_schema)
        if structured_output.regex is not None:
            regex = structured_output.regex.removeprefix("^")
            return f"/{regex_to_lark(regex, _ASCII_CLASSES)}/"
        if structured_output.grammar is not None:
            return self._lark.subgrammar(to_lark(structured_output.grammar))
        # For Llama 3, an answer that starts with a brace would be a call that no schema checked.
        return _TEXT_NOT_STARTING_WITH_BRACE if self._format is LLAMA else ANY_TEXT

    def _tool_calls(self, chat: Chat, allow_text_before: bool) -> str:
        lark = self._lark
        call_format = self._format
        call_required = chat.tool_choice == "required"
        bodies = [
            self._call_body(tool, strict=call_required or tool.strict)
            for tool in chat.callable_tools
        ]
        call = lark.rule(" | ".join(bodies))
        call_start = lark.literal(call_format.call_start)
        call_end = lark.literal(call_format.call_end)
        only_one_call = (
            not chat.parallel_tool_calls
            or chat.required_tool_name
            or call_format.one_call_per_message
        )
        if call_format.is_list:
            further_calls = "" if only_one_call else f'(", " {call})*'
            rest = f'"[" {call} {further_calls} "]" {call_end}'
        else:
            further_calls = "" if only_one_call else f'("\\n"? {call_start} {call} {call_end})*'
            rest = f"{call} {call_end} {further_calls}"

        first_marker = call_format.section_start or call_format.call_start
        if call_format.section_start:
            padding = lark.literal(call_format.section_padding)
            rest = (
                f"{padding} {call_start} {rest} {padding} {lark.literal(call_format.section_end)}"
            )
        if first_marker and allow_text_before:
            return f"{lark.text_until(first_marker)} {rest}"
        return f"{self._leading_space} {lark.literal(first_marker)} {rest}"

    def _call_body(self, tool: Tool, strict: bool) -> str:
        """Matches what stands between the two markers of a call of `tool`."""
        before = self._filled_in(self._format.before_arguments, tool)
        arguments = arguments_grammar(self._lark, self._format.argument_syntax, tool.schema, strict)
        return f"{before} {arguments} {self._filled_in(self._format.after_arguments, tool)}"

    def _filled_in(self, layout: str, tool: Tool) -> str:
        parts = re.split(f"({'|'.join(_PLACEHOLDERS)})", layout)
        return " ".join(
            _PLACEHOLDERS.get(part) or self._lark.literal(part.replace("NAME", tool.name))
            for part in parts
        )
