"""OpenAI's chat completions and completions."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from itertools import accumulate
from typing import Any, ClassVar, Literal

from pydantic import Field, StrictInt, field_validator

from llmdeploy.errors import InputError
from llmdeploy.llm.api import LLM
from llmdeploy.llm.messages import CACHE_MARKS, Conversation, Function, Message, effort_values
from llmdeploy.serve.bodies import Body, Many, names
from llmdeploy.serve.job import MAX_PROMPT_TOKENS, Choice, Job
from llmdeploy.serve.protocols.generation import (
    MAX_CHOICES,
    ChatGeneration,
    Generation,
    for_each,
    logprob_entries,
)
from llmdeploy.serve.writing import LazyList
from llmdeploy.text.chat import Chat
from llmdeploy.text.dialects import Json
from llmdeploy.text.prompting import Prompt
from llmdeploy.text.reply import ReplyDelta
from llmdeploy.text.tokenizer import Tokenizer


class _StreamOptions(Body):
    ignored = names("include_obfuscation")  # padding, which is no part of the answer

    include_usage: bool = False
    continuous_usage_stats: bool = False


class _OpenAI(Generation):
    ends_with_done = True
    kinds: ClassVar[tuple[str, str, str]]  # the id's prefix, and the object whole and as a chunk

    stream_options: _StreamOptions = _StreamOptions()
    timings_per_token: bool = False

    def content(self, job: Job, choice: Choice, piece: ReplyDelta | None) -> Json | None:
        """Of the whole choice, or what a piece adds to it, if anything."""
        raise NotImplementedError

    async def answer(self, job: Job) -> Json:
        await job.finish()
        choices = LazyList(
            lambda: (self._choice(c, self.content(job, c, None) or {}) for c in job.choices)
        )
        return self._wrap(job, 1, choices) | _totals(job)

    async def events(self, job: Job) -> AsyncIterator[Json]:
        async for choice, piece in job.pieces():
            if content := self.content(job, choice, piece):
                event = self._wrap(job, 2, [self._choice(choice, content)])
                if self.stream_options.continuous_usage_stats:
                    event |= _totals(job)
                elif piece.finish or self.timings_per_token:
                    event["timings"] = job.usage().timings()
                yield event
        if self.stream_options.include_usage:
            yield self._wrap(job, 2, []) | _totals(job)

    def _choice(self, choice: Choice, content: Json) -> Json:
        return {
            "index": choice.index,
            "logprobs": None,
            **content,
            "finish_reason": choice.pieces[-1].finish,
        }

    def _wrap(self, job: Job, kind: int, choices: list[Json] | LazyList) -> Json:
        head = {"id": self.kinds[0] + job.id, "object": self.kinds[kind], "created": job.created}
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
    neutral = {**Generation.neutral, "add_special_tokens": (True,), "suffix": ("",)}

    prompt: Many[str | Many[StrictInt]] = Field(min_length=1, max_length=MAX_CHOICES)

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_several(cls, prompt: Any) -> Any:
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        return prompt if several else [prompt]

    def prompts(self, llm: LLM) -> Sequence[Prompt]:
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise InputError(f"a request is limited to {MAX_CHOICES} answers")
        prompts, tokens = [], 0
        for prompt in map(llm.prompter.of_text, self.prompt):
            prompts.append(prompt)
            if (tokens := tokens + len(prompt.ids)) > MAX_PROMPT_TOKENS // 2:
                raise InputError(f"the prompts are limited to {MAX_PROMPT_TOKENS // 2:,} tokens")
        return prompts


class Completion(RawPrompts, _OpenAI):
    kinds = "cmpl-", "text_completion", "text_completion"

    logprobs: int | None = None
    echo: bool = False

    def odds_wanted(self) -> int | None:
        if self.echo and self.logprobs is not None:
            raise InputError("echo with logprobs is not supported")
        return self.logprobs

    def content(self, job: Job, choice: Choice, piece: ReplyDelta | None) -> Json | None:
        pieces, tokenizer = [piece] if piece else choice.pieces, job.llm.tokenizer
        content: Json = {"text": "".join(each.text for each in pieces)}
        if self.echo and len(pieces) == len(choice.pieces):
            prompt = self.prompt[choice.index // self.n]
            content["text"] = (
                prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
            ) + content["text"]
        if entries := logprob_entries(tokenizer, pieces):
            start = choice.length - len(piece.text) if piece else 0
            content["logprobs"] = _legacy_logprobs(tokenizer, pieces, start) | {"content": entries}
        return content if any(content.values()) or pieces[-1].finish else None


def _legacy_logprobs(tokenizer: Tokenizer, pieces: Sequence[ReplyDelta], start: int) -> Json:
    def spelled(token: int) -> str:
        return tokenizer.token_bytes(token, True).decode(errors="replace")

    def top(piece: ReplyDelta) -> dict[str, float]:
        """Of tokens that are spelled alike, the likeliest counts."""
        assert piece.odds
        return {spelled(token): logprob for token, logprob in reversed(piece.odds.top)}

    return {
        "tokens": for_each(pieces, lambda piece: spelled(piece.token)),
        "token_logprobs": [piece.odds.logprob for piece in pieces if piece.odds],
        "top_logprobs": for_each(pieces, top),
        "text_offset": list(accumulate((len(p.text) for p in pieces[:-1]), initial=start)),
    }


class _Tool(Body):
    ignored = CACHE_MARKS | names("defer_loading")

    type: Literal["function"] = "function"
    function: Function


class ChatCompletion(ChatGeneration, _OpenAI):
    kinds = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    messages: Conversation[Message]
    tools: Many[_Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    verbosity: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    def odds_wanted(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    def chat(self) -> Chat:
        choice, continued = self.tool_choice, self.continue_final_message
        if continued and self.add_generation_prompt:
            raise InputError("give only one of continue_final_message and add_generation_prompt")
        if continued is None and self.add_generation_prompt is not None:
            continued = False
        values = self.model_dump(include={"verbosity", "add_generation_prompt"}, exclude_none=True)
        return Chat(
            turns=[message.turn() for message in self.messages],
            tools=[tool.function.tool() for tool in self.tools],
            tool_choice="required" if isinstance(choice, _Tool) else choice,
            named_tool=choice.function.name if isinstance(choice, _Tool) else None,
            one_call=not self.parallel_tool_calls,
            template_values=values
            | effort_values(self.reasoning_effort)
            | self.chat_template_kwargs,
            continue_final_message=continued,
        )

    def content(self, job: Job, choice: Choice, piece: ReplyDelta | None) -> Json | None:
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
