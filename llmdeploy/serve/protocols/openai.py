"""OpenAI's chat completions and completions."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from itertools import accumulate
from typing import Any, ClassVar, Literal

from pydantic import Field, StrictInt, field_validator

from llmdeploy.errors import InputError
from llmdeploy.llm import LLM
from llmdeploy.serve.bodies import Body
from llmdeploy.serve.job import Choice, Job
from llmdeploy.serve.messages import Function, Message, effort_values
from llmdeploy.serve.protocols.generation import MAX_CHOICES, Generation, logprob_entries
from llmdeploy.text.chat import Chat
from llmdeploy.text.dialects import Json
from llmdeploy.text.prompting import Prompt
from llmdeploy.text.reply import Piece


class _StreamOptions(Body):
    include_usage: bool = False


class _OpenAI(Generation):
    ends_with_done = True
    names: ClassVar[tuple[str, str, str]]  # the id's prefix, and the object whole and as a chunk

    stream_options: _StreamOptions = _StreamOptions()
    timings_per_token: bool = False

    def content(self, job: Job, choice: Choice, piece: Piece | None) -> Json | None:
        """Of the whole choice, or what a piece adds to it, if anything."""
        raise NotImplementedError

    async def whole(self, job: Job) -> Json:
        await job.finish()
        choices = [self._choice(c, self.content(job, c, None) or {}) for c in job.choices]
        return self._wrap(job, 1, choices) | _totals(job)

    async def events(self, job: Job) -> AsyncIterator[Json]:
        async for choice, piece in job.pieces():
            if content := self.content(job, choice, piece):
                timed = piece.finish or self.timings_per_token
                timings = {"timings": job.usage().timings()} if timed else {}
                yield self._wrap(job, 2, [self._choice(choice, content)]) | timings
        if self.stream_options.include_usage:
            yield self._wrap(job, 2, []) | _totals(job)

    def _choice(self, choice: Choice, content: Json) -> Json:
        return {
            "index": choice.index,
            "logprobs": None,
            **content,
            "finish_reason": choice.pieces[-1].finish,
        }

    def _wrap(self, job: Job, kind: int, choices: list[Json]) -> Json:
        head = {"id": self.names[0] + job.id, "object": self.names[kind], "created": job.created}
        return head | {"model": job.llm.plan.name, "choices": choices}


def _totals(job: Job) -> Json:
    usage = job.usage()
    counts = {"prompt_tokens": usage.prompt, "completion_tokens": usage.generated}
    details = {
        "total_tokens": sum(counts.values()),
        "prompt_tokens_details": {"cached_tokens": usage.cached},
    }
    return {"usage": counts | details, "timings": usage.timings()}


class RawPrompts(Generation):
    prompt: list[str | list[StrictInt]] = Field(min_length=1, max_length=MAX_CHOICES)

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_several(cls, prompt: Any) -> Any:
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        return prompt if several else [prompt]

    def prompts(self, llm: LLM) -> Sequence[Prompt]:
        return list(map(llm.prompter.of_text, self.prompt))


class Completion(RawPrompts, _OpenAI):
    names = "cmpl-", "text_completion", "text_completion"

    logprobs: int | None = None
    echo: bool = False

    def odds_wanted(self) -> int | None:
        if self.echo and self.logprobs is not None:
            raise InputError("echo with logprobs is not supported")
        return self.logprobs

    def content(self, job: Job, choice: Choice, piece: Piece | None) -> Json | None:
        pieces, tokenizer = [piece] if piece else choice.pieces, job.llm.tokenizer
        content: Json = {"text": "".join(each.text for each in pieces)}
        if self.echo and len(pieces) == len(choice.pieces):
            prompt = self.prompt[choice.index // self.n]
            content["text"] = (
                prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
            ) + content["text"]
        if entries := logprob_entries(tokenizer, pieces):
            offsets = list(accumulate((len(each.text) for each in choice.pieces), initial=0))
            content["logprobs"] = {
                "tokens": [entry["token"] for entry in entries],
                "token_logprobs": [entry["logprob"] for entry in entries],
                "top_logprobs": [
                    {t["token"]: t["logprob"] for t in reversed(e["top_logprobs"])} for e in entries
                ],
                "text_offset": offsets[-1 - len(pieces) : -1],
                "content": entries,
            }
        return content if any(content.values()) or pieces[-1].finish else None


class _Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class ChatCompletion(_OpenAI):
    names = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    messages: list[Message] = Field(min_length=1)
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = {}
    logprobs: bool = False
    top_logprobs: int = 0

    def odds_wanted(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    def chat(self) -> Chat:
        choice = self.tool_choice
        return Chat(
            [message.turn() for message in self.messages],
            [tool.function.tool() for tool in self.tools],
            "required" if isinstance(choice, _Tool) else choice,
            choice.function.name if isinstance(choice, _Tool) else None,
            not self.parallel_tool_calls,
            effort_values(self.reasoning_effort) | self.chat_template_kwargs,
        )

    def prompts(self, llm: LLM) -> Sequence[Prompt]:
        return [llm.prompter.of_chat(self.chat())]

    def content(self, job: Job, choice: Choice, piece: Piece | None) -> Json | None:
        source = piece or choice
        message: Json = {"content": source.text, "reasoning_content": source.reasoning}
        if piece:
            message["tool_calls"] = [
                {"index": i} | _call(*call) for i, *call in choice.new_calls(piece)
            ]
        else:
            message["tool_calls"] = [_call(*call) for call in choice.calls]
        message = {key: value for key, value in message.items() if value}
        if not piece or len(choice.pieces) == 1:
            message = {"role": "assistant", "content": None if choice.calls else ""} | message
        entries = logprob_entries(job.llm.tokenizer, [piece] if piece else choice.pieces)
        if piece and not (message or entries or piece.finish):
            return None
        message = {"content": ""} | message if piece and not piece.calls else message
        return {
            "delta" if piece else "message": message,
            "logprobs": {"content": entries} if entries else None,
        }


def _call(call_id: Any, call: Any) -> Json:
    return {
        "id": call_id,
        "type": "function",
        "function": {"name": call.name, "arguments": call.arguments},
    }
