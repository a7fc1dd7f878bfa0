"""Tool-call formats: how each family of models writes its tool calls and marks its reasoning.

One `ToolCallFormat` drives both the output parser and the grammar that enforces a call. To support
another family, define its format here and add it to `TOOL_CALL_FORMATS`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from llmdeploy.text.json_values import Json, dumps_exact, replace_lone_surrogates
from llmdeploy.text.tool_arguments import (
    GEMMA_QUOTE,
    ArgumentSyntax,
    loads_model_json,
    parse_arguments,
)

ToolSchemas = Mapping[str, Json]  # the JSON schema of each tool's parameters, by the tool's name


@dataclass(frozen=True)
class ToolCall:
    """A model's call of a tool."""

    name: str
    arguments: str  # the text of a JSON object


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    """The markers of one family of models. Any but the reasoning's may be empty.

    The tool calls of an answer are laid out as:

        section_start (call_start before_arguments ARGUMENTS after_arguments call_end)+ section_end
    """

    template_signature: str  # text that only this family's chat templates contain
    section_start: str = ""
    call_start: str = ""
    before_arguments: str  # Here NAME stands for the tool's name, and INDEX for the call's number.
    after_arguments: str = ""
    call_end: str = ""
    section_end: str = ""
    # This regex matches the text between `call_start` and `call_end`, and captures the name and
    # the arguments. Without one, that text is a JSON object which holds both.
    call_pattern: str = ""
    argument_syntax: ArgumentSyntax = "json"
    reasoning_start: str = "<think>"
    reasoning_end: str = "</think>"
    other_markers: tuple[str, ...] = ()
    one_call_per_message: bool = False

    @property
    def markers(self) -> set[str]:
        """All that the output parser must see, even if the model writes it as a control token."""
        calls = {self.section_start, self.call_start, self.call_end, self.section_end}
        return {*calls, self.reasoning_start, self.reasoning_end, *self.other_markers} - {""}

    def parse(self, text: str, tools: ToolSchemas) -> ToolCall | None:
        """Parses the text between a call's markers. Returns None if it is not a complete call."""
        try:
            if not self.call_pattern:
                call = loads_model_json(text)
                name = call["name"]
                arguments = call.get("arguments", call.get("parameters", {}))
                if isinstance(arguments, str):
                    arguments = loads_model_json(arguments)
            elif match := re.fullmatch(self.call_pattern, text.strip(), re.DOTALL):
                name = match[1]
                schema = tools.get(name, {})
                arguments = parse_arguments(self.argument_syntax, match[2].strip(), schema)
            else:
                return None
            if isinstance(name, str) and isinstance(arguments, dict):
                return ToolCall(name, replace_lone_surrogates(dumps_exact(arguments)))
        except ValueError, LookupError, TypeError, RecursionError:
            pass
        return None

    def write(self, call: ToolCall) -> str:
        """Returns a single call with all of its markers, and with its arguments as JSON."""
        before = self.before_arguments.replace("NAME", call.name).replace("INDEX", "0")
        body = before + call.arguments + self.after_arguments
        return self.section_start + self.call_start + body + self.call_end + self.section_end


# gpt-oss writes a series of messages, each with a header that names its channel and recipient.
HARMONY = ToolCallFormat(
    template_signature="<|channel|>",
    before_arguments="<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
    call_pattern=r".*?to=functions\.([^\s<]+).*?<\|message\|>(.*)",
    reasoning_start="<|channel|>analysis<|message|>",
    reasoning_end="<|end|><|start|>assistant",
    other_markers=("<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"),
    one_call_per_message=True,
)
HARMONY_ANSWER_START = "<|channel|>final<|message|>"

DEEPSEEK = ToolCallFormat(
    template_signature="<｜tool▁sep｜>",
    section_start="<｜tool▁calls▁begin｜>",
    call_start="<｜tool▁call▁begin｜>",
    before_arguments="NAME<｜tool▁sep｜>",
    call_end="<｜tool▁call▁end｜>",
    section_end="<｜tool▁calls▁end｜>",
    call_pattern=(
        r"(?:function<｜tool▁sep｜>(?=\w))?([^\s<]+)(?:<｜tool▁sep｜>|\s*```json)(.*?)(?:```)?"
    ),
    other_markers=("<｜tool▁sep｜>",),
)

KIMI = ToolCallFormat(
    template_signature="<|tool_call_argument_begin|>",
    section_start="<|tool_calls_section_begin|>",
    call_start="<|tool_call_begin|>",
    before_arguments="functions.NAME:INDEX<|tool_call_argument_begin|>",
    call_end="<|tool_call_end|>",
    section_end="<|tool_calls_section_end|>",
    call_pattern=r"(?:functions\.)?([^\s<]+?)(?::\d+)?\s*<\|tool_call_argument_begin\|>(.*)",
    other_markers=("<|tool_call_argument_begin|>",),
)

GEMMA = ToolCallFormat(
    template_signature="<|tool_call>",
    call_start="<|tool_call>",
    before_arguments="call:NAME",
    call_end="<tool_call|>",
    call_pattern=r"call:([^\s{]+)(.*)",
    argument_syntax="gemma",
    reasoning_start="<|channel>thought",
    reasoning_end="<channel|>",
    other_markers=(GEMMA_QUOTE, "<|channel>"),
)

QWEN_XML = ToolCallFormat(
    template_signature="<parameter=",
    call_start="<tool_call>",
    before_arguments="\n<function=NAME>\n",
    after_arguments="</function>\n",
    call_end="</tool_call>",
    call_pattern=r"<function=([^>\s]+)>(.*)</function>",
    argument_syntax="xml",
)

# Llama 3 has no markers. An answer is a tool call if it is a JSON object that names a tool.
LLAMA = ToolCallFormat(
    template_signature="ipython",
    before_arguments='{"name": "NAME", "parameters": ',
    after_arguments="}",
    one_call_per_message=True,
)

# This is also the fallback for models that know no tools. Their system prompt then teaches it.
HERMES = ToolCallFormat(
    template_signature="",
    call_start="<tool_call>",
    before_arguments='\n{"name": "NAME", "arguments": ',
    after_arguments="}\n",
    call_end="</tool_call>",
)

# The first whose signature a template contains is the model's.
TOOL_CALL_FORMATS = (HARMONY, DEEPSEEK, KIMI, GEMMA, QWEN_XML, LLAMA, HERMES)


def detect_tool_call_format(template_source: str) -> ToolCallFormat:
    return next(
        call_format
        for call_format in TOOL_CALL_FORMATS
        if call_format.template_signature in template_source
    )
