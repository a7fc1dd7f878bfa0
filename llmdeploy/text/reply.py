"""Turns tokens into text as they come: whole characters, and nothing from a stop string on."""

from __future__ import annotations

import codecs
from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from llmdeploy.text.dialects import Call
from llmdeploy.text.reader import Reader, unsure_from
from llmdeploy.text.tokenizer import Tokenizer

Finish = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class Logprobs:
    """Natural logarithms of the model's own probabilities, before penalties and filters.

    A long answer holds many, so the likeliest tokens are kept in arrays, likeliest first.
    """

    logprob: float
    top_tokens: array[int]
    top_logprobs: array[float]

    @property
    def top(self) -> list[tuple[int, float]]:
        return list(zip(self.top_tokens, self.top_logprobs, strict=True))


@dataclass(frozen=True, slots=True)
class ReplyDelta:
    """What one token adds."""

    token: int
    text: str = ""
    reasoning: str = ""
    calls: Sequence[Call] = ()
    finish: Finish | None = None
    stop: str | None = None  # the stop string that ended it
    odds: Logprobs | None = None


@dataclass
class Reply:
    """Stop strings count in the answer only, not in reasoning or in a call."""

    tokenizer: Tokenizer
    reader: Reader
    max_tokens: int
    stops: Sequence[str] = ()
    ignore_eos: bool = False
    markers: Collection[int] = ()  # control tokens that the reader must see
    one_call: bool = False
    stop_token_ids: Collection[int] = ()
    include_stop: bool = False  # whether the text ends with the stop string
    show_control: bool = False

    def __post_init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held, self._count, self._called = "", 0, False

    def add(self, token: int, odds: Logprobs | None = None) -> ReplyDelta:
        self._count += 1
        ended = token in self.tokenizer.turn_ends and not self.ignore_eos
        ended = ended or token in self.stop_token_ids
        last = ended or self._count >= self.max_tokens
        shown = self.show_control or token in self.markers
        data = b"" if ended else self.tokenizer.token_bytes(token, shown)
        parts = self.reader.feed(self._decoder.decode(data, final=last), last)
        text, stops = self._held + parts.text, [stop for stop in self.stops if stop]
        self._called |= bool(parts.calls)
        finish: Finish | None = "length" if last else None
        if ended or self._called and self.one_call:
            finish = "tool_calls" if self._called else "stop"
        cut, stop = len(text) if finish or parts.calls else unsure_from(text, stops), None
        # The first to be complete, so that the result does not depend on where tokens end.
        if found := [(at + len(s), at, s) for s in stops if (at := text.find(s)) >= 0]:
            (end, start, stop), finish = min(found), "stop"
            cut = end if self.include_stop else start
        self._held = text[cut:]
        return ReplyDelta(
            token, text[:cut], parts.reasoning, tuple(parts.calls), finish, stop, odds
        )
