"""Anthropic's messages."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from llmdeploy.errors import InputError
from llmdeploy.llm import LLM
from llmdeploy.serve.bodies import Body
from llmdeploy.serve.job import Job
from llmdeploy.serve.messages import Content, Function, Role
from llmdeploy.serve.protocols.blocks import Block, blocks
from llmdeploy.serve.protocols.generation import Generation, ResponseFormat
from llmdeploy.text.chat import Chat, Turn
from llmdeploy.text.dialects import Call, Json
from llmdeploy.text.prompting import Prompt

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class _Block(Body):
    model_config = ConfigDict(extra="allow")

    type: str
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: Content = ""


class _Parts(Body):
    content: Content


class _Message(Body):
    role: Role
    content: Annotated[
        list[_Block],
        BeforeValidator(lambda v: [{"type": "text", "text": v}] if isinstance(v, str) else v),
    ]

    def turns(self) -> Iterator[Turn]:
        for are_results, run in groupby(self.content, lambda block: block.type == "tool_result"):
            own = list(run)
            if are_results:
                yield from (Turn("tool", block.content, call_id=block.tool_use_id) for block in own)
                continue
            parts = [
                b.model_dump()
                for b in own
                if b.type not in ("thinking", "redacted_thinking", "tool_use")
            ]
            calls = [(b.id, Call(b.name, json.dumps(b.input))) for b in own if b.type == "tool_use"]
            reasoning = "\n".join(block.thinking for block in own if block.thinking)
            yield Turn(
                self.role, _Parts.model_validate({"content": parts}).content, reasoning, calls
            )


class _Tool(Function):
    type: str = "custom"


class _ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _Thinking(Body):
    type: str


class _Output(Body):
    format: ResponseFormat = ResponseFormat()


class _Metadata(Body):
    user_id: str | None = None


class Messages(Generation):
    named_events = True

    n: Literal[1] = 1
    system: Content = ""
    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _Output = _Output()
    output_format: ResponseFormat | None = None
    metadata: _Metadata = _Metadata()

    def cache_owner(self) -> list[Any]:
        user_id = self.metadata.user_id
        return super().cache_owner() + ([] if user_id is None else [user_id])

    def answer_format(self) -> ResponseFormat:
        return self.output_format or self.output_config.format

    def chat(self) -> Chat:
        choice = self.tool_choice
        if choice.type == "tool" and not choice.name:
            raise InputError("tool_choice of type tool needs a name")
        return Chat(
            [Turn("system", self.system)] * bool(self.system)
            + [t for m in self.messages for t in m.turns()],
            [tool.tool() for tool in self.tools if tool.type == "custom"],
            "required" if choice.type in ("any", "tool") else choice.type,
            choice.name if choice.type == "tool" else None,
            choice.disable_parallel_tool_use,
            {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {},
        )

    def prompts(self, llm: LLM) -> Sequence[Prompt]:
        return [llm.prompter.of_chat(self.chat())]

    async def whole(self, job: Job) -> Json:
        content = [_block(block) async for change, block in blocks(job) if change == "close"]
        return _message(job) | _ending(job) | {"content": content}

    async def events(self, job: Job) -> AsyncIterator[Json]:
        async for change, block in blocks(job):
            if (change, block.index) == ("open", 0):  # by now the cached tokens are known
                yield {"type": "message_start", "message": _message(job)}
            if change == "add":
                kind, key = _DELTAS[block.kind]
                event = {
                    "type": "content_block_delta",
                    "delta": {"type": kind, key: block.parts[-1]},
                }
            elif change == "open":
                event = {"type": "content_block_start", "content_block": _block(block)}
            else:
                event = {"type": "content_block_stop"}
            yield event | {"index": block.index}
        yield {"type": "message_delta", "delta": _ending(job), "usage": _message(job)["usage"]}
        yield {"type": "message_stop"}


def _block(block: Block) -> Json:
    if block.kind == "call":
        return {
            "type": "tool_use",
            "id": f"toolu_{block.id}",
            "name": block.name,
            "input": json.loads(block.text or "{}"),
        }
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
