"""The fields and the behaviour that the requests of all APIs share.

A field that would change the answer is either obeyed or refused.
"""

import json
import math
from collections.abc import AsyncIterator, Sequence
from dataclasses import fields, replace
from typing import Any, ClassVar

from pydantic import AliasChoices, Field, StrictInt, field_validator, model_validator

from llmdeploy.errors import InputError
from llmdeploy.llm.api import LLM
from llmdeploy.llm.options import MAX_LOGIT_BIASES, Options
from llmdeploy.llm.request_model import FailFastList
from llmdeploy.serve.job import MAX_PROMPT_TOKENS, Job
from llmdeploy.serve.protocols.sampler_order import disable_unlisted_samplers
from llmdeploy.serve.protocols.structured_output import StructuredOutputFields
from llmdeploy.serve.protocols.unimplemented_fields import (
    CHAT_NEUTRAL_VALUES,
    IGNORED_KEYS,
    NEUTRAL_VALUES,
)
from llmdeploy.spec.recipe import PENALTY_WINDOW
from llmdeploy.text.chat import Chat
from llmdeploy.text.json_values import Json
from llmdeploy.text.prompt_processor import Prompt
from llmdeploy.text.tokenizer import Tokenizer

_MAX_CHOICES = 128
_MAX_RAW_PROMPT_TOKENS = MAX_PROMPT_TOKENS // 2  # of all the prompts of one request
_MAX_BIAS_TEXT_CHARACTERS = 1000
_MAX_TOKEN_ID_DIGITS = 19

_MAX_TOKENS_KEYS = ("max_completion_tokens", "max_output_tokens", "max_tokens", "n_predict")
_BUDGET_KEYS = ("thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens")
# llama-server's clients send these values to mean "not set".
_UNSET_VALUES = {**dict.fromkeys((*_MAX_TOKENS_KEYS, *_BUDGET_KEYS, "seed"), -1), "grammar": ""}
# For these keys, -1 means "as many as possible".
_VALUES_FOR_MINUS_ONE = {"top_k": 0, "repeat_last_n": PENALTY_WINDOW}


class GenerateRequest(StructuredOutputFields):
    """The body of a request to generate.

    A field with the name of a field of `Options` is passed on to it. A subclass supplies the
    prompts, and writes the response in its API's form.
    """

    ignored_keys = IGNORED_KEYS
    neutral_values = NEUTRAL_VALUES
    names_events: ClassVar[bool] = False  # whether a stream's events have an `event:` line
    ends_stream_with_done: ClassVar[bool] = False  # whether a stream ends with `data: [DONE]`

    stream: bool = False
    n: int = Field(1, ge=1, le=_MAX_CHOICES, validation_alias=AliasChoices("n", "n_cmpl"))
    max_tokens: int | None = Field(None, validation_alias=AliasChoices(*_MAX_TOKENS_KEYS))
    stop: str | FailFastList[str] = Field(
        [], validation_alias=AliasChoices("stop", "stop_sequences")
    )
    stop_token_ids: FailFastList[StrictInt] = []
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
    samplers: str | FailFastList[str] | None = None
    logit_bias: dict[str, float | bool] | FailFastList[tuple[StrictInt | str, float | bool]] = {}
    cache_prompt: bool = True
    cache_salt: str | None = None
    user: Any = None
    safety_identifier: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, body: Any) -> Any:
        """Reconciles the ways in which different clients say the same thing."""
        if not isinstance(body, dict):
            return body
        body = {
            key: value
            for key, value in body.items()
            if key not in _UNSET_VALUES or value != _UNSET_VALUES[key]
        }
        # If several limits are given, the smallest obeys them all.
        limits = {key: body[key] for key in _MAX_TOKENS_KEYS if isinstance(body.get(key), int)}
        for key in limits:
            body[key] = min(limits.values())
        for key, value in _VALUES_FOR_MINUS_ONE.items():
            if body.get(key) == -1:
                body[key] = value
        # `Options` checks this too, but only after the time to validate and tokenize is spent.
        biases = body.get("logit_bias")
        if isinstance(biases, dict | list) and len(biases) > MAX_LOGIT_BIASES:
            raise ValueError(f"logit_bias is limited to {MAX_LOGIT_BIASES} tokens")
        return body

    def create_job(self, llm: LLM, api_key_index: int | None = None) -> Job:
        """This renders, tokenizes and compiles grammars, so it must not run on the event loop."""
        llm.check_generates()
        options = self._to_options(llm, api_key_index)
        return Job(llm, self.prompts(llm), options, self.n)

    def _to_options(self, llm: LLM, api_key_index: int | None) -> Options:
        if self.min_tokens and (not self.ignore_eos or self.stop or self.stop_token_ids):
            raise InputError("min_tokens is not supported, except with ignore_eos and no stop")
        values: Json = {field.name: getattr(self, field.name, None) for field in fields(Options)}
        values |= vars(self.resolve_structured_output())
        values["logit_bias"] = self._logit_bias_by_token(llm.tokenizer)
        values["logprobs"] = self.num_top_logprobs()
        values["thinking_budget"] = self.reasoning_budget()
        values["cache_salt"] = json.dumps([api_key_index, *self.cache_salt_parts()])
        options = Options(**values)
        if self.samplers is None:
            return options
        sampling = options.sampling(llm.plan.serving.sampling)
        return replace(options, **disable_unlisted_samplers(self.samplers, sampling))

    def _logit_bias_by_token(self, tokenizer: Tokenizer) -> dict[int, float]:
        """OpenAI maps ids to biases. llama-server also takes pairs, text, and false for a ban."""
        if isinstance(self.logit_bias, dict):
            pairs = [(_id_or_text(key), bias) for key, bias in self.logit_bias.items()]
        else:
            pairs = self.logit_bias
        biases = {}
        for key, bias in pairs:
            if len(str(key)) > _MAX_BIAS_TEXT_CHARACTERS:
                raise InputError(
                    f"a text in logit_bias is limited to {_MAX_BIAS_TEXT_CHARACTERS} characters"
                )
            tokens = [key] if isinstance(key, int) else tokenizer.encode(key)
            for token in tokens:
                biases[token] = -math.inf if bias is False else float(bias)
        return biases

    def cache_salt_parts(self) -> list[Any]:
        """Requests share the prefix cache only if they agree on these, and on the API key."""
        return [self.cache_salt, self.user, self.safety_identifier]

    def num_top_logprobs(self) -> int | None:
        """How many of the likeliest tokens to report with each token. None asks for no logprobs."""
        return None

    def reasoning_budget(self) -> int | None:
        """The most tokens that the model may spend on reasoning, if there is a limit."""
        return None

    def prompts(self, llm: LLM) -> Sequence[Prompt]:
        raise NotImplementedError

    async def full_response(self, job: Job) -> Any:
        """Waits for the job, and returns the response's body in a form that `encode_json` takes."""
        raise NotImplementedError

    def stream_events(self, job: Job) -> AsyncIterator[Json]:
        """Yields the data of each server-sent event."""
        raise NotImplementedError


class ChatRequest(GenerateRequest):
    """A request whose prompt is a conversation."""

    neutral_values = NEUTRAL_VALUES | CHAT_NEUTRAL_VALUES

    chat_template_kwargs: Json = {}
    thinking_token_budget: int | None = Field(
        None, ge=0, validation_alias=AliasChoices(*_BUDGET_KEYS)
    )

    def reasoning_budget(self) -> int | None:
        return self.thinking_token_budget

    def to_chat(self) -> Chat:
        raise NotImplementedError

    def prompts(self, llm: LLM) -> Sequence[Prompt]:
        return [llm.prompt_processor.encode_chat(self.to_chat())]


class RawPromptRequest(GenerateRequest):
    """A request with one or more prompts of text or token ids, which skip the chat template."""

    neutral_values = NEUTRAL_VALUES | {"add_special_tokens": (True,), "suffix": ("",)}

    prompt: FailFastList[str | FailFastList[StrictInt]] = Field(
        min_length=1, max_length=_MAX_CHOICES
    )

    @field_validator("prompt", mode="before")
    @classmethod
    def _wrap_single_prompt(cls, prompt: Any) -> Any:
        is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        return prompt if is_batch else [prompt]

    def prompts(self, llm: LLM) -> Sequence[Prompt]:
        if len(self.prompt) * self.n > _MAX_CHOICES:
            raise InputError(f"a request is limited to {_MAX_CHOICES} answers")
        prompts = []
        num_tokens = 0
        for text_or_ids in self.prompt:
            prompt = llm.prompt_processor.encode_text(text_or_ids)
            prompts.append(prompt)
            num_tokens += len(prompt.ids)
            if num_tokens > _MAX_RAW_PROMPT_TOKENS:
                raise InputError(f"the prompts are limited to {_MAX_RAW_PROMPT_TOKENS:,} tokens")
        return prompts


def _id_or_text(key: str) -> int | str:
    """A JSON object's keys are strings, so a token id arrives as its digits."""
    return int(key) if key.isdecimal() and len(key) <= _MAX_TOKEN_ID_DIGITS else key
