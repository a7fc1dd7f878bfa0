"""What all APIs' requests share. A field that would change the answer is obeyed or refused."""

from __future__ import annotations

import json
import math
from collections.abc import AsyncIterator, Sequence
from dataclasses import fields
from typing import Any, ClassVar

from pydantic import AliasChoices, Field, StrictInt, model_validator

from llmdeploy.errors import InputError
from llmdeploy.llm import LLM
from llmdeploy.options import Options
from llmdeploy.serve.bodies import Body
from llmdeploy.serve.job import Job
from llmdeploy.spec.recipe import PENALTY_WINDOW
from llmdeploy.text.dialects import Json
from llmdeploy.text.prompting import Prompt
from llmdeploy.text.reply import Piece
from llmdeploy.text.tokenizer import Tokenizer

MAX_CHOICES = 128
# Fields that are not built, each with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "suffix": ("",),
    "functions": ([],),
    "modalities": (["text"],),
    "previous_response_id": (),
    "conversation": (),
    "background": (False,),
    "typical_p": (1,),
    "mirostat": (0,),
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
    "dynatemp_range": (0,),
    "top_n_sigma": (-1, 0),
    "grammar_lazy": (False,),
    "post_sampling_probs": (False,),
    "lora": ([],),
}
_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens", "n_predict")


class ResponseFormat(Body):
    type: str = "text"
    json_schema: Json = {}
    schema_: Json | None = Field(None, alias="schema")

    @property
    def wanted(self) -> Json | None:
        if self.type not in ("text", "json_object", "json_schema"):
            raise InputError(f"a response format of type {self.type!r:.40} is not supported")
        schema = self.json_schema.get("schema", self.schema_)
        if self.type == "json_schema" and not isinstance(schema, dict):
            raise InputError("a json_schema format needs its `schema`")
        return None if self.type == "text" else {"type": "object"} if schema is None else schema


class Generation(Body):
    named_events: ClassVar[bool] = False  # whether each event is sent with its `type`
    ends_with_done: ClassVar[bool] = False

    stream: bool = False
    n: int = Field(1, ge=1, le=MAX_CHOICES, validation_alias=AliasChoices("n", "n_cmpl"))
    max_tokens: int | None = Field(None, validation_alias=AliasChoices(*_LIMITS))
    stop: str | list[str] = Field([], validation_alias=AliasChoices("stop", "stop_sequences"))
    seed: int | None = None
    ignore_eos: bool = False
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
    logit_bias: dict[str, float | bool] | list[tuple[StrictInt | str, float | bool]] = {}
    json_schema: Json | None = None
    grammar: str | None = None
    regex: str | None = None
    response_format: ResponseFormat = ResponseFormat()
    cache_prompt: bool = True
    cache_salt: str | None = None
    user: Any = None
    safety_identifier: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _only_what_is_built(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        for name, neutral in _NEUTRAL.items():
            if body.get(name) is not None and body[name] not in neutral:
                raise ValueError(f"{name} is not supported")
        # llama-server's clients send -1 for "no limit" and "any seed", and an empty grammar.
        unset = {**dict.fromkeys((*_LIMITS, "seed"), -1), "grammar": ""}
        body = {k: v for k, v in body.items() if k not in unset or v != unset[k]}
        return body | {
            k: v for k, v in (("top_k", 0), ("repeat_last_n", PENALTY_WINDOW)) if body.get(k) == -1
        }

    def job(self, llm: LLM, key_index: int | None = None) -> Job:
        """Slow: it renders, tokenizes and builds grammars."""
        values: Json = {f.name: getattr(self, f.name, None) for f in fields(Options)}
        values |= {"logit_bias": self._biases(llm.tokenizer), "logprobs": self.odds_wanted()}
        values["cache_salt"] = json.dumps([key_index, *self.cache_owner()])
        if (schema := self.answer_format().wanted) is not None:
            values["json_schema"] = schema
        options, prompts = Options(**values), self.prompts(llm)
        if len(prompts) * self.n > MAX_CHOICES:
            raise InputError(f"a request is limited to {MAX_CHOICES} answers")
        return Job(llm, prompts, options, self.n)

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
            ids = [int(key)] if is_id else tokenizer.encode(str(key))
            biases |= dict.fromkeys(ids, -math.inf if bias is False else float(bias))
        return biases

    def cache_owner(self) -> list[Any]:
        """Requests share cached tokens only if they agree on all of these, and on the API key."""
        return [self.cache_salt, self.user, self.safety_identifier]

    def odds_wanted(self) -> int | None:
        return None

    def answer_format(self) -> ResponseFormat:
        return self.response_format

    def prompts(self, llm: LLM) -> Sequence[Prompt]:
        raise NotImplementedError

    async def whole(self, job: Job) -> Any:
        raise NotImplementedError

    def events(self, job: Job) -> AsyncIterator[Json]:
        raise NotImplementedError


def logprob_entries(tokenizer: Tokenizer, pieces: Sequence[Piece]) -> list[Json]:
    def entry(token: int, logprob: float) -> Json:
        data = tokenizer.token_bytes(token, True)
        return {
            "id": token,
            "token": data.decode(errors="replace"),
            "bytes": list(data),
            "logprob": logprob,
        }

    return [
        entry(piece.token, piece.odds.logprob)
        | {"top_logprobs": [entry(*pair) for pair in piece.odds.top]}
        for piece in pieces
        if piece.odds
    ]
