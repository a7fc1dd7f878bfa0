"""Parses messages and tools in OpenAI's chat form. The other APIs reuse parts of it."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, TypeAdapter, ValidationError

from llmdeploy.errors import InputError
from llmdeploy.llm.request_model import FailFastList, RequestModel, describe_validation_error
from llmdeploy.text.chat import IMAGE_MARK, MAX_MESSAGES, TOO_MANY_MESSAGES, Chat, ChatMessage, Tool
from llmdeploy.text.json_values import Json
from llmdeploy.text.tool_call_formats import ToolCall

# The prefix cache keeps every prompt that it can, so keys that ask for caching change nothing.
CACHE_HINT_KEYS = {"cache_control", "prompt_cache_breakpoint"}

_TEXT_PART_TYPES = (
    "text",
    "input_text",
    "output_text",
    "reasoning_text",
    "summary_text",
    "refusal",
)
_IMAGE_PART_TYPES = ("image_url", "input_image", "image")
_FULL_DETAIL = {"detail": ("auto", "high", "original")}
# Templates know only low, medium and high.
_NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class _TextPart(RequestModel):
    # Apart from the type, these are notes on an earlier answer, which clients send back with it.
    ignored_keys = CACHE_HINT_KEYS | {
        "type", "annotations", "citations", "logprobs", "parsed", "parsed_output",
    }  # fmt: skip

    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class _ImageSource(RequestModel):
    ignored_keys = {"media_type"}  # The image's own bytes say what it is.
    neutral_values = _FULL_DETAIL | {"type": ("base64", "url")}

    url: str | None = None
    data: str | None = None


def _wrap_bare_url(source: Any) -> Any:
    return {"url": source} if isinstance(source, str) else source


class _ImagePart(RequestModel):
    ignored_keys = CACHE_HINT_KEYS | {"type", "uuid"}
    neutral_values = _FULL_DETAIL | {"transformations": ({"oversized_image": "downsize"}, {})}

    source: Annotated[_ImageSource, BeforeValidator(_wrap_bare_url)] = Field(
        validation_alias=AliasChoices("image_url", "source")
    )


def parse_content_part(part: Any) -> str:
    """Returns the text of any API's content part. An image becomes its URL between marks."""
    part_type = part.get("type", "text") if isinstance(part, dict) else None
    if part_type in _IMAGE_PART_TYPES:
        source = _ImagePart.model_validate(part).source
        url = source.url if source.data is None else f"data:,{source.data}"
        if url is None or IMAGE_MARK in url:
            raise ValueError("an image needs its URL or its data")
        return IMAGE_MARK + url + IMAGE_MARK
    if part_type not in _TEXT_PART_TYPES:
        raise ValueError(f"a part of type {part_type!r:.40} is not supported")
    return _TextPart.model_validate(part).text.replace(IMAGE_MARK, "")


def join_content_parts(parts: Iterable[str]) -> str:
    """Puts a line break between two texts, and nothing next to an image."""
    runs = []
    for are_images, run in groupby(parts, lambda part: part.startswith(IMAGE_MARK)):
        separator = "" if are_images else "\n"
        runs.append(separator.join(run))
    return "".join(runs)


def _flatten_content(content: Any) -> Any:
    if isinstance(content, list):
        return join_content_parts(map(parse_content_part, content))
    if isinstance(content, str):
        return content.replace(IMAGE_MARK, "")
    return content


def _check_message_count(messages: Any) -> Any:
    if isinstance(messages, list) and len(messages) > MAX_MESSAGES:
        raise ValueError(TOO_MANY_MESSAGES)
    return messages


def _dump_if_object(arguments: Any) -> Any:
    return json.dumps(arguments) if isinstance(arguments, dict) else arguments


def _developer_as_system(role: Any) -> Any:
    return "system" if role == "developer" else role


type MessageList[Item] = Annotated[
    list[Item], Field(fail_fast=True, min_length=1), BeforeValidator(_check_message_count)
]
Content = Annotated[str, BeforeValidator(_flatten_content)]  # given as text or as a list of parts
ToolArguments = Annotated[str, BeforeValidator(_dump_if_object)]
Role = Annotated[
    Literal["system", "user", "assistant", "tool"], BeforeValidator(_developer_as_system)
]


class Function(RequestModel):
    """The definition of a tool, in OpenAI's or Anthropic's form."""

    # Every tool is offered from the start, and a call is streamed only once it is complete.
    ignored_keys = CACHE_HINT_KEYS | {"defer_loading", "eager_input_streaming", "output_schema"}
    neutral_values = {
        "type": ("function", "custom"),
        "allowed_callers": (["direct"],),
        "async": (False,),
    }

    name: str
    description: str = ""
    parameters: Json = Field({}, validation_alias=AliasChoices("parameters", "input_schema"))
    strict: bool = False
    input_examples: FailFastList[Json] = []

    def to_tool(self) -> Tool:
        lines = [self.description]
        for example in self.input_examples:
            lines.append(f"Example: {json.dumps(example, ensure_ascii=False)}")
        return Tool(
            self.name, description="\n".join(lines), parameters=self.parameters, strict=self.strict
        )


class _FunctionCall(RequestModel):
    ignored_keys = {"parsed_arguments"}

    name: str
    arguments: ToolArguments = ""


class _ToolCall(RequestModel):
    ignored_keys = CACHE_HINT_KEYS | {"index"}
    neutral_values = {"type": ("function",)}

    id: str = ""
    function: _FunctionCall


class Message(RequestModel):
    """One entry of `messages` in OpenAI's chat completions."""

    # Clients keep these notes beside a message, and send them back with it.
    ignored_keys = CACHE_HINT_KEYS | {
        "annotations", "parsed", "provider_specific_fields", "id", "timestamp",
    }  # fmt: skip
    neutral_values = {"images": ([],), "reasoning_details": ([],), "thinking_blocks": ([],)}

    role: Role
    name: str = ""
    content: Content | None = None
    refusal: Content = ""
    reasoning_content: str = ""
    reasoning: str = ""  # vLLM's name for `reasoning_content`
    tool_calls: FailFastList[_ToolCall] = []
    tool_call_id: str = ""

    def to_chat_message(self) -> ChatMessage:
        if self.content is None and self.role != "assistant":
            raise InputError(f"a message of the role {self.role} needs its content")
        return ChatMessage(
            role=self.role,
            content=(self.content or "") + self.refusal,
            reasoning=self.reasoning_content or self.reasoning,
            tool_calls=[
                (call.id, ToolCall(call.function.name, call.function.arguments))
                for call in self.tool_calls
            ],
            tool_call_id=self.tool_call_id,
            name=self.name,
        )


def parse_chat(messages: Sequence[Mapping[str, Any]]) -> Chat:
    """Parses a list of messages in OpenAI's form, as the Python API takes them."""
    try:
        parsed = TypeAdapter(FailFastList[Message]).validate_python(messages)
    except ValidationError as error:
        raise InputError(f"messages.{describe_validation_error(error)}") from None
    return Chat([message.to_chat_message() for message in parsed])


def reasoning_effort_kwargs(effort: str | None) -> Json:
    """Translates a request's reasoning effort to the variables that chat templates read."""
    if effort is None:
        return {}
    return {
        "enable_thinking": effort != "none",
        "reasoning_effort": _NEAREST_EFFORT.get(effort, effort),
    }
