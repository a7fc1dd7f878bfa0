"""OpenAI's request bodies. A field that would change the answer is obeyed or refused."""

from __future__ import annotations

from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, field_validator, model_validator

from llmdeploy.llm import LLM, Options

MAX_STOPS, MAX_STOP_LENGTH = 64, 1000
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
# Fields that are not built, each with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "top_logprobs": (0,),
    "logit_bias": ({}, []),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repeat_penalty": (1,),
    "repetition_penalty": (1,),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "grammar": ("",),
    "json_schema": (),
    "reasoning_effort": (),
    "chat_template_kwargs": ({},),
}


class StreamOptions(BaseModel):
    include_usage: bool = False


class Generation(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: list[Stop] = Field([], max_length=MAX_STOPS)
    seed: int | None = None
    ignore_eos: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None

    @model_validator(mode="before")
    @classmethod
    def _only_what_is_built(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        given = {name: value for name, value in body.items() if value is not None}
        unbuilt = [
            name for name, plain in _NEUTRAL.items() if name in given and given[name] not in plain
        ]
        if unbuilt or given.get("logprobs", False) is not False:
            raise ValueError(f"{(unbuilt or ['logprobs'])[0]} is not supported in this version")
        # llama-server's clients send -1 for "no limit" and "any seed".
        return {
            k: v for k, v in given.items() if v != -1 or k not in ("max_tokens", "top_k", "seed")
        }

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def options(self) -> Options:
        values = {field.name: getattr(self, field.name) for field in fields(Options)}
        if self.max_completion_tokens is not None:
            values["max_tokens"] = self.max_completion_tokens
        return Options(**values)

    def prompt_ids(self, llm: LLM) -> list[int]:
        raise NotImplementedError


class Completion(Generation):
    prompt: str | list[StrictInt]

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise ValueError("send one prompt in each request")
            return prompt[0]
        return prompt

    def prompt_ids(self, llm: LLM) -> list[int]:
        return llm.prompt_ids(self.prompt)


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str

    @field_validator("content", mode="before")
    @classmethod
    def _joined(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            raise ValueError("only text parts are supported in this version")
        return "\n".join(part["text"] for part in content)


class ChatCompletion(Generation):
    messages: list[Message] = Field(min_length=1)

    def prompt_ids(self, llm: LLM) -> list[int]:
        roles = {"developer": "system"}
        return llm.chat_ids(
            [{"role": roles.get(m.role, m.role), "content": m.content} for m in self.messages]
        )


ENDPOINTS: dict[str, type[Generation]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
}
