"""Converts a conversation to the `messages` and `tools` that a model's chat template can render.

Templates differ in what they support. Whatever a template does not know, such as tools or a second
system message, is rewritten into ordinary messages.
"""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import replace

from llmdeploy.text.chat import Chat, ChatMessage, Tool
from llmdeploy.text.control_tokens import EscapedText
from llmdeploy.text.json_values import Json
from llmdeploy.text.tool_call_families import (
    GRANITE_3,
    HARMONY,
    LFM,
    MISTRAL,
    MISTRAL_NEMO,
    MISTRAL_SMALL_32,
    NEMOTRON_NANO_2,
    PHI_4_MINI,
    detect_tool_call_format,
)
from llmdeploy.text.tool_call_formats import CALL_ID_LENGTH, ToolCall, ToolCallFormat

_TESTS_FOR_TOOL_ROLE = re.compile(r"""==\s*["']tool["']""")
_TOOLS_PROMPT = """You can call these tools:

{tools}

To call one, write exactly this, with its name and its arguments:
{example}"""


def build_template_inputs(
    chat: Chat, template_source: str, escape: Callable[[str], str]
) -> tuple[list[Json], list[Json], Json]:
    """Returns the values of the template's variables `messages` and `tools`, and its others."""
    call_format = detect_tool_call_format(template_source)
    kwargs = dict(chat.template_kwargs)
    messages = [_extract_reasoning(message, call_format) for message in chat.messages]
    messages = _merge_system_messages(messages)
    if call_format is NEMOTRON_NANO_2 and kwargs.get("enable_thinking") is False:
        messages = _append_to_system_message(messages, "/no_think")
    if call_format is GRANITE_3 and "enable_thinking" in kwargs:
        kwargs.setdefault("thinking", kwargs["enable_thinking"])

    tools = [_tool_json(tool) for tool in chat.tools]
    if tools and "xml_tools" in template_source:  # SmolLM3's first template knows no other name.
        kwargs["xml_tools"] = tools
    elif tools and not re.search(r"\btools\b", template_source):
        messages = _append_to_system_message(messages, _tools_prompt(tools, call_format))
        tools = []

    messages = _adapt_tool_use(messages, template_source, call_format, escape)
    if "must alternate" in template_source:
        messages = _alternate_roles(messages)
    rendered = [_message_json(message, call_format, template_source) for message in messages]
    if tools and call_format is PHI_4_MINI:  # It takes them as text, with the system message.
        if rendered[0]["role"] != "system":
            rendered.insert(0, {"role": "system", "content": ""})
        rendered[0]["tools"] = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
    return rendered, tools, kwargs


def _extract_reasoning(message: ChatMessage, call_format: ToolCallFormat) -> ChatMessage:
    """Some clients send earlier reasoning back inside the content, with its markers."""
    start, end = call_format.reasoning_start, call_format.reasoning_end
    text = message.content.lstrip()
    if message.role != "assistant" or not text.startswith(start) or end not in text:
        return message
    reasoning, _, content = text.removeprefix(start).partition(end)
    return replace(
        message, reasoning=message.reasoning or reasoning.strip(), content=content.lstrip()
    )


def _merge_system_messages(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Joins the leading system messages into one.

    Templates drop or refuse a system message that comes later, so that becomes a user message.
    """
    num_leading = next(
        (i for i, message in enumerate(messages) if message.role != "system"), len(messages)
    )
    merged = []
    if num_leading:
        content = "\n\n".join(message.content for message in messages[:num_leading])
        merged.append(ChatMessage("system", content))
    for message in messages[num_leading:]:
        merged.append(replace(message, role="user") if message.role == "system" else message)
    return merged


def _append_to_system_message(messages: list[ChatMessage], text: str) -> list[ChatMessage]:
    first, *rest = messages
    if first.role == "system":
        return [ChatMessage("system", f"{first.content}\n\n{text}"), *rest]
    return [ChatMessage("system", text), *messages]


def _tools_prompt(tools: list[Json], call_format: ToolCallFormat) -> str:
    """Instructions that teach tool calls to a model whose template does not mention tools."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return _TOOLS_PROMPT.format(
        tools=listing, example=call_format.write([ToolCall("NAME", "{...}")])
    )


def _adapt_tool_use(
    messages: list[ChatMessage],
    template_source: str,
    call_format: ToolCallFormat,
    escape: Callable[[str], str],
) -> list[ChatMessage]:
    """Rewrites earlier tool calls and their results as far as the template needs it."""
    if "tool_calls" in template_source:
        if call_format.one_call_per_message:
            return _split_parallel_tool_calls(messages)
        return messages
    messages = [_inline_tool_calls(message, call_format, escape) for message in messages]
    # Granite's and LFM2's templates write any role's name, and their models know this one.
    if call_format in (GRANITE_3, LFM) or _TESTS_FOR_TOOL_ROLE.search(template_source):
        return messages
    return _merge_tool_results([_inline_tool_result(message) for message in messages])


def _inline_tool_calls(
    message: ChatMessage, call_format: ToolCallFormat, escape: Callable[[str], str]
) -> ChatMessage:
    """Writes the calls into the content as the model did, with their markers as control tokens."""
    if not message.tool_calls:
        return message
    text = call_format.write([call for _, call in message.tool_calls], escape)
    if message.content:
        text = f"{escape(message.content)}\n{text}"
    return replace(message, content=EscapedText(text), tool_calls=())


def _inline_tool_result(message: ChatMessage) -> ChatMessage:
    if message.role != "tool":
        return message
    return ChatMessage("user", f"<tool_response>\n{message.content}\n</tool_response>")


def _merge_tool_results(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Joins an inlined tool result with the user message after it.

    Many templates insist that the roles alternate.
    """
    merged = messages[:1]
    for message in messages[1:]:
        previous = merged[-1]
        if message.role == previous.role == "user" and previous.content.endswith(
            "</tool_response>"
        ):
            merged[-1] = replace(message, content=f"{previous.content}\n{message.content}")
        else:
            merged.append(message)
    return merged


def _alternate_roles(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Joins a user's message to the user's or the tool's before it, which no answer has followed.

    Gemma 3's and Mistral's templates refuse it otherwise.
    """
    merged = messages[:1]
    for message in messages[1:]:
        previous = merged[-1]
        if message.role == "user" and previous.role in ("user", "tool"):
            merged[-1] = replace(previous, content=f"{previous.content}\n\n{message.content}")
        else:
            merged.append(message)
    return merged


def _split_parallel_tool_calls(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Gives each tool call a message of its own, directly followed by the call's result."""
    ordered = []
    remaining = list(messages)
    while remaining:
        message = remaining.pop(0)
        if not message.tool_calls:
            ordered.append(message)
        for i, (call_id, call) in enumerate(message.tool_calls):
            # Only the first keeps the content.
            carrier = message if i == 0 else ChatMessage("assistant")
            ordered.append(replace(carrier, tool_calls=[(call_id, call)]))
            for later in remaining:
                if later.role == "tool" and later.tool_call_id == call_id:
                    ordered.append(later)
                    remaining.remove(later)
                    break
    return ordered


def _tool_json(tool: Tool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.schema}
    return {"type": "function", "function": function}


def _message_json(message: ChatMessage, call_format: ToolCallFormat, template_source: str) -> Json:
    result: Json = {"role": message.role, "content": message.content}
    if message.name:
        result["name"] = message.name
    if message.reasoning:  # Templates look for it under either name.
        result["reasoning_content"] = message.reasoning
        result["thinking"] = message.reasoning
        if call_format is MISTRAL and MISTRAL.reasoning_start in template_source:
            result["content"] = [
                {"type": "thinking", "thinking": message.reasoning},
                {"type": "text", "text": message.content},
            ]
    if message.tool_calls:
        result["tool_calls"] = [
            {
                "id": _call_id(call_id, call_format),
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments_object()},
            }
            for call_id, call in message.tool_calls
        ]
        # Beside a tool call, gpt-oss's template takes reasoning or content, but not both.
        if call_format is HARMONY and message.reasoning:
            result["thinking"] = f"{message.reasoning}\n\n{message.content}".strip()
            result["content"] = ""
    if message.role == "tool":
        result["tool_call_id"] = _call_id(message.tool_call_id, call_format)
    return result


def _call_id(call_id: str, call_format: ToolCallFormat) -> str:
    """Some of Mistral's templates refuse an id of any length but their own."""
    if call_format in (MISTRAL_SMALL_32, MISTRAL_NEMO):
        return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:CALL_ID_LENGTH]
    return call_id
