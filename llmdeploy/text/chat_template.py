"""Renders a model's Jinja chat template.

The template comes with the model file, so it is not trusted. Jinja's sandboxed environment limits
what it can reach, and a sandbox process limits its time and memory.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

from llmdeploy.errors import InputError
from llmdeploy.text.chat import Chat
from llmdeploy.text.control_tokens import ESCAPE_MARK, EscapedText, escape_control_tokens
from llmdeploy.text.sandbox import Sandbox, SandboxError
from llmdeploy.text.template_inputs import build_template_inputs
lazy from llmdeploy.text.tokenizer import Tokenizer  # the sandbox process needs none

_MAX_PROMPT_CHARACTERS = 1 << 25
_SANDBOX = Sandbox(max_retained_bytes=16 << 20)


class ChatTemplate:
    """Renders the prompt for the assistant's next message, for `Tokenizer.encode_prompt`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._renderer = _Renderer(
            source=tokenizer.chat_template,
            bos_token=tokenizer.bos_token,
            eos_token=tokenizer.eos_token,
            control_pattern=tokenizer.control_pattern,
        )

    def render_chat(self, chat: Chat) -> str:
        """Adapts the conversation to what the template supports, and renders it."""
        return self._run_in_sandbox(self._renderer.render_chat, chat)

    def render(
        self, messages: Sequence[Any], tools: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> str:
        """Renders messages and tools that are already in the template's form."""
        return self._run_in_sandbox(self._renderer.render, messages, tools, kwargs)

    def _run_in_sandbox(self, function: Callable[..., str], *arguments: Any) -> str:
        if not self._renderer.source:
            raise InputError("this model has no chat template; give it a plain prompt instead")
        try:
            return _SANDBOX.run(function, *arguments)
        except SandboxError as error:
            raise InputError(f"the model's chat template failed: {error}") from None


@dataclass(frozen=True)
class _Renderer:
    """The part of `ChatTemplate` that is pickled and runs in the sandbox process."""

    source: str
    bos_token: str
    eos_token: str
    control_pattern: re.Pattern[str]

    def render_chat(self, chat: Chat) -> str:
        return self.render(*build_template_inputs(chat, self.source, self._escape))

    def render(
        self, messages: Sequence[Any], tools: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> str:
        from_client = {"add_generation_prompt": True, **kwargs, "messages": messages}
        if tools:
            from_client["tools"] = tools
        variables = {"bos_token": self.bos_token, "eos_token": self.eos_token}
        variables |= self._escape(from_client)
        text = _compile_template(self.source).render(variables)
        if len(text) > _MAX_PROMPT_CHARACTERS:
            raise SecurityError("it writes too much")
        return text

    def _escape(self, value: Any) -> Any:
        """Returns a copy in which no string spells a control token."""
        if isinstance(value, Mapping):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escape(item) for item in value]
        if isinstance(value, str) and not isinstance(value, EscapedText):
            return escape_control_tokens(self.control_pattern, value)
        return value


@lru_cache(maxsize=4)
def _compile_template(source: str) -> jinja2.Template:
    """The environment has the helpers that Hugging Face's transformers gives to templates."""
    environment = _Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    functions = {
        "raise_exception": _raise_exception,
        "strftime_now": lambda pattern: datetime.now().strftime(pattern),
    }
    return environment.from_string(source, globals=functions)


class _Environment(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Kimi's template uses a list as a queue. That is safe, since templates get only copies."""
        if type(obj) is list and attr in ("append", "pop"):
            return True
        return super().is_safe_attribute(obj, attr, value)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it has no effect."""

    tags = {"generation"}

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    text = json.dumps(value, ensure_ascii=ensure_ascii, **options)
    if ensure_ascii:  # The tokenizer removes the mark only if it is still one character.
        return text.replace(json.dumps(ESCAPE_MARK).strip('"'), ESCAPE_MARK)
    return text
