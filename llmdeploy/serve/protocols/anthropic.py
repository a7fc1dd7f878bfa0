"""Anthropic's messages."""

from __future__ import annotations

import base64
import json
from collections.abc import AsyncIterator, Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from llmdeploy.errors import InputError
from llmdeploy.llm.messages import (
    CACHE_MARKS,
    Content,
    Conversation,
    Function,
    Role,
    effort_values,
    join_parts,
    read_part,
)
from llmdeploy.serve.bodies import Body, Many, names
from llmdeploy.serve.job import Job
from llmdeploy.serve.protocols.blocks import Block, blocks
from llmdeploy.serve.protocols.formats import ResponseFormat
from llmdeploy.serve.protocols.generation import ChatGeneration
from llmdeploy.serve.writing import RawJson
from llmdeploy.text.chat import Chat, Turn
from llmdeploy.text.dialects import Call, Json
from llmdeploy.text.reply_grammar import Format

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
# Thinking that is not displayed travels in the signature, so that the next turn still has it.
_SIGNED = "llmdeploy:"


class _ToolUse(Body):
    ignored = CACHE_MARKS | names("type")
    neutral = {"caller": ({"type": "direct"},)}

    id: str = ""
    name: str = ""
    input: Json = {}


class _ToolResult(Body):
    ignored = CACHE_MARKS | names("type")
    neutral = {"status": ("completed",)}

    tool_use_id: str = ""
    content: Content = ""
    is_error: bool = False

    def turn(self) -> Turn:
        unmarked = self.is_error and "error" not in self.content[:40].lower()
        content = f"Error: {self.content}" if unmarked else self.content
        return Turn("tool", content, call_id=self.tool_use_id)


class _Thought(Body):
    ignored = CACHE_MARKS | names("type data")  # only Anthropic can read redacted thinking

    thinking: str = ""
    signature: str = ""

    @property
    def text(self) -> str:
        if self.thinking or not self.signature.startswith(_SIGNED):
            return self.thinking
        try:
            return base64.b64decode(self.signature.removeprefix(_SIGNED)).decode()
        except ValueError:
            raise InputError("the signature of a thinking block is damaged") from None


def _read_block(block: Any) -> _ToolUse | _ToolResult | _Thought | str:
    kind = block.get("type") if isinstance(block, dict) else None
    if kind == "tool_use":
        return _ToolUse.model_validate(block)
    if kind == "tool_result":
        return _ToolResult.model_validate(block)
    if kind in ("thinking", "redacted_thinking"):
        return _Thought.model_validate(block)
    return read_part(block)


class _Message(Body):
    ignored = CACHE_MARKS
    neutral = {"clear_at": ("never",)}

    role: Role
    content: Annotated[
        Many[Annotated[Any, BeforeValidator(_read_block)]],
        BeforeValidator(lambda v: [{"type": "text", "text": v}] if isinstance(v, str) else v),
    ]

    def turns(self) -> Iterator[Turn]:
        for are_results, run in groupby(self.content, lambda b: isinstance(b, _ToolResult)):
            own = list(run)
            if are_results:
                yield from (block.turn() for block in own)
                continue
            thoughts = (block.text for block in own if isinstance(block, _Thought))
            uses = (block for block in own if isinstance(block, _ToolUse))
            yield Turn(
                role=self.role,
                content=join_parts(block for block in own if isinstance(block, str)),
                reasoning="\n".join(filter(None, thoughts)),
                calls=[(use.id, Call(use.name, json.dumps(use.input))) for use in uses],
            )


def _read_tool(tool: Any) -> Any:
    """Web search runs on Anthropic's servers, so it is not offered. Clients add it by default."""
    kind = (tool.get("type") or "custom") if isinstance(tool, dict) else "custom"
    if kind != "custom" and not str(kind).startswith("web_search"):
        raise ValueError(f"a tool of type {kind!r:.40} is not supported")
    return tool if kind == "custom" else None


class _ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _Thinking(Body):
    ignored = names("block_binding")  # any earlier thinking is taken

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)
    display: str = "summarized"  # any but `omitted` shows all of it


class _Output(Body):
    format: ResponseFormat = ResponseFormat()
    effort: str | None = None


class _KeepThinking(Body):
    """The one edit that removes nothing."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | dict[Literal["type"], Literal["all"]]


class _ContextManagement(Body):
    edits: Many[_KeepThinking] = []


class _Metadata(Body):
    user_id: str | None = None


class Messages(ChatGeneration):
    named_events = True

    n: Literal[1] = 1
    system: Content = ""
    messages: Conversation[_Message]
    tools: Many[Annotated[Function | None, BeforeValidator(_read_tool)]] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _Output = _Output()
    output_format: ResponseFormat = ResponseFormat()
    context_management: _ContextManagement | None = None
    metadata: _Metadata = _Metadata()

    def cache_owner(self) -> list[Any]:
        user_id = self.metadata.user_id
        return super().cache_owner() + ([] if user_id is None else [user_id])

    def formats(self) -> dict[str, Format]:
        return super().formats() | {
            "output_format": self.output_format.wanted,
            "output_config.format": self.output_config.format.wanted,
        }

    def reasoning_budget(self) -> int | None:
        own = self.thinking.budget_tokens if self.thinking else None
        return min((n for n in (own, super().reasoning_budget()) if n is not None), default=None)

    def chat(self) -> Chat:
        choice = self.tool_choice
        if choice.type == "tool" and not choice.name:
            raise InputError("tool_choice of type tool needs a name")
        values = effort_values(self.output_config.effort)
        values.pop("enable_thinking", None)  # here, only `thinking` says whether
        if self.thinking:
            values["enable_thinking"] = self.thinking.type != "disabled"
        system = [Turn("system", self.system)] if self.system else []
        return Chat(
            turns=system + [turn for message in self.messages for turn in message.turns()],
            tools=[tool.tool() for tool in self.tools if tool],
            tool_choice="required" if choice.type in ("any", "tool") else choice.type,
            named_tool=choice.name if choice.type == "tool" else None,
            one_call=choice.disable_parallel_tool_use,
            template_values=values | self.chat_template_kwargs,
        )

    def _is_hidden(self, block: Block) -> bool:
        omitted = self.thinking is not None and self.thinking.display == "omitted"
        return omitted and block.kind == "reasoning"

    async def answer(self, job: Job) -> Json:
        content = [
            _block(block, self._is_hidden(block))
            async for change, block in blocks(job)
            if change == "close"
        ]
        return _message(job) | _ending(job) | {"content": content}

    async def events(self, job: Job) -> AsyncIterator[Json]:
        async for change, block in blocks(job):
            if (change, block.index) == ("open", 0):  # by now the cached tokens are known
                yield {"type": "message_start", "message": _message(job)}
            if change == "open":
                start = {"index": block.index, "content_block": _block(block, hidden=False)}
                yield {"type": "content_block_start"} | start
            elif change == "close":
                if self._is_hidden(block):
                    yield _delta(block, "signature_delta", "signature", _signature(block))
                yield {"type": "content_block_stop", "index": block.index}
            elif not self._is_hidden(block):
                yield _delta(block, *_DELTAS[block.kind], block.parts[-1])
        yield {"type": "message_delta", "delta": _ending(job), "usage": _message(job)["usage"]}
        yield {"type": "message_stop"}


def _delta(block: Block, kind: str, key: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}


def _signature(block: Block) -> str:
    return _SIGNED + base64.b64encode(block.text.encode()).decode()


def _block(block: Block, hidden: bool) -> Json:
    if block.kind == "call":
        return {
            "type": "tool_use",
            "id": f"toolu_{block.id}",
            "name": block.name,
            "input": RawJson(block.text) if block.text else {},
        }
    if hidden:
        return {"type": "thinking", "thinking": "", "signature": _signature(block)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _message(job: Job) -> Json:
    usage = job.usage()
    return {
        "id": f"msg_{job.id}",
        "type": "message",
        "role": "assistant",
        "model": job.llm.plan.name,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "output_tokens": usage.generated,
        },
    }


def _ending(job: Job) -> Json:
    last = job.choices[0].pieces[-1]
    reason = "stop_sequence" if last.stop else _STOP_REASONS[last.finish or "stop"]
    return {"stop_reason": reason, "stop_sequence": last.stop}
