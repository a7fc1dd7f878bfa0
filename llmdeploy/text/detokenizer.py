"""The incremental detokenizer: it turns each sampled token into text, and decides when to stop."""

import codecs
from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from llmdeploy.text.output_parser import OutputParser, partial_match_start
from llmdeploy.text.tokenizer import Tokenizer
from llmdeploy.text.tool_call_formats import ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class Logprobs:
    """One token's log probabilities, from the model's logits before penalties and filters.

    A long answer holds many of these, so the likeliest tokens are kept in compact arrays.
    """

    logprob: float  # the sampled token's
    top_tokens: array[int]  # the likeliest first
    top_logprobs: array[float]

    @property
    def top(self) -> list[tuple[int, float]]:
        return list(zip(self.top_tokens, self.top_logprobs, strict=True))


@dataclass(frozen=True, slots=True)
class ReplyDelta:
    """What one token adds to a reply."""

    token: int
    text: str = ""
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    finish_reason: FinishReason | None = None  # set for the reply's last token
    stop_string: str | None = None  # set if a stop string ended the reply
    logprobs: Logprobs | None = None


@dataclass
class Detokenizer:
    """Detokenizes one sequence. It emits only whole characters, and never part of a stop string.

    Stop strings count only in the answer's text, not in reasoning or in a tool call.
    """

    tokenizer: Tokenizer
    parser: OutputParser
    max_tokens: int
    stops: Sequence[str] = ()
    ignore_eos: bool = False
    marker_ids: Collection[int] = ()  # the control tokens that the output parser must see
    stop_after_tool_call: bool = False
    stop_token_ids: Collection[int] = ()
    include_stop_string: bool = False  # whether the text keeps the stop string that ended it
    show_control: bool = False  # whether the text shows all control tokens

    def __post_init__(self) -> None:
        self.stops = [stop for stop in self.stops if stop]
        self._utf8_decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._partial_stop = ""  # text that is held back because a stop string may begin with it
        self._num_tokens = 0
        self._has_tool_calls = False

    def add(self, token: int, logprobs: Logprobs | None = None) -> ReplyDelta:
        """Takes the next sampled token."""
        self._num_tokens += 1
        is_eos = token in self.tokenizer.end_of_turn_ids and not self.ignore_eos
        is_stop_token = is_eos or token in self.stop_token_ids
        is_last = is_stop_token or self._num_tokens >= self.max_tokens

        is_visible = self.show_control or token in self.marker_ids
        data = b"" if is_stop_token else self.tokenizer.token_bytes(token, show_control=is_visible)
        parsed = self.parser.feed(self._utf8_decoder.decode(data, final=is_last), final=is_last)
        if parsed.tool_calls:
            self._has_tool_calls = True
        if self.stop_after_tool_call:  # Some formats complete a list of calls at once.
            del parsed.tool_calls[1:]

        finish_reason: FinishReason | None = None
        if is_stop_token or (self._has_tool_calls and self.stop_after_tool_call):
            finish_reason = "tool_calls" if self._has_tool_calls else "stop"
        elif is_last:
            finish_reason = "length"

        text = self._partial_stop + parsed.text
        stop_string = None
        if match := _first_stop_match(text, self.stops):
            stop_end, stop_start, stop_string = match
            finish_reason = "stop"
            num_emitted = stop_end if self.include_stop_string else stop_start
        elif finish_reason or parsed.tool_calls:
            num_emitted = len(text)
        else:
            num_emitted = partial_match_start(text, self.stops)
        self._partial_stop = text[num_emitted:]
        return ReplyDelta(
            token,
            text=text[:num_emitted],
            reasoning=parsed.reasoning,
            tool_calls=tuple(parsed.tool_calls),
            finish_reason=finish_reason,
            stop_string=stop_string,
            logprobs=logprobs,
        )


def _first_stop_match(text: str, stops: Sequence[str]) -> tuple[int, int, str] | None:
    """The end, the start and the text of the stop string that is complete first.

    Choosing by the end makes the result independent of where the tokens split the text.
    """
    matches = []
    for stop in stops:
        start = text.find(stop)
        if start >= 0:
            matches.append((start + len(stop), start, stop))
    return min(matches) if matches else None
