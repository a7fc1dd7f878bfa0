"""Writes the output items of OpenAI's Responses API, and the events that stream them."""

from dataclasses import replace

from llmdeploy.serve.protocols.content_blocks import ContentBlock
from llmdeploy.serve.protocols.logprobs import JsonArray
from llmdeploy.serve.protocols.responses_input import ClientTool
from llmdeploy.text.json_values import Json

NamedEvent = tuple[str, Json]  # an event's type without its `response.` prefix, and its fields

# For each type of item, this begins the names of its `.delta` and `.done` events.
_EVENT_PREFIXES = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}


def output_item(block: ContentBlock, tool: ClientTool | None, logprobs: JsonArray) -> Json:
    """`tool` is the one that the block calls, if it is a call and the request has that tool."""
    if block.kind == "tool_call":
        return _tool_call_item(block, tool)
    if block.kind == "reasoning":
        part: Json = {"type": "reasoning_text", "text": block.text}
        return {"id": f"rs_{block.id}", "type": "reasoning", "summary": [], "content": [part]}
    part = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}
    return {"id": f"msg_{block.id}", "type": "message", "role": "assistant", "content": [part]}


def _tool_call_item(block: ContentBlock, tool: ClientTool | None) -> Json:
    call = {"call_id": f"call_{block.id}", "name": tool.name if tool else block.tool_name}
    if tool and tool.namespace:
        call["namespace"] = tool.namespace
    if tool and tool.is_custom:
        text = tool.custom_input(block.text)
        return {"id": f"ctc_{block.id}", "type": "custom_tool_call", **call, "input": text}
    return {"id": f"fc_{block.id}", "type": "function_call", **call, "arguments": block.text}


def item_added_events(block: ContentBlock, tool: ClientTool | None) -> list[NamedEvent]:
    item = output_item(block, tool, logprobs=[])
    empty_item = item | {"status": "in_progress"}
    if "content" in item:
        empty_item["content"] = []
    return [("output_item.added", {"item": empty_item}), *_part_events("content_part.added", item)]


def item_delta_event(
    block: ContentBlock, tool: ClientTool | None, logprobs: JsonArray
) -> NamedEvent:
    # Joining all the parts for every token would be slow. A tool call has only one part anyway.
    item = output_item(replace(block, parts=block.parts[-1:]), tool, logprobs)
    delta = item["input"] if item["type"] == "custom_tool_call" else block.parts[-1]
    return f"{_EVENT_PREFIXES[item['type']]}.delta", _text_fields(item, logprobs) | {"delta": delta}


def item_done_events(block: ContentBlock, item: Json, logprobs: JsonArray) -> list[NamedEvent]:
    """`item` is the block's completed output item."""
    fields = _text_fields(item, logprobs)
    if block.kind == "tool_call":
        fields |= {key: item[key] for key in ("name", "arguments", "input") if key in item}
    else:
        fields["text"] = block.text
    return [
        (f"{_EVENT_PREFIXES[item['type']]}.done", fields),
        *_part_events("content_part.done", item),
        ("output_item.done", {"item": item}),
    ]


def _location_fields(item: Json) -> Json:
    return {"item_id": item["id"], "content_index": 0}


def _text_fields(item: Json, logprobs: JsonArray) -> Json:
    fields = _location_fields(item)
    if item["type"] == "message":
        fields["logprobs"] = logprobs
    return fields


def _part_events(name: str, item: Json) -> list[NamedEvent]:
    """A tool call has no content parts, and any other item has one."""
    return [(name, _location_fields(item) | {"part": part}) for part in item.get("content", ())]
