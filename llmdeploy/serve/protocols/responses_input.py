"""The items and tools of a request to OpenAI's responses, as a conversation's."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from llmdeploy.errors import InputError
from llmdeploy.llm.messages import Arguments, Content, Function, Role
from llmdeploy.serve.bodies import Body, Many, names
from llmdeploy.text.chat import Tool, Turn
from llmdeploy.text.dialects import Call, Json

# These would run on OpenAI's servers, so they are not offered. Codex adds them by default.
_NOT_OFFERED = ("web_search", "image_generation", "tool_search")
_TEXT_INPUT = {
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class InputItem(Body):
    # What came with an item of an earlier answer. Only OpenAI can read encrypted_content.
    ignored = names(
        "id status phase encrypted_content parsed_arguments "
        "internal_chat_message_metadata_passthrough"
    )
    neutral = {"caller": ({"type": "direct"},), "async": (False,)}

    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
    ] = "message"
    role: Role = "user"
    content: Content | None = None
    summary: Content = ""
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: Arguments = ""
    input: str = ""
    output: Content = ""

    def turn(self) -> Turn:
        if self.type == "message":
            if self.content is None:
                raise InputError("input: a message needs its content; no earlier item is stored")
            return Turn(self.role, self.content, name=self.name)
        if self.type == "reasoning":
            return Turn("assistant", reasoning=self.content or self.summary)
        if self.type.endswith("_output"):
            return Turn("tool", self.output, call_id=self.call_id)
        is_custom = self.type == "custom_tool_call"
        arguments = json.dumps({"input": self.input}) if is_custom else self.arguments
        call = Call(_qualified(self.namespace, self.name), arguments)
        return Turn("assistant", calls=[(self.call_id, call)])


def turns_of(items: Sequence[InputItem]) -> list[Turn]:
    """The items of one answer become one turn."""
    turns: list[Turn] = []
    for role, run in groupby((item.turn() for item in items), lambda turn: turn.role):
        own = list(run)
        if role != "assistant":
            turns += own
            continue
        turns.append(
            Turn(
                role="assistant",
                content="".join(turn.content for turn in own),
                reasoning="".join(turn.reasoning for turn in own),
                calls=[call for turn in own for call in turn.calls],
            )
        )
    return turns


class _CustomFormat(Body):
    type: Literal["text", "grammar"] = "text"
    syntax: str = ""
    definition: str = ""


class _CustomTool(Function):
    """It takes free text, which the model writes as a function's only argument."""

    format: _CustomFormat = _CustomFormat()

    def tool(self) -> Tool:
        description = self.description
        if self.format.type == "grammar":
            syntax, definition = self.format.syntax, self.format.definition
            description += f"\nThe input must follow this {syntax} grammar:\n{definition}"
        return Tool(self.name, description, _TEXT_INPUT)


class _Namespace(Body):
    ignored = names("type")

    name: str
    description: str = ""
    tools: Many[Json]


@dataclass(frozen=True)
class Offered:
    """A tool as the model knows it, and as the client does."""

    tool: Tool
    name: str
    namespace: str
    is_custom: bool

    def custom_input(self, arguments: str) -> str:
        text = json.loads(arguments).get("input") if arguments else ""
        return text if isinstance(text, str) else arguments


def offered_tools(tools: Sequence[Json], namespace: _Namespace | None = None) -> Iterator[Offered]:
    for i, entry in enumerate(tools):
        kind = str(entry.get("type"))
        if kind == "namespace" and not namespace:
            inner = _Namespace.model_validate(entry)
            yield from offered_tools(inner.tools, inner)
        elif kind in ("function", "custom"):
            own = (_CustomTool if kind == "custom" else Function).model_validate(entry).tool()
            prefix = namespace.name if namespace else ""
            tool = replace(own, name=_qualified(prefix, own.name))
            if namespace and i == 0:  # said once, where the namespace's tools begin
                description = f"{namespace.description}\n{own.description}".strip()
                tool = replace(tool, description=description)
            yield Offered(tool, own.name, prefix, is_custom=kind == "custom")
        elif not kind.startswith(_NOT_OFFERED):
            raise InputError(f"tools: a tool of type {kind!r:.40} is not supported")


def _qualified(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name
