"""A tool call, and the description of a format from which calls are parsed and written."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llmdeploy.text.json_values import MODEL_JSON, Json, dumps_exact, replace_lone_surrogates
from llmdeploy.text.python_calls import parse_python_calls, write_python_arguments
from llmdeploy.text.tool_arguments import ArgumentSyntax, parse_arguments

ToolSchemas = Mapping[str, Json]  # the JSON schema of each tool's parameters, by the tool's name
CALL_ID_LENGTH = 9  # Mistral's ids are this many letters and digits.


@dataclass(frozen=True)
class ToolCall:
    """A model's call of a tool."""

    name: str
    arguments: str  # the text of a JSON object

    def arguments_object(self) -> Json:
        """A client sends back whatever a model once wrote, so malformed arguments must pass too."""
        try:
            arguments = json.loads(self.arguments or "{}")
        except ValueError, RecursionError:
            arguments = self.arguments
        return arguments if isinstance(arguments, dict) else {"arguments": arguments}


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    """The markers of one family of models. Any but the reasoning's may be empty.

    With CALL for `before_arguments ARGUMENTS after_arguments`, an answer's calls are laid out as:

        section_start (call_start CALL call_end)+ section_end

    or, with `is_list`, as:

        call_start [CALL, CALL] call_end
    """

    template_signature: tuple[str, ...]  # Only this family's chat templates contain all of these.
    section_start: str = ""
    section_padding: str = ""  # white space on the inner side of both of the section's markers
    call_start: str = ""
    # Here NAME stands for the tool's name, INDEX for the call's number, and UNIQUE for its id.
    before_arguments: str
    after_arguments: str = ""
    call_end: str = ""
    section_end: str = ""
    is_list: bool = False
    # This regex matches the text between `call_start` and `call_end`, and captures the name and
    # the arguments. Without one, a call is a JSON object which holds both.
    call_pattern: str = ""
    argument_syntax: ArgumentSyntax = "json"
    reasoning_start: str = "<think>"
    reasoning_end: str = "</think>"
    answer_tags: tuple[str, ...] = ()  # They enclose an answer that follows reasoning.
    answer_starts_with_space: bool = False  # whether white space before the answer is only layout
    other_markers: tuple[str, ...] = ()
    one_call_per_message: bool = False

    @property
    def markers(self) -> set[str]:
        """All that the output parser must see, even if the model writes it in control tokens."""
        calls = {self.section_start, self.call_start, self.call_end, self.section_end}
        reasoning = {self.reasoning_start, self.reasoning_end, *self.answer_tags}
        return {*calls, *reasoning, *self.other_markers} - {""}

    def parse(self, text: str, tools: ToolSchemas) -> list[ToolCall]:
        """Parses the text between a call's markers. Returns no call unless all are complete."""
        try:
            calls = self._names_and_arguments(text.strip(), tools)
            if all(isinstance(name, str) and isinstance(value, dict) for name, value in calls):
                return [
                    ToolCall(name, replace_lone_surrogates(dumps_exact(arguments)))
                    for name, arguments in calls
                ]
        except ValueError, LookupError, TypeError, RecursionError:
            pass
        return []

    def _names_and_arguments(self, text: str, tools: ToolSchemas) -> list[tuple[Any, Any]]:
        if self.argument_syntax == "python":
            return parse_python_calls(text)
        if not self.call_pattern:
            value = MODEL_JSON.decode(text)
            calls = value if self.is_list and isinstance(value, list) else [value]
            return [(call["name"], _json_call_arguments(call)) for call in calls]
        if match := re.fullmatch(self.call_pattern, text, re.DOTALL):
            schema = tools.get(match[1], {})
            return [(match[1], parse_arguments(self.argument_syntax, match[2].strip(), schema))]
        return []

    def write(self, calls: Sequence[ToolCall], escape: Callable[[str], str] = str) -> str:
        """Returns the calls with all of their markers. Names and arguments pass `escape`."""
        bodies = [self._write_body(call, index, escape) for index, call in enumerate(calls)]
        if self.is_list:
            bodies = [f"[{', '.join(bodies)}]"]
        section = "\n".join(self.call_start + body + self.call_end for body in bodies)
        return self.section_padding.join([self.section_start, section, self.section_end])

    def _write_body(self, call: ToolCall, index: int, escape: Callable[[str], str]) -> str:
        """Tagged and Gemma's arguments are written as JSON, which their parsers take too."""
        arguments = call.arguments
        if self.argument_syntax == "python":
            arguments = write_python_arguments(call.arguments_object())
        before, after = (
            text.replace("INDEX", str(index))
            .replace("UNIQUE", f"{index:0{CALL_ID_LENGTH}}")
            .replace("NAME", escape(call.name))
            for text in (self.before_arguments, self.after_arguments)
        )
        return before + escape(arguments) + after


def _json_call_arguments(call: Json) -> Any:
    arguments = call.get("arguments", call.get("parameters", {}))
    return MODEL_JSON.decode(arguments) if isinstance(arguments, str) else arguments
