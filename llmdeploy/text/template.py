"""Renders a model's chat template. It comes with the model, so it is not trusted."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

from llmdeploy.errors import InputError
from llmdeploy.text.tokenizer import TEXT_MARK, Tokenizer

MAX_SECONDS = 5.0
MAX_CHARACTERS = 1 << 25


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Kimi's template keeps a queue. All that a template is given is a copy."""
        return (
            type(obj) is list
            and attr in ("append", "pop")
            or super().is_safe_attribute(obj, attr, value)
        )

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(x) if isinstance(x, Sequence) else abs(x) for x in (left, right)]
        if max(sizes) > 64 if operator == "**" else sizes[0] * sizes[1] > MAX_CHARACTERS:
            raise SecurityError("it builds too large a value")
        return super().call_binop(context, operator, left, right)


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


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._source, self._tokenizer = tokenizer.template, tokenizer

    @cached_property
    def _template(self) -> jinja2.Template:
        extensions = ["jinja2.ext.loopcontrols", _GenerationTag]
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        sandbox.filters["tojson"] = _to_json
        spellings: dict[int | None, str] = dict(enumerate(self._tokenizer.spellings))
        names = {
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
            "bos_token": spellings.get(self._tokenizer.bos, ""),
            "eos_token": spellings.get(self._tokenizer.eos, ""),
        }
        return sandbox.from_string(self._source, names)

    def render(
        self, messages: Sequence[Any], tools: Sequence[Any], values: Mapping[str, Any]
    ) -> str:
        """The prompt for the assistant's next turn, for `Tokenizer.encode_prompt`."""
        if not self._source:
            raise InputError("this model has no chat template; give it a plain prompt instead")
        given = {"add_generation_prompt": True, **values, "messages": messages}
        safe = self._as_text(given | ({"tools": tools} if tools else {}))
        pieces, size = [], 0
        try:
            template = self._template
            with _deadline(MAX_SECONDS):
                for piece in template.generate(safe):
                    pieces.append(piece)
                    if (size := size + len(piece)) > MAX_CHARACTERS:
                        raise SecurityError("it writes too much")
        except Exception as error:
            raise InputError(f"the model's chat template failed: {error}") from None
        return "".join(pieces)

    def _as_text(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self._as_text, value))
        return self._tokenizer.as_text(value) if isinstance(value, str) else value


@contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    end, previous = time.monotonic() + seconds, sys.gettrace()

    def check(frame: Any, event: str, argument: Any) -> Any:
        if time.monotonic() > end:
            raise SecurityError(f"it ran for more than {seconds:g} s")
        return check

    sys.settrace(check)
    try:
        yield
    finally:
        sys.settrace(previous)
