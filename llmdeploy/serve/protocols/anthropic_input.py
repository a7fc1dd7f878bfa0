"""Parses the messages and tools of a request to Anthropic's Messages API."""

import base64
import json
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any

from pydantic import BeforeValidator

from llmdeploy.errors import InputError
from llmdeploy.llm.messages import (
    CACHE_HINT_KEYS,
    Content,
    Function,
    Role,
    join_content_parts,
    parse_content_part,
)
from llmdeploy.llm.request_model import FailFastList, RequestModel
from llmdeploy.text.chat import ChatMessage
from llmdeploy.text.json_values import Json
from llmdeploy.text.tool_call_formats import ToolCall

_SIGNATURE_PREFIX = "llmdeploy:"
_ERROR_WORD_WINDOW = 40  # A result whose first characters mention an error needs no prefix.


def encode_thinking_signature(thinking: str) -> str:
    """Thinking that is not displayed travels in the signature, so the next request still has it."""
    return _SIGNATURE_PREFIX + base64.b64encode(thinking.encode()).decode()


class _ToolUseBlock(RequestModel):
    ignored_keys = CACHE_HINT_KEYS | {"type"}
    neutral_values = {"caller": ({"type": "direct"},)}

    id: str = ""
    name: str = ""
    input: Json = {}


class _ToolResultBlock(RequestModel):
    ignored_keys = CACHE_HINT_KEYS | {"type"}
    neutral_values = {"status": ("completed",)}

    tool_use_id: str = ""
    content: Content = ""
    is_error: bool = False

    def to_chat_message(self) -> ChatMessage:
        """Chat templates have no flag for a failed call, so the text must say it."""
        content = self.content
        if self.is_error and "error" not in content[:_ERROR_WORD_WINDOW].lower():
            content = f"Error: {content}"
        return ChatMessage("tool", content, tool_call_id=self.tool_use_id)


class _ThinkingBlock(RequestModel):
    # `data` is redacted thinking, which only Anthropic can read.
    ignored_keys = CACHE_HINT_KEYS | {"type", "data"}

    thinking: str = ""
    signature: str = ""

    @property
    def text(self) -> str:
        if self.thinking or not self.signature.startswith(_SIGNATURE_PREFIX):
            return self.thinking
        try:
            return base64.b64decode(self.signature.removeprefix(_SIGNATURE_PREFIX)).decode()
        except ValueError:
            raise InputError("the signature of a thinking block is damaged") from None


def _parse_block(block: Any) -> _ToolUseBlock | _ToolResultBlock | _ThinkingBlock | str:
    """A text or image block becomes a string."""
    block_type = block.get("type") if isinstance(block, dict) else None
    if block_type == "tool_use":
        return _ToolUseBlock.model_validate(block)
    if block_type == "tool_result":
        return _ToolResultBlock.model_validate(block)
    if block_type in ("thinking", "redacted_thinking"):
        return _ThinkingBlock.model_validate(block)
    return parse_content_part(block)


def _wrap_bare_text(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class InputMessage(RequestModel):
    ignored_keys = CACHE_HINT_KEYS
    neutral_values = {"clear_at": ("never",)}

    role: Role
    content: Annotated[
        FailFastList[Annotated[Any, BeforeValidator(_parse_block)]],
        BeforeValidator(_wrap_bare_text),
    ]

    def to_chat_messages(self) -> Iterator[ChatMessage]:
        """Each tool result becomes a message, and so does each run of other blocks."""
        runs = groupby(self.content, lambda block: isinstance(block, _ToolResultBlock))
        for are_tool_results, run in runs:
            blocks = list(run)
            if are_tool_results:
                yield from (block.to_chat_message() for block in blocks)
                continue
            thinking = [block.text for block in blocks if isinstance(block, _ThinkingBlock)]
            tool_uses = [block for block in blocks if isinstance(block, _ToolUseBlock)]
            yield ChatMessage(
                role=self.role,
                content=join_content_parts(block for block in blocks if isinstance(block, str)),
                reasoning="\n".join(text for text in thinking if text),
                tool_calls=[
                    (use.id, ToolCall(use.name, json.dumps(use.input))) for use in tool_uses
                ],
            )


def _drop_web_search(tool: Any) -> Any:
    """Clients add web search by default. It runs on Anthropic's servers, so it is left out."""
    tool_type = tool.get("type") if isinstance(tool, dict) else None
    if not tool_type or tool_type == "custom":
        return tool
    if str(tool_type).startswith("web_search"):
        return None
    raise ValueError(f"a tool of type {tool_type!r:.40} is not supported")


InputTool = Annotated[Function | None, BeforeValidator(_drop_web_search)]
