"""The options of one request (SamplingParams, in vLLM), and their limits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from llmdeploy.engine.sampling_metadata import MAX_LOGIT_BIASES
from llmdeploy.errors import InputError
from llmdeploy.spec.recipe import Sampling
from llmdeploy.text.reply_grammar import StructuredOutput

MAX_STOPS = 64
MAX_STOP_LENGTH = 1000  # characters
MAX_LOGPROBS = 100
_MAX_BIAS = 1e6


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `LLM.generate` and `LLM.chat`."""

    max_tokens: int | None = None  # None allows the rest of the context
    stop: str | Sequence[str] | None = None
    seed: int | None = None
    ignore_eos: bool = False
    stop_token_ids: Sequence[int] = ()
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    thinking_budget: int | None = None  # the most tokens of reasoning

    # These are the fields of the recipe's `Sampling`, and None takes the recipe's value.
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # how many of the likeliest tokens to report with each token

    # These constrain the answer.
    json_schema: dict[str, Any] | None = None
    grammar: str | None = None
    regex: str | None = None

    cache_prompt: bool = True  # whether to use the prefix cache
    cache_salt: str = ""  # requests with different salts share nothing in the prefix cache

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.max_tokens < 1:
            raise InputError("max_tokens must be at least 1")
        if len(self.stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in self.stops):
            raise InputError(
                f"stop is limited to {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters"
            )
        if len(self.logit_bias) > MAX_LOGIT_BIASES:
            raise InputError(f"logit_bias is limited to {MAX_LOGIT_BIASES} tokens")
        if len(self.stop_token_ids) > MAX_LOGIT_BIASES:
            raise InputError(f"stop_token_ids is limited to {MAX_LOGIT_BIASES} tokens")
        if not all(-math.inf <= bias <= _MAX_BIAS for bias in self.logit_bias.values()):
            raise InputError("a logit_bias must be a number, at most 1e6")
        if not 0 <= (self.logprobs or 0) <= MAX_LOGPROBS:
            raise InputError(f"logprobs are limited to from 0 to {MAX_LOGPROBS} tokens")

    @property
    def stops(self) -> Sequence[str]:
        if isinstance(self.stop, str):
            return [self.stop]
        return self.stop or ()

    @property
    def structured_output(self) -> StructuredOutput:
        return StructuredOutput(self.json_schema, self.grammar, self.regex)

    def sampling(self, defaults: Sampling) -> Sampling:
        """Returns the defaults, overridden by the sampling options that are set."""
        settings = defaults.model_dump()
        for name in Sampling.model_fields:
            if getattr(self, name) is not None:
                settings[name] = getattr(self, name)
        try:
            return Sampling(**settings)
        except ValidationError as failure:
            error = failure.errors()[0]
            raise InputError(f"{error['loc'][0]}: {error['msg'].lower()}") from None
