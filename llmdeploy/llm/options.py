"""What one request may set."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from llmdeploy.engine.sampling_metadata import MAX_LOGIT_BIASES
from llmdeploy.errors import InputError
from llmdeploy.spec.recipe import Sampling
from llmdeploy.text.reply_grammar import Format

MAX_STOPS, MAX_STOP_LENGTH, MAX_LOGPROBS = 64, 1000, 100


@dataclass(frozen=True)
class Options:
    """None takes the recipe's value, or the rest of the context."""

    max_tokens: int | None = None
    stop: str | Sequence[str] | None = None
    seed: int | None = None
    ignore_eos: bool = False
    stop_token_ids: Sequence[int] = ()
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    thinking_budget: int | None = None  # the most tokens of reasoning
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # how many of the likeliest tokens to report with each
    json_schema: dict[str, Any] | None = None
    grammar: str | None = None
    regex: str | None = None
    cache_prompt: bool = True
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
        if not all(-math.inf <= bias <= 1e6 for bias in self.logit_bias.values()):
            raise InputError("a logit_bias must be a number, at most 1e6")
        if not 0 <= (self.logprobs or 0) <= MAX_LOGPROBS:
            raise InputError(f"logprobs are limited to from 0 to {MAX_LOGPROBS} tokens")

    @property
    def stops(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or ()

    @property
    def format(self) -> Format:
        return Format(self.json_schema, self.grammar, self.regex)

    def sampling(self, defaults: Sampling) -> Sampling:
        given = {k: v for k in Sampling.model_fields if (v := getattr(self, k)) is not None}
        try:
            return Sampling(**defaults.model_dump() | given)
        except ValidationError as failure:
            error = failure.errors()[0]
            raise InputError(f"{error['loc'][0]}: {error['msg'].lower()}") from None
