"""A conversation with its tools, in the one form to which every API's request is converted."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from llmdeploy.errors import InputError
from llmdeploy.text.json_values import Json
from llmdeploy.text.tool_call_formats import ToolCall, ToolSchemas

# A message's content is one string. An image appears in it as its URL between two of these marks.
IMAGE_MARK = "\ufdd1"
IMAGE_PATTERN = re.compile(f"{IMAGE_MARK}([^{IMAGE_MARK}]*){IMAGE_MARK}")

MAX_MESSAGES = 10_000  # Each tool call counts as a message too.
TOO_MANY_MESSAGES = f"a conversation is limited to {MAX_MESSAGES:,} messages and tool calls"

_TOOL_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str = ""
    parameters: Json = field(default_factory=dict)
    # Whether a grammar enforces the arguments' schema even when calling the tool is optional.
    strict: bool = False

    def __post_init__(self) -> None:
        if not _TOOL_NAME.fullmatch(self.name):
            raise InputError("a tool's name is 1 to 128 letters, digits, and any of _ . : -")

    @property
    def schema(self) -> Json:
        """The JSON schema of the arguments. A tool without parameters takes an empty object."""
        parameters = self.parameters or {"properties": {}, "additionalProperties": False}
        return {"type": "object"} | parameters


@dataclass(frozen=True)
class ChatMessage:
    """One message of a conversation."""

    role: str  # system, user, assistant or tool
    content: str = ""
    reasoning: str = ""
    tool_calls: Sequence[tuple[str, ToolCall]] = ()  # pairs of an id and a call
    tool_call_id: str = ""  # In a tool's message, this is the call that it answers.
    name: str = ""  # the speaker's name


@dataclass(frozen=True)
class Chat:
    """The messages and tools of a request, and the settings that shape its prompt."""

    messages: Sequence[ChatMessage]
    tools: Sequence[Tool] = ()
    tool_choice: str = "auto"  # auto, none or required
    required_tool_name: str | None = None  # set if `tool_choice` requires one particular tool
    parallel_tool_calls: bool = True
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    # With None, the last message is continued if it is the assistant's and has no tool calls.
    continue_final_message: bool | None = None

    def __post_init__(self) -> None:
        if not self.messages:
            raise InputError("the conversation has no messages")
        if sum(1 + len(message.tool_calls) for message in self.messages) > MAX_MESSAGES:
            raise InputError(TOO_MANY_MESSAGES)
        if self.continue_final_message and not self._can_continue:
            raise InputError("continue_final_message needs the assistant's words as a last message")
        if self.tool_choice == "required" and not self.callable_tools:
            if name := self.required_tool_name:
                raise InputError(f"tool_choice asks for '{name}', which is not among the tools")
            raise InputError("tool_choice asks for a tool, and there are none")

    @property
    def _can_continue(self) -> bool:
        last = self.messages[-1]
        return last.role == "assistant" and not last.tool_calls and len(self.messages) > 1

    @property
    def is_continued(self) -> bool:
        """Whether the model goes on with the last message instead of starting a new one."""
        return self._can_continue and self.continue_final_message is not False

    @property
    def callable_tools(self) -> list[Tool]:
        """The tools that `tool_choice` lets the model call. The prompt still lists all of them."""
        if self.tool_choice == "none":
            return []
        return [tool for tool in self.tools if self.required_tool_name in (None, tool.name)]

    @property
    def tool_schemas(self) -> ToolSchemas:
        return {tool.name: tool.schema for tool in self.callable_tools}
