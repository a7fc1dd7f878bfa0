"""A conversation, and the shape in which a model's template can take it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from llmdeploy.errors import InputError
from llmdeploy.text.dialects import HARMONY, PLAIN, Call, Dialect, Json, Schemas

IMAGE_MARK = "\ufdd1"  # on both sides of an image's address, within a turn's content
IMAGE = re.compile(f"{IMAGE_MARK}([^{IMAGE_MARK}]*){IMAGE_MARK}")
MAX_TURNS = 10_000  # with their calls
_TOOL_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_TOOLS_PROMPT = """You can call these tools:

{tools}

To call one, write exactly this, with its name and its arguments:
{example}"""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Json = field(default_factory=dict)
    strict: bool = False  # its arguments are held to the schema even when the model may choose

    def __post_init__(self) -> None:
        if not _TOOL_NAME.fullmatch(self.name):
            raise InputError("a tool's name is 1 to 128 letters, digits, and any of _ . : -")

    @property
    def schema(self) -> Json:
        return {"type": "object"} | (
            self.parameters or {"properties": {}, "additionalProperties": False}
        )


@dataclass(frozen=True)
class Turn:
    role: str  # system, user, assistant or tool
    content: str = ""
    reasoning: str = ""
    calls: Sequence[tuple[str, Call]] = ()  # each with its id
    call_id: str = ""  # which a tool's turn answers
    name: str = ""  # of the speaker


@dataclass(frozen=True)
class Chat:
    turns: Sequence[Turn]
    tools: Sequence[Tool] = ()
    tool_choice: str = "auto"  # or none, or required
    named_tool: str | None = None  # the one that is required
    one_call: bool = False
    template_values: Mapping[str, Any] = field(default_factory=dict)
    continue_final_message: bool | None = None  # None: if it is the assistant's, without calls

    def __post_init__(self) -> None:
        if not self.turns:
            raise InputError("the conversation has no messages")
        if sum(1 + len(turn.calls) for turn in self.turns) > MAX_TURNS:
            raise InputError(f"a conversation is limited to {MAX_TURNS:,} messages and tool calls")
        if self.continue_final_message and not self._can_continue:
            raise InputError("continue_final_message needs the assistant's words as a last message")
        if self.tool_choice == "required" and not self.offered:
            which = (
                f"'{self.named_tool}', which is not among the tools"
                if self.named_tool
                else "a tool, and there are none"
            )
            raise InputError(f"tool_choice asks for {which}")

    @property
    def _can_continue(self) -> bool:
        last = self.turns[-1]
        return last.role == "assistant" and not last.calls and len(self.turns) > 1

    @property
    def is_continued(self) -> bool:
        return self._can_continue and self.continue_final_message is not False

    @property
    def offered(self) -> list[Tool]:
        """The tools that the answer may call."""
        tools = () if self.tool_choice == "none" else self.tools
        return [tool for tool in tools if self.named_tool in (None, tool.name)]

    @property
    def schemas(self) -> Schemas:
        return {tool.name: tool.schema for tool in self.offered}


def for_template(chat: Chat, dialect: Dialect, source: str) -> tuple[list[Json], list[Json]]:
    """Messages and tools. What the template knows nothing of is written into the messages."""
    turns = _one_system_turn([_thought_apart(turn, dialect) for turn in chat.turns])
    tools = [
        {
            "type": "function",
            "function": {"name": t.name, "description": t.description, "parameters": t.schema},
        }
        for t in chat.tools
    ]
    if tools and not re.search(r"\btools\b", source):
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        lesson = _TOOLS_PROMPT.format(
            tools=listed, example=_written(dialect, Call("NAME", "{...}"))
        )
        turns, tools = _one_system_turn([*turns, Turn("system", lesson)], True), []
    if "tool_calls" not in source:
        turns = _joined([_as_plain(turn) for turn in turns])
    elif dialect.one_call:
        turns = _call_by_call(turns)
    return [_message(turn, dialect) for turn in turns], tools


def _thought_apart(turn: Turn, dialect: Dialect) -> Turn:
    """Some clients replay reasoning inside the content."""
    opening, closing = dialect.thought
    text = turn.content.lstrip()
    if turn.role != "assistant" or not text.startswith(opening) or closing not in text:
        return turn
    reasoning, _, content = text.removeprefix(opening).partition(closing)
    return replace(turn, reasoning=turn.reasoning or reasoning.strip(), content=content.lstrip())


def _one_system_turn(turns: list[Turn], gather: bool = False) -> list[Turn]:
    """Templates drop or refuse a later system turn, so that becomes the user's."""
    leading = next((i for i, turn in enumerate(turns) if turn.role != "system"), len(turns))
    own = [i for i, turn in enumerate(turns) if i < leading or gather and turn.role == "system"]
    rest = (turn for turn in turns[leading:] if not gather or turn.role != "system")
    first = [Turn("system", "\n\n".join(turns[i].content for i in own))] * bool(own)
    return first + [replace(turn, role="user") if turn.role == "system" else turn for turn in rest]


def _written(dialect: Dialect, call: Call) -> str:
    before, after = (
        part.replace("NAME", call.name).replace("INDEX", "0") for part in dialect.written
    )
    inner = f"{dialect.call[0]}{before}{call.arguments}{after}{dialect.call[1]}"
    return dialect.section[0] + inner + dialect.section[1]


def _as_plain(turn: Turn) -> Turn:
    if turn.role == "tool":
        return Turn("user", f"<tool_response>\n{turn.content}\n</tool_response>")
    parts = (turn.content, *(_written(PLAIN, call) for _, call in turn.calls))
    return replace(turn, content="\n".join(filter(None, parts)), calls=())


def _joined(turns: list[Turn]) -> list[Turn]:
    """Tool results in a row are one turn, since many templates insist that roles alternate."""
    joined = turns[:1]
    for turn in turns[1:]:
        if turn.role == joined[-1].role == "user" and joined[-1].content.endswith(
            "</tool_response>"
        ):
            joined[-1] = replace(turn, content=f"{joined[-1].content}\n{turn.content}")
        else:
            joined.append(turn)
    return joined


def _call_by_call(turns: list[Turn]) -> list[Turn]:
    """Each call in a turn of its own, followed by its result."""
    ordered, rest = [], list(turns)
    while rest:
        turn = rest.pop(0)
        for i, call in enumerate(turn.calls):
            ordered.append(Turn("assistant", calls=[call]) if i else replace(turn, calls=[call]))
            if result := next((t for t in rest if t.role == "tool" and t.call_id == call[0]), None):
                ordered.append(result)
                rest.remove(result)
        ordered += [turn] * (not turn.calls)
    return ordered


def _message(turn: Turn, dialect: Dialect) -> Json:
    message: Json = {"role": turn.role, "content": turn.content}
    if turn.name:
        message["name"] = turn.name
    if turn.reasoning:
        message |= dict.fromkeys(("reasoning_content", "thinking"), turn.reasoning)
    if turn.calls:
        message["tool_calls"] = [
            {
                "id": id_,
                "type": "function",
                "function": {"name": call.name, "arguments": _loaded(call)},
            }
            for id_, call in turn.calls
        ]
        if dialect is HARMONY and turn.reasoning:  # its template takes one or the other
            message |= {"thinking": f"{turn.reasoning}\n\n{turn.content}".strip(), "content": ""}
    if turn.role == "tool":
        message["tool_call_id"] = turn.call_id
    return message


def _loaded(call: Call) -> Json:
    """A client replays whatever a model once wrote, so any arguments must render."""
    try:
        arguments = json.loads(call.arguments or "{}")
    except (ValueError, RecursionError):
        arguments = call.arguments
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}
