"""What all APIs' requests share. A field that would change the answer is obeyed or refused."""

from __future__ import annotations

import json
import math
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import fields, replace
from typing import Any, ClassVar

from pydantic import AliasChoices, Field, StrictInt, model_validator

from llmdeploy.engine.sampling_metadata import MAX_LOGIT_BIASES
from llmdeploy.errors import InputError
from llmdeploy.llm.api import LLM
from llmdeploy.llm.options import Options
from llmdeploy.serve.bodies import Many
from llmdeploy.serve.job import Job
from llmdeploy.serve.protocols.formats import Formatted
from llmdeploy.serve.protocols.samplers import settings_for
from llmdeploy.serve.protocols.unbuilt import IGNORED, NEUTRAL, NEUTRAL_IN_CHAT
from llmdeploy.serve.writing import LazyList, encode
from llmdeploy.spec.recipe import PENALTY_WINDOW
from llmdeploy.text.chat import Chat
from llmdeploy.text.dialects import Json
from llmdeploy.text.prompting import Prompt
from llmdeploy.text.reply import ReplyDelta
from llmdeploy.text.tokenizer import Tokenizer

MAX_CHOICES = 128
_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens", "n_predict")
_BUDGETS = ("thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens")
_MAX_BIASED_TEXT = 1000  # characters


class Generation(Formatted):
    ignored = IGNORED
    neutral = NEUTRAL
    named_events: ClassVar[bool] = False  # whether each event is sent with its `type`
    ends_with_done: ClassVar[bool] = False

    stream: bool = False
    n: int = Field(1, ge=1, le=MAX_CHOICES, validation_alias=AliasChoices("n", "n_cmpl"))
    max_tokens: int | None = Field(None, validation_alias=AliasChoices(*_LIMITS))
    stop: str | Many[str] = Field([], validation_alias=AliasChoices("stop", "stop_sequences"))
    stop_token_ids: Many[StrictInt] = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    seed: int | None = None
    ignore_eos: bool = False
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty")
    )
    repeat_last_n: int | None = None
    samplers: str | Many[str] | None = None
    logit_bias: dict[str, float | bool] | Many[tuple[StrictInt | str, float | bool]] = {}
    cache_prompt: bool = True
    cache_salt: str | None = None
    user: Any = None
    safety_identifier: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _in_one_spelling(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        # llama-server's clients send -1 for "no limit" and "any seed", and an empty grammar.
        unset = {**dict.fromkeys((*_LIMITS, *_BUDGETS, "seed"), -1), "grammar": ""}
        body = {k: v for k, v in body.items() if k not in unset or v != unset[k]}
        limits = {name: body[name] for name in _LIMITS if isinstance(body.get(name), int)}
        body |= dict.fromkeys(limits, min(limits.values(), default=0))  # which obeys them all
        biases = body.get("logit_bias")
        if isinstance(biases, dict | list) and len(biases) > MAX_LOGIT_BIASES:
            raise ValueError(f"logit_bias is limited to {MAX_LOGIT_BIASES} tokens")
        return body | {
            k: v for k, v in (("top_k", 0), ("repeat_last_n", PENALTY_WINDOW)) if body.get(k) == -1
        }

    def job(self, llm: LLM, key_index: int | None = None) -> Job:
        """Slow: it renders, tokenizes and builds grammars."""
        if self.min_tokens and (not self.ignore_eos or self.stop or self.stop_token_ids):
            raise InputError("min_tokens is not supported, except with ignore_eos and no stop")
        values: Json = {f.name: getattr(self, f.name, None) for f in fields(Options)}
        values |= vars(self.answer_format())
        values["logit_bias"] = self._biases(llm.tokenizer)
        values["logprobs"] = self.odds_wanted()
        values["thinking_budget"] = self.reasoning_budget()
        values["cache_salt"] = json.dumps([key_index, *self.cache_owner()])
        options = Options(**values)
        if self.samplers is not None:
            sampling = options.sampling(llm.plan.serving.sampling)
            options = replace(options, **settings_for(self.samplers, sampling))
        return Job(llm, self.prompts(llm), options, self.n)

    def _biases(self, tokenizer: Tokenizer) -> dict[int, float]:
        """llama-server also takes pairs, text for its tokens, and false for never."""
        given, biases = self.logit_bias, dict[int, float]()
        for key, bias in given.items() if isinstance(given, dict) else given:
            is_id = (
                isinstance(key, int)
                or isinstance(given, dict)
                and key.isdecimal()
                and len(key) < 20
            )
            if len(str(key)) > _MAX_BIASED_TEXT:
                raise InputError(
                    f"a text in logit_bias is limited to {_MAX_BIASED_TEXT} characters"
                )
            ids = [int(key)] if is_id else tokenizer.encode(str(key))
            biases |= dict.fromkeys(ids, -math.inf if bias is False else float(bias))
        return biases

    def cache_owner(self) -> list[Any]:
        """Requests share cached tokens only if they agree on all of these, and on the API key."""
        return [self.cache_salt, self.user, self.safety_identifier]

    def odds_wanted(self) -> int | None:
        return None

    def reasoning_budget(self) -> int | None:
        return None

    def prompts(self, llm: LLM) -> Sequence[Prompt]:
        raise NotImplementedError

    async def answer(self, job: Job) -> Any:
        """For `writing.encode`."""
        raise NotImplementedError

    async def whole(self, job: Job) -> Any:
        """The answer as plain JSON values."""
        return json.loads("".join(encode(await self.answer(job))))

    def events(self, job: Job) -> AsyncIterator[Json]:
        raise NotImplementedError


class ChatGeneration(Generation):
    """A request whose prompt is a conversation."""

    neutral = NEUTRAL | NEUTRAL_IN_CHAT

    chat_template_kwargs: Json = {}
    thinking_token_budget: int | None = Field(None, ge=0, validation_alias=AliasChoices(*_BUDGETS))

    def reasoning_budget(self) -> int | None:
        return self.thinking_token_budget

    def chat(self) -> Chat:
        raise NotImplementedError

    def prompts(self, llm: LLM) -> Sequence[Prompt]:
        return [llm.prompter.of_chat(self.chat())]


def for_each(
    pieces: Sequence[ReplyDelta], entry: Callable[[ReplyDelta], Any]
) -> list[Any] | LazyList:
    """Logprobs take far more room as JSON, so those of many tokens are made as they are written."""
    if len(pieces) > 1:
        return LazyList(lambda: map(entry, pieces))
    return list(map(entry, pieces))


def logprob_entries(tokenizer: Tokenizer, pieces: Sequence[ReplyDelta]) -> list[Json] | LazyList:
    """Empty if none were asked for."""
    if not pieces or pieces[0].odds is None:
        return []

    def entry(token: int, logprob: float) -> Json:
        data = tokenizer.token_bytes(token, True)
        return {
            "id": token,
            "token": data.decode(errors="replace"),
            "bytes": list(data),
            "logprob": logprob,
        }

    def with_top(piece: ReplyDelta) -> Json:
        assert piece.odds
        top = [entry(*pair) for pair in piece.odds.top]
        return entry(piece.token, piece.odds.logprob) | {"top_logprobs": top}

    return for_each(pieces, with_top)
