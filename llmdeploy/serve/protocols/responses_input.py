"""Parses the input items and the tools of a request to OpenAI's Responses API."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from llmdeploy.errors import InputError
from llmdeploy.llm.messages import Content, Function, Role, ToolArguments
from llmdeploy.llm.request_model import FailFastList, RequestModel
from llmdeploy.text.chat import ChatMessage, Tool
from llmdeploy.text.json_values import Json
from llmdeploy.text.tool_call_formats import ToolCall

# Codex adds these by default. They would run on OpenAI's servers, so they are left out.
_HOSTED_TOOL_TYPES = ("web_search", "image_generation", "tool_search")
_CUSTOM_TOOL_PARAMETERS = {
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class InputItem(RequestModel):
    """An entry of `input`. This one class has the fields of all the types."""

    # These came with an item of an earlier response. Only OpenAI can read `encrypted_content`.
    ignored_keys = {
        "id",
        "status",
        "phase",
        "encrypted_content",
        "parsed_arguments",
        "internal_chat_message_metadata_passthrough",
    }
    neutral_values = {"caller": ({"type": "direct"},), "async": (False,)}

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
    arguments: ToolArguments = ""
    input: str = ""
    output: Content = ""

    def to_chat_message(self) -> ChatMessage:
        if self.type == "message":
            if self.content is None:
                raise InputError("input: a message needs its content; no earlier item is stored")
            return ChatMessage(self.role, self.content, name=self.name)
        if self.type == "reasoning":
            return ChatMessage("assistant", reasoning=self.content or self.summary)
        if self.type in ("function_call_output", "custom_tool_call_output"):
            return ChatMessage("tool", self.output, tool_call_id=self.call_id)
        is_custom = self.type == "custom_tool_call"
        arguments = json.dumps({"input": self.input}) if is_custom else self.arguments
        call = ToolCall(_qualified_name(self.namespace, self.name), arguments)
        return ChatMessage("assistant", tool_calls=[(self.call_id, call)])


def items_to_messages(items: Sequence[InputItem]) -> list[ChatMessage]:
    """An earlier response's reasoning, text and tool calls are items, and become one message."""
    messages: list[ChatMessage] = []
    one_per_item = (item.to_chat_message() for item in items)
    for role, run in groupby(one_per_item, lambda message: message.role):
        if role == "assistant":
            messages.append(_merge_assistant_messages(list(run)))
        else:
            messages += run
    return messages


def _merge_assistant_messages(messages: list[ChatMessage]) -> ChatMessage:
    return ChatMessage(
        role="assistant",
        content="".join(message.content for message in messages),
        reasoning="".join(message.reasoning for message in messages),
        tool_calls=[call for message in messages for call in message.tool_calls],
    )


class _CustomFormat(RequestModel):
    type: Literal["text", "grammar"] = "text"
    syntax: str = ""
    definition: str = ""


class _CustomTool(Function):
    """A tool that takes free text. The model sees it as a function with one string argument."""

    format: _CustomFormat = _CustomFormat()

    def to_tool(self) -> Tool:
        description = self.description
        if self.format.type == "grammar":
            description += f"\nThe input must follow this {self.format.syntax} grammar:\n"
            description += self.format.definition
        return Tool(self.name, description=description, parameters=_CUSTOM_TOOL_PARAMETERS)


class _Namespace(RequestModel):
    """A named group of tools. The model sees each of them as `namespace.name`."""

    ignored_keys = {"type"}

    name: str
    description: str = ""
    tools: FailFastList[Json]


@dataclass(frozen=True)
class ClientTool:
    """A tool as the model sees it, with what is needed to report a call in the client's terms."""

    tool: Tool
    name: str  # without the namespace
    namespace: str
    is_custom: bool

    def custom_input(self, arguments: str) -> str:
        """Extracts a custom tool's free text from the arguments that the model wrote."""
        if not arguments:
            return ""
        text = json.loads(arguments).get("input")
        return text if isinstance(text, str) else arguments


def parse_tools(tools: Sequence[Json], namespace: _Namespace | None = None) -> Iterator[ClientTool]:
    """Flattens the namespaces, and skips the hosted tools."""
    namespace_name = namespace.name if namespace else ""
    for i, entry in enumerate(tools):
        tool_type = str(entry.get("type"))
        if tool_type == "namespace" and not namespace:
            group = _Namespace.model_validate(entry)
            yield from parse_tools(group.tools, namespace=group)
        elif tool_type in ("function", "custom"):
            is_custom = tool_type == "custom"
            definition = (_CustomTool if is_custom else Function).model_validate(entry)
            tool = definition.to_tool()
            tool = replace(tool, name=_qualified_name(namespace_name, definition.name))
            if namespace and i == 0:  # Only the namespace's first tool carries its description.
                description = f"{namespace.description}\n{tool.description}".strip()
                tool = replace(tool, description=description)
            yield ClientTool(
                tool, name=definition.name, namespace=namespace_name, is_custom=is_custom
            )
        elif not tool_type.startswith(_HOSTED_TOOL_TYPES):
            raise InputError(f"tools: a tool of type {tool_type!r:.40} is not supported")


def _qualified_name(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name
