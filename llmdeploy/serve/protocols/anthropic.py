"""Anthropic's Messages API: /v1/messages and its count_tokens."""

from collections.abc import AsyncIterator
from typing import Any, Literal

from pydantic import Field

from llmdeploy.errors import InputError
from llmdeploy.llm.api import LLM
from llmdeploy.llm.messages import Content, MessageList, reasoning_effort_kwargs
from llmdeploy.llm.request_model import FailFastList, RequestModel
from llmdeploy.serve.job import Job
from llmdeploy.serve.protocols.anthropic_input import (
    InputMessage,
    InputTool,
    encode_thinking_signature,
)
from llmdeploy.serve.protocols.base_request import ChatRequest
from llmdeploy.serve.protocols.content_blocks import ContentBlock, stream_content_blocks
from llmdeploy.serve.protocols.structured_output import ResponseFormat
from llmdeploy.serve.response_writer import RawJson
from llmdeploy.text.chat import Chat, ChatMessage
from llmdeploy.text.json_values import Json
from llmdeploy.text.reply_grammar import StructuredOutput

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class _ToolChoice(RequestModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _Thinking(RequestModel):
    ignored_keys = {"block_binding"}  # Earlier thinking is accepted wherever it came from.

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)
    display: str = "summarized"  # Any value but `omitted` shows all of the thinking.


class _OutputConfig(RequestModel):
    format: ResponseFormat = ResponseFormat()
    effort: str | None = None


class _KeepThinking(RequestModel):
    """The only context edit that is supported, because it removes nothing."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | dict[Literal["type"], Literal["all"]]


class _ContextManagement(RequestModel):
    edits: FailFastList[_KeepThinking] = []


class _Metadata(RequestModel):
    user_id: str | None = None


class MessagesRequest(ChatRequest):
    names_events = True

    n: Literal[1] = 1
    system: Content = ""
    messages: MessageList[InputMessage]
    tools: FailFastList[InputTool] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: ResponseFormat = ResponseFormat()
    context_management: _ContextManagement | None = None
    metadata: _Metadata = _Metadata()

    def cache_salt_parts(self) -> list[Any]:
        parts = super().cache_salt_parts()
        if self.metadata.user_id is not None:
            parts.append(self.metadata.user_id)
        return parts

    def structured_outputs_by_field(self) -> dict[str, StructuredOutput]:
        return super().structured_outputs_by_field() | {
            "output_format": self.output_format.to_structured_output(),
            "output_config.format": self.output_config.format.to_structured_output(),
        }

    def reasoning_budget(self) -> int | None:
        budgets = [super().reasoning_budget()]
        if self.thinking:
            budgets.append(self.thinking.budget_tokens)
        return min((budget for budget in budgets if budget is not None), default=None)

    def to_chat(self) -> Chat:
        choice = self.tool_choice
        if choice.type == "tool" and not choice.name:
            raise InputError("tool_choice of type tool needs a name")
        template_kwargs = reasoning_effort_kwargs(self.output_config.effort)
        template_kwargs.pop("enable_thinking", None)  # In this API, only `thinking` decides that.
        if self.thinking:
            template_kwargs["enable_thinking"] = self.thinking.type != "disabled"
        messages = [ChatMessage("system", self.system)] if self.system else []
        for message in self.messages:
            messages += message.to_chat_messages()
        return Chat(
            messages=messages,
            tools=[tool.to_tool() for tool in self.tools if tool],
            tool_choice="required" if choice.type in ("any", "tool") else choice.type,
            required_tool_name=choice.name if choice.type == "tool" else None,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            template_kwargs=template_kwargs | self.chat_template_kwargs,
        )

    def _is_omitted(self, block: ContentBlock) -> bool:
        """Whether the block is thinking that the client does not want displayed."""
        omits_thinking = self.thinking is not None and self.thinking.display == "omitted"
        return omits_thinking and block.kind == "reasoning"

    async def full_response(self, job: Job) -> Json:
        content = [
            _block_json(block, omitted=self._is_omitted(block))
            async for change, block in stream_content_blocks(job)
            if change == "stop"
        ]
        return _empty_message(job) | _stop_fields(job) | {"content": content}

    async def stream_events(self, job: Job) -> AsyncIterator[Json]:
        async for change, block in stream_content_blocks(job):
            if change == "start":
                if block.index == 0:  # The number of cached tokens is not known any earlier.
                    yield {"type": "message_start", "message": _empty_message(job)}
                yield {
                    "type": "content_block_start",
                    "index": block.index,
                    "content_block": _block_json(block, omitted=False),
                }
            elif change == "stop":
                if self._is_omitted(block):
                    signature = encode_thinking_signature(block.text)
                    yield _delta_event(block, {"type": "signature_delta", "signature": signature})
                yield {"type": "content_block_stop", "index": block.index}
            elif not self._is_omitted(block):
                yield _delta_event(block, _latest_delta(block))
        yield {"type": "message_delta", "delta": _stop_fields(job), "usage": _usage_json(job)}
        yield {"type": "message_stop"}


def count_tokens(llm: LLM, body: Json) -> Json:
    """This also counts a prompt that is too long to run, since clients ask in order to find out."""
    prompt = llm.prompt_processor.encode_chat(
        MessagesRequest.model_validate(body).to_chat(), count_only=True
    )
    return {"input_tokens": len(prompt.ids)}


def _delta_event(block: ContentBlock, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _latest_delta(block: ContentBlock) -> Json:
    text = block.parts[-1]
    if block.kind == "tool_call":
        return {"type": "input_json_delta", "partial_json": text}
    if block.kind == "reasoning":
        return {"type": "thinking_delta", "thinking": text}
    return {"type": "text_delta", "text": text}


def _block_json(block: ContentBlock, omitted: bool) -> Json:
    if block.kind == "tool_call":
        return {
            "type": "tool_use",
            "id": f"toolu_{block.id}",
            "name": block.tool_name,
            "input": RawJson(block.text) if block.text else {},
        }
    if omitted:
        signature = encode_thinking_signature(block.text)
        return {"type": "thinking", "thinking": "", "signature": signature}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _empty_message(job: Job) -> Json:
    return {
        "id": f"msg_{job.id}",
        "type": "message",
        "role": "assistant",
        "model": job.llm.plan.name,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage_json(job),
    }


def _usage_json(job: Job) -> Json:
    usage = job.usage()
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.generated_tokens,
    }


def _stop_fields(job: Job) -> Json:
    last = job.choices[0].deltas[-1]
    reason = "stop_sequence" if last.stop_string else _STOP_REASONS[last.finish_reason or "stop"]
    return {"stop_reason": reason, "stop_sequence": last.stop_string}
