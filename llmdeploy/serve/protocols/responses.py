"""OpenAI's /v1/responses. Nothing is stored, so a client sends the whole conversation each time."""

from collections.abc import AsyncIterator
from functools import cached_property
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ValidationError

from llmdeploy.errors import InputError
from llmdeploy.llm.messages import MessageList, reasoning_effort_kwargs
from llmdeploy.llm.request_model import FailFastList, RequestModel, describe_validation_error
from llmdeploy.serve.job import Job
from llmdeploy.serve.protocols.base_request import ChatRequest
from llmdeploy.serve.protocols.content_blocks import stream_content_blocks
from llmdeploy.serve.protocols.logprobs import logprob_entries
from llmdeploy.serve.protocols.responses_input import (
    ClientTool,
    InputItem,
    items_to_messages,
    parse_tools,
)
from llmdeploy.serve.protocols.responses_output import (
    item_added_events,
    item_delta_event,
    item_done_events,
    output_item,
)
from llmdeploy.serve.protocols.structured_output import ResponseFormat
from llmdeploy.text.chat import Chat, ChatMessage
from llmdeploy.text.json_values import Json
from llmdeploy.text.reply_grammar import StructuredOutput

_ECHOED_FIELDS = {"instructions", "tools", "tool_choice", "parallel_tool_calls"}


class _TextConfig(RequestModel):
    format: ResponseFormat = ResponseFormat()
    verbosity: str | None = None


class _Reasoning(RequestModel):
    ignored_keys = {"summary", "generate_summary"}  # All of the reasoning is returned anyway.
    neutral_values = {"context": ("auto",), "mode": ("standard",)}

    effort: str | None = None


class _NamedToolChoice(RequestModel):
    type: Literal["function", "custom"]
    name: str


def _wrap_bare_text(items: Any) -> Any:
    return [{"content": items}] if isinstance(items, str) else items


class ResponsesRequest(ChatRequest):
    names_events = True
    # `max_tool_calls` counts only calls of hosted tools. A prompt that is too long is refused
    # whatever `truncation` says.
    ignored_keys = ChatRequest.ignored_keys | {"stream_options", "max_tool_calls", "truncation"}

    n: Literal[1] = 1
    input: Annotated[MessageList[InputItem], BeforeValidator(_wrap_bare_text)]
    instructions: str | None = None
    tools: FailFastList[Json] = []
    tool_choice: Literal["auto", "none", "required"] | _NamedToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: _TextConfig = _TextConfig()
    reasoning: _Reasoning = _Reasoning()
    # Only logprobs can be included. The other values are for items that are never produced.
    include: FailFastList[str] = []
    top_logprobs: int = 0

    def num_top_logprobs(self) -> int | None:
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            return self.top_logprobs
        return None

    def structured_outputs_by_field(self) -> dict[str, StructuredOutput]:
        return super().structured_outputs_by_field() | {
            "text.format": self.text.format.to_structured_output()
        }

    @cached_property
    def _client_tools(self) -> dict[str, ClientTool]:
        """The request's tools, by the name that the model knows."""
        try:
            return {client_tool.tool.name: client_tool for client_tool in parse_tools(self.tools)}
        except ValidationError as error:
            raise InputError(f"tools: {describe_validation_error(error)}") from None

    def to_chat(self) -> Chat:
        messages = [ChatMessage("system", self.instructions)] if self.instructions else []
        messages += items_to_messages(self.input)
        template_kwargs = self.text.model_dump(include={"verbosity"}, exclude_none=True)
        template_kwargs |= reasoning_effort_kwargs(self.reasoning.effort)
        choice = self.tool_choice
        return Chat(
            messages=messages,
            tools=[client_tool.tool for client_tool in self._client_tools.values()],
            tool_choice="required" if isinstance(choice, _NamedToolChoice) else choice,
            required_tool_name=choice.name if isinstance(choice, _NamedToolChoice) else None,
            parallel_tool_calls=self.parallel_tool_calls,
            template_kwargs=template_kwargs | self.chat_template_kwargs,
        )

    async def full_response(self, job: Job) -> Json:
        async for event in self.stream_events(job):
            last_event = event
        return last_event["response"]

    async def stream_events(self, job: Job) -> AsyncIterator[Json]:
        sequence_numbers = count()

        def make_event(name: str, fields: Json) -> Json:
            return {"type": f"response.{name}", "sequence_number": next(sequence_numbers), **fields}

        response = self._empty_response(job)
        yield make_event("created", {"response": response})
        yield make_event("in_progress", {"response": response})

        tokenizer = job.llm.tokenizer
        output = []
        block_start = 0  # the index of the token with which the current block started
        async for change, block in stream_content_blocks(job):
            deltas = job.choices[0].deltas
            tool = self._client_tools.get(block.tool_name)
            if change == "start":
                block_start = len(deltas) - 1
                events = item_added_events(block, tool)
            elif change == "delta":
                events = [item_delta_event(block, tool, logprob_entries(tokenizer, deltas[-1:]))]
            else:
                logprobs = logprob_entries(tokenizer, deltas[block_start:])
                item = output_item(block, tool, logprobs) | {"status": "completed"}
                output.append(item)
                events = item_done_events(block, item, logprobs)
            for name, fields in events:
                yield make_event(name, fields | {"output_index": block.index})

        response = response | _final_fields(job) | {"output": output}
        yield make_event(response["status"], {"response": response})

    def _empty_response(self, job: Job) -> Json:
        return {
            "id": f"resp_{job.id}",
            "object": "response",
            "created_at": job.created,
            **self.model_dump(include=_ECHOED_FIELDS),
            "model": job.llm.plan.name,
            "status": "in_progress",
            "output": [],
            "error": None,
        }


def _final_fields(job: Job) -> Json:
    usage = job.usage()
    deltas = job.choices[0].deltas
    is_truncated = deltas[-1].finish_reason == "length"
    # All tokens up to the last one with reasoning count, which includes the markers among them.
    reasoning_tokens = max((i for i, delta in enumerate(deltas, 1) if delta.reasoning), default=0)
    return {
        "status": "incomplete" if is_truncated else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if is_truncated else None,
        "usage": {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens},
            "output_tokens": usage.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        },
        "timings": usage.timings(),
    }
