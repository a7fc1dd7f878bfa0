"""Turns tokens into text as they come: whole characters, and nothing from a stop string on."""

from __future__ import annotations

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from llmdeploy.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Piece:
    text: str
    tokens: int  # generated so far
    finish: Literal["stop", "length"] | None = None


class Reply:
    def __init__(
        self, tokenizer: Tokenizer, max_tokens: int, stops: Sequence[str], ignore_eos: bool
    ) -> None:
        self._tokenizer, self._max_tokens = tokenizer, max_tokens
        self._stops = [stop for stop in stops if stop]
        self._ends = set() if ignore_eos else tokenizer.turn_ends
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held, self._count = "", 0

    def add(self, token: int) -> Piece:
        self._count += 1
        ended = token in self._ends
        last = ended or self._count >= self._max_tokens
        data = b"" if ended else self._tokenizer.token_bytes(token)
        text = self._held + self._decoder.decode(data, final=last)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            return Piece(text[: min(found)], self._count, "stop")
        if last:
            return Piece(text, self._count, "stop" if ended else "length")
        unsure = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops))
        cut = next(unsure, len(text))
        self._held = text[cut:]
        return Piece(text[:cut], self._count)
