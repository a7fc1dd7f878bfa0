"""Renders a model's chat template. It comes with the model, so it is not trusted.

Jinja's sandbox decides what it may reach, and a worker process how much time and memory it gets.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

from llmdeploy.errors import InputError
from llmdeploy.text.chat import Chat, for_template
from llmdeploy.text.dialects import dialect_of
from llmdeploy.text.marks import TEXT_MARK, mark_as_text
from llmdeploy.text.worker import Worker, WorkFailed

if TYPE_CHECKING:  # the worker imports this module, and needs no tokenizer
    from llmdeploy.text.tokenizer import Tokenizer

MAX_CHARACTERS = 1 << 25
_WORKER = Worker(kept_bytes=16 << 20)


class ChatTemplate:
    """Gives the prompt for the assistant's next turn, for `Tokenizer.encode_prompt`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        bos, eos = (
            "" if token is None else tokenizer.decode([token], show_control=True)
            for token in (tokenizer.bos, tokenizer.eos)
        )
        self._renderer = _Renderer(tokenizer.template, bos, eos, tokenizer.control)

    def render(
        self, messages: Sequence[Any], tools: Sequence[Any], values: Mapping[str, Any]
    ) -> str:
        return self._in_worker(self._renderer.render, messages, tools, values)

    def render_chat(self, chat: Chat) -> str:
        return self._in_worker(self._renderer.render_chat, chat)

    def _in_worker(self, function: Callable[..., str], *arguments: Any) -> str:
        if not self._renderer.source:
            raise InputError("this model has no chat template; give it a plain prompt instead")
        try:
            return _WORKER.run(function, *arguments)
        except WorkFailed as error:
            raise InputError(f"the model's chat template failed: {error}") from None


@dataclass(frozen=True)
class _Renderer:
    """The part that runs in the worker."""

    source: str
    bos: str
    eos: str
    control: re.Pattern[str]

    def render_chat(self, chat: Chat) -> str:
        messages, tools = for_template(chat, dialect_of(self.source), self.source)
        return self.render(messages, tools, chat.template_values)

    def render(
        self, messages: Sequence[Any], tools: Sequence[Any], values: Mapping[str, Any]
    ) -> str:
        given = {"add_generation_prompt": True, **values, "messages": messages}
        safe = self._as_text(given | ({"tools": tools} if tools else {}))
        names = {"bos_token": self.bos, "eos_token": self.eos} | safe
        text = _compiled(self.source).render(names)
        if len(text) > MAX_CHARACTERS:
            raise SecurityError("it writes too much")
        return text

    def _as_text(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self._as_text, value))
        return mark_as_text(self.control, value) if isinstance(value, str) else value


@lru_cache(maxsize=4)
def _compiled(source: str) -> jinja2.Template:
    extensions = ["jinja2.ext.loopcontrols", _GenerationTag]
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = _to_json
    names = {
        "raise_exception": _refuse,
        "strftime_now": lambda pattern: datetime.now().strftime(pattern),
    }
    return sandbox.from_string(source, names)


class _Sandbox(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Kimi's template keeps a queue. All that a template is given is a copy."""
        return (
            type(obj) is list
            and attr in ("append", "pop")
            or super().is_safe_attribute(obj, attr, value)
        )


class _GenerationTag(Extension):
    """Marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    text = json.dumps(value, ensure_ascii=ensure_ascii, **options)
    return text.replace(json.dumps(TEXT_MARK)[1:-1], TEXT_MARK) if ensure_ascii else text
