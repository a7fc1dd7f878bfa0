"""OpenAI's /v1/chat/completions."""

from typing import Literal

from llmdeploy.errors import InputError
from llmdeploy.llm.messages import (
    CACHE_HINT_KEYS,
    Function,
    Message,
    MessageList,
    reasoning_effort_kwargs,
)
from llmdeploy.llm.request_model import FailFastList, RequestModel
from llmdeploy.serve.job import Choice, Job
from llmdeploy.serve.protocols.base_request import ChatRequest
from llmdeploy.serve.protocols.logprobs import logprob_entries
from llmdeploy.serve.protocols.openai_choices import ChoicesRequest
from llmdeploy.text.chat import Chat
from llmdeploy.text.detokenizer import ReplyDelta
from llmdeploy.text.json_values import Json
from llmdeploy.text.tool_call_formats import ToolCall


class _Tool(RequestModel):
    """An entry of `tools`, or a `tool_choice` that names one."""

    ignored_keys = CACHE_HINT_KEYS | {"defer_loading"}

    type: Literal["function"] = "function"
    function: Function


class ChatCompletionRequest(ChatRequest, ChoicesRequest):
    id_prefix = "chatcmpl-"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    messages: MessageList[Message]
    tools: FailFastList[_Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    verbosity: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    def num_top_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    def to_chat(self) -> Chat:
        continue_final_message = self.continue_final_message
        if continue_final_message and self.add_generation_prompt:
            raise InputError("give only one of continue_final_message and add_generation_prompt")
        if continue_final_message is None and self.add_generation_prompt is not None:
            continue_final_message = False
        template_kwargs = self.model_dump(
            include={"verbosity", "add_generation_prompt"}, exclude_none=True
        )
        template_kwargs |= reasoning_effort_kwargs(self.reasoning_effort)
        choice = self.tool_choice
        return Chat(
            messages=[message.to_chat_message() for message in self.messages],
            tools=[tool.function.to_tool() for tool in self.tools],
            tool_choice="required" if isinstance(choice, _Tool) else choice,
            required_tool_name=choice.function.name if isinstance(choice, _Tool) else None,
            parallel_tool_calls=self.parallel_tool_calls,
            template_kwargs=template_kwargs | self.chat_template_kwargs,
            continue_final_message=continue_final_message,
        )

    def full_content(self, job: Job, choice: Choice) -> Json:
        tool_calls = [_tool_call_json(call_id, call) for call_id, call in choice.tool_calls]
        message = _empty_message(choice) | _message_fields(
            choice.text, choice.reasoning, tool_calls
        )
        entries = logprob_entries(job.llm.tokenizer, choice.deltas)
        return {"message": message, "logprobs": {"content": entries} if entries else None}

    def chunk_content(self, job: Job, choice: Choice, delta: ReplyDelta) -> Json | None:
        tool_calls = [
            {"index": index} | _tool_call_json(call_id, call)
            for index, call_id, call in choice.new_tool_calls(delta)
        ]
        message = _message_fields(delta.text, delta.reasoning, tool_calls)
        if len(choice.deltas) == 1:  # The first chunk names the role.
            message = _empty_message(choice) | message
        entries = logprob_entries(job.llm.tokenizer, [delta])
        if not (message or entries or delta.finish_reason):
            return None
        if not tool_calls:  # Clients may then add up `content` without checking for it.
            message = {"content": ""} | message
        return {"delta": message, "logprobs": {"content": entries} if entries else None}


def _empty_message(choice: Choice) -> Json:
    return {"role": "assistant", "content": None if choice.tool_calls else ""}


def _message_fields(text: str, reasoning: str, tool_calls: list[Json]) -> Json:
    """Returns those fields of a message that are not empty."""
    fields = {"content": text, "reasoning_content": reasoning, "tool_calls": tool_calls}
    return {key: value for key, value in fields.items() if value}


def _tool_call_json(call_id: str, call: ToolCall) -> Json:
    return {
        "id": call_id,
        "type": "function",
        "function": {"name": call.name, "arguments": call.arguments},
    }
