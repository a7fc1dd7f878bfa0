"""Messages and tools in OpenAI's chat form, which the other APIs share parts of."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, TypeAdapter, ValidationError

from llmdeploy.errors import InputError
from llmdeploy.serve.bodies import Body, explain
from llmdeploy.text.chat import IMAGE_MARK, Chat, Tool, Turn
from llmdeploy.text.dialects import Call, Json

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")


def read_content(content: Any) -> Any:
    """A list of parts, of any of the APIs, as one text."""
    if not isinstance(content, list):
        return content.replace(IMAGE_MARK, "") if isinstance(content, str) else content
    runs = groupby(map(_read_part, content), lambda text: text.startswith(IMAGE_MARK))
    return "".join(("" if images else "\n").join(run) for images, run in runs)


def _read_part(part: Any) -> str:
    kind = part.get("type", "text") if isinstance(part, dict) else None
    if kind in ("image_url", "input_image", "image"):
        source = part.get("image_url") or part.get("source")
        if isinstance(source, dict):
            source = f"data:,{source['data']}" if "data" in source else source.get("url")
        if not isinstance(source, str) or IMAGE_MARK in source:
            raise ValueError("an image needs its URL or its data")
        return IMAGE_MARK + source + IMAGE_MARK
    if kind not in (*_TEXT_PARTS, "refusal"):
        raise ValueError(f"a part of type {kind!r:.40} is not supported")
    if not isinstance(text := part.get("refusal" if kind == "refusal" else "text"), str):
        raise ValueError("a text part needs its `text`")
    return text.replace(IMAGE_MARK, "")


Content = Annotated[str, BeforeValidator(read_content)]
Arguments = Annotated[str, BeforeValidator(lambda v: json.dumps(v) if isinstance(v, dict) else v)]
Role = Annotated[
    Literal["system", "user", "assistant", "tool"],
    BeforeValidator(lambda role: "system" if role == "developer" else role),
]


class Function(Body):
    name: str
    description: str = ""
    parameters: Json = Field({}, validation_alias=AliasChoices("parameters", "input_schema"))
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class _FunctionCall(Body):
    name: str
    arguments: Arguments = ""


class _ToolCall(Body):
    id: str = ""
    function: _FunctionCall


class Message(Body):
    role: Role
    content: Content | None = None
    reasoning_content: str = Field(
        "", validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[_ToolCall] = []
    tool_call_id: str = ""

    def turn(self) -> Turn:
        if self.content is None and self.role != "assistant":
            raise InputError(f"a message of the role {self.role} needs its content")
        calls = [(c.id, Call(c.function.name, c.function.arguments)) for c in self.tool_calls]
        return Turn(self.role, self.content or "", self.reasoning_content, calls, self.tool_call_id)


def read_chat(messages: Sequence[Mapping[str, Any]]) -> Chat:
    try:
        return Chat([m.turn() for m in TypeAdapter(list[Message]).validate_python(messages)])
    except ValidationError as error:
        raise InputError(f"messages.{explain(error)[1]['error']['message']}") from None


def effort_values(effort: str | None) -> Json:
    """A reasoning effort, as the values that templates look for."""
    if effort is None:
        return {}
    level = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}.get(effort, effort)
    return {"enable_thinking": effort != "none", "reasoning_effort": level}
