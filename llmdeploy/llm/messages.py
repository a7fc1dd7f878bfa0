"""Messages and tools in OpenAI's chat form, which the other APIs share parts of."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, TypeAdapter, ValidationError

from llmdeploy.errors import InputError
from llmdeploy.serve.bodies import Body, Item, Many, explain, names
from llmdeploy.text.chat import IMAGE_MARK, MAX_TURNS, Chat, Tool, Turn
from llmdeploy.text.dialects import Call, Json

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
_IMAGE_PARTS = ("image_url", "input_image", "image")
# Every prompt is cached wherever it can be, so marks that ask for that change nothing.
CACHE_MARKS = names("cache_control prompt_cache_breakpoint")
_FULL_DETAIL = {"detail": ("auto", "high", "original")}


class _TextPart(Body):
    # The others are notes on an earlier answer, which clients send back with it.
    ignored = CACHE_MARKS | names("type annotations citations logprobs parsed parsed_output")

    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class _ImageSource(Body):
    ignored = names("media_type")  # the data itself says
    neutral = _FULL_DETAIL | {"type": ("base64", "url")}

    url: str | None = None
    data: str | None = None


class _ImagePart(Body):
    ignored = CACHE_MARKS | names("type uuid")
    neutral = _FULL_DETAIL | {"transformations": ({"oversized_image": "downsize"}, {})}

    source: Annotated[
        _ImageSource, BeforeValidator(lambda v: {"url": v} if isinstance(v, str) else v)
    ] = Field(validation_alias=AliasChoices("image_url", "source"))


def read_content(content: Any) -> Any:
    """A list of parts, of any of the APIs, as one text."""
    if not isinstance(content, list):
        return content.replace(IMAGE_MARK, "") if isinstance(content, str) else content
    return join_parts(map(read_part, content))


def join_parts(parts: Iterable[str]) -> str:
    runs = groupby(parts, lambda text: text.startswith(IMAGE_MARK))
    return "".join(("" if images else "\n").join(run) for images, run in runs)


def read_part(part: Any) -> str:
    kind = part.get("type", "text") if isinstance(part, dict) else None
    if kind in _IMAGE_PARTS:
        source = _ImagePart.model_validate(part).source
        address = source.url if source.data is None else f"data:,{source.data}"
        if address is None or IMAGE_MARK in address:
            raise ValueError("an image needs its URL or its data")
        return IMAGE_MARK + address + IMAGE_MARK
    if kind not in _TEXT_PARTS:
        raise ValueError(f"a part of type {kind!r:.40} is not supported")
    return _TextPart.model_validate(part).text.replace(IMAGE_MARK, "")


def _few_enough(messages: Any) -> Any:
    if isinstance(messages, list) and len(messages) > MAX_TURNS:
        raise ValueError(f"a conversation is limited to {MAX_TURNS:,} messages and tool calls")
    return messages


Conversation = Annotated[Many[Item], Field(min_length=1), BeforeValidator(_few_enough)]
Content = Annotated[str, BeforeValidator(read_content)]
Arguments = Annotated[str, BeforeValidator(lambda v: json.dumps(v) if isinstance(v, dict) else v)]
Role = Annotated[
    Literal["system", "user", "assistant", "tool"],
    BeforeValidator(lambda role: "system" if role == "developer" else role),
]


class Function(Body):
    # Every tool is offered from the start, and a call is streamed once it is whole.
    ignored = CACHE_MARKS | names("defer_loading eager_input_streaming output_schema")
    neutral = {"type": ("function", "custom"), "allowed_callers": (["direct"],), "async": (False,)}

    name: str
    description: str = ""
    parameters: Json = Field({}, validation_alias=AliasChoices("parameters", "input_schema"))
    strict: bool = False
    input_examples: Many[Json] = []

    def tool(self) -> Tool:
        examples = (f"Example: {json.dumps(e, ensure_ascii=False)}" for e in self.input_examples)
        description = "\n".join([self.description, *examples])
        return Tool(self.name, description, self.parameters, self.strict)


class _FunctionCall(Body):
    ignored = names("parsed_arguments")

    name: str
    arguments: Arguments = ""


class _ToolCall(Body):
    ignored = CACHE_MARKS | names("index")
    neutral = {"type": ("function",)}

    id: str = ""
    function: _FunctionCall


class Message(Body):
    # What clients note beside a message, and send back with it.
    ignored = CACHE_MARKS | names("annotations parsed provider_specific_fields id timestamp")
    neutral = {"images": ([],), "reasoning_details": ([],), "thinking_blocks": ([],)}

    role: Role
    name: str = ""
    content: Content | None = None
    refusal: Content = ""
    reasoning_content: str = ""
    reasoning: str = ""  # as vLLM calls it
    tool_calls: Many[_ToolCall] = []
    tool_call_id: str = ""

    def turn(self) -> Turn:
        if self.content is None and self.role != "assistant":
            raise InputError(f"a message of the role {self.role} needs its content")
        return Turn(
            role=self.role,
            content=(self.content or "") + self.refusal,
            reasoning=self.reasoning_content or self.reasoning,
            calls=[(c.id, Call(c.function.name, c.function.arguments)) for c in self.tool_calls],
            call_id=self.tool_call_id,
            name=self.name,
        )


def read_chat(messages: Sequence[Mapping[str, Any]]) -> Chat:
    try:
        return Chat([m.turn() for m in TypeAdapter(Many[Message]).validate_python(messages)])
    except ValidationError as error:
        raise InputError(f"messages.{explain(error)[1]['error']['message']}") from None


def effort_values(effort: str | None) -> Json:
    """A reasoning effort, as the values that templates look for."""
    if effort is None:
        return {}
    level = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}.get(effort, effort)
    return {"enable_thinking": effort != "none", "reasoning_effort": level}
