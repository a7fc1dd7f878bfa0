"""Converts a conversation to the `messages` and `tools` that a model's chat template can render.

Templates differ in what they support. Whatever a template does not know, such as tools or a second
system message, is rewritten into ordinary messages.
"""

import json
import re
from dataclasses import replace

from llmdeploy.text.chat import Chat, ChatMessage, Tool
from llmdeploy.text.json_values import Json
from llmdeploy.text.tool_call_formats import (
    HARMONY,
    HERMES,
    ToolCall,
    ToolCallFormat,
    detect_tool_call_format,
)

_TOOLS_PROMPT = """You can call these tools:

{tools}

To call one, write exactly this, with its name and its arguments:
{example}"""


def build_template_inputs(chat: Chat, template_source: str) -> tuple[list[Json], list[Json]]:
    """Returns the values of the template's variables `messages` and `tools`."""
    call_format = detect_tool_call_format(template_source)
    messages = [_extract_reasoning(message, call_format) for message in chat.messages]
    messages = _merge_system_messages(messages)
    tools = [_tool_json(tool) for tool in chat.tools]
    if tools and not re.search(r"\btools\b", template_source):
        messages = _append_to_system_message(messages, _tools_prompt(tools, call_format))
        tools = []
    if "tool_calls" not in template_source:
        messages = _merge_tool_results([_inline_tool_use(message) for message in messages])
    elif call_format.one_call_per_message:
        messages = _split_parallel_tool_calls(messages)
    return [_message_json(message, call_format) for message in messages], tools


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
    return _TOOLS_PROMPT.format(tools=listing, example=call_format.write(ToolCall("NAME", "{...}")))


def _inline_tool_use(message: ChatMessage) -> ChatMessage:
    """Writes tool calls and tool results as text, for a template that knows neither."""
    if message.role == "tool":
        return ChatMessage("user", f"<tool_response>\n{message.content}\n</tool_response>")
    parts = [message.content, *(HERMES.write(call) for _, call in message.tool_calls)]
    return replace(message, content="\n".join(part for part in parts if part), tool_calls=())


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


def _message_json(message: ChatMessage, call_format: ToolCallFormat) -> Json:
    result: Json = {"role": message.role, "content": message.content}
    if message.name:
        result["name"] = message.name
    if message.reasoning:  # Templates look for it under either name.
        result["reasoning_content"] = message.reasoning
        result["thinking"] = message.reasoning
    if message.tool_calls:
        result["tool_calls"] = [
            {
                "id": call_id,
                "type": "function",
                "function": {"name": call.name, "arguments": _arguments_object(call)},
            }
            for call_id, call in message.tool_calls
        ]
        # Beside a tool call, gpt-oss's template takes reasoning or content, but not both.
        if call_format is HARMONY and message.reasoning:
            result["thinking"] = f"{message.reasoning}\n\n{message.content}".strip()
            result["content"] = ""
    if message.role == "tool":
        result["tool_call_id"] = message.tool_call_id
    return result


def _arguments_object(call: ToolCall) -> Json:
    """A client sends back whatever a model once wrote, so even malformed arguments must render."""
    try:
        arguments = json.loads(call.arguments or "{}")
    except ValueError, RecursionError:
        arguments = call.arguments
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}
