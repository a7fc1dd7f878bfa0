"""Splits a model's streamed output into reasoning, the answer's text and tool calls.

The result is the same however the output is cut into chunks.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from llmdeploy.text.tool_call_families import HARMONY, LLAMA
from llmdeploy.text.tool_call_formats import ToolCall, ToolCallFormat, ToolSchemas

# Where the prompt leaves the model. "undecided": it may still begin to reason. "reasoning": the
# prompt has opened the reasoning already. "answer": no reasoning will come.
OutputStart = Literal["undecided", "reasoning", "answer"]
_State = OutputStart | Literal["tool_call", "header"]


@dataclass
class ParsedOutput:
    """What one chunk of output adds."""

    reasoning: str = ""
    text: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


def partial_match_start(text: str, markers: Iterable[str]) -> int:
    """The first index from which `text` could still grow into a marker, or else its length."""
    starts = (
        i
        for marker in markers
        for i in range(max(0, len(text) - len(marker) + 1), len(text))
        if text[i] == marker[0] and marker.startswith(text[i:])
    )
    return min(starts, default=len(text))


class OutputParser:
    """A state machine over the text. This base class passes all text on, as a raw prompt needs.

    A subclass says which markers count in each state, and handles them and the text between them.
    """

    def __init__(self) -> None:
        self._state: _State = "answer"
        self._partial_marker = ""  # text that is held back because a marker may begin with it
        self._output = ParsedOutput()

    def feed(self, text: str, final: bool = False) -> ParsedOutput:
        """Parses the next chunk. With `final`, nothing is held back any more."""
        text = self._partial_marker + text
        self._output = ParsedOutput()
        while True:
            markers = self._active_markers()
            matches = [(text.find(marker), marker) for marker in markers if marker in text]
            if matches:
                position, marker = min(matches)
            else:
                position = len(text) if final else partial_match_start(text, markers)
                marker = ""
            self._on_text(text[:position])
            if markers != self._active_markers():  # The text changed the state, so search again.
                text = text[position:]
            elif marker:
                self._on_marker(marker)
                text = text[position + len(marker) :]
            else:
                break
        self._partial_marker = text[position:]
        if final:
            self._on_end()
        return self._output

    @property
    def is_reasoning(self) -> bool:
        """Whether the model is in the middle of its reasoning."""
        return self._state == "reasoning"

    def _active_markers(self) -> tuple[str, ...]:
        return ()

    def _on_text(self, text: str) -> None:
        self._output.text += text

    def _on_marker(self, marker: str) -> None: ...

    def _on_end(self) -> None: ...


class _TaggedParser(OutputParser):
    """Parses optional reasoning, followed by an answer with tool calls between markers."""

    def __init__(
        self,
        call_format: ToolCallFormat,
        tools: ToolSchemas,
        start: OutputStart,
        is_continued: bool,
    ) -> None:
        super().__init__()
        self._format = call_format
        self._tools = tools
        self._state = start
        self._call_text = ""
        self._answer_started = False
        self._trailing_space = ""  # It is held back until it is clear that no marker follows.
        self._skip_leading_space = start == "reasoning" or (
            call_format.answer_starts_with_space and not is_continued
        )
        self._answer_tags: tuple[str, ...] = ()  # They count only after reasoning.

        call_markers = []
        if tools:
            call_markers = [
                call_format.call_start,
                call_format.section_start,
                call_format.section_end,
            ]
        markers_by_state = {
            "undecided": [call_format.reasoning_start, *call_markers],
            "reasoning": [call_format.reasoning_end],
            "answer": call_markers,
            "tool_call": [call_format.call_end or call_format.call_start],
        }
        self._markers_by_state = {
            state: tuple(marker for marker in markers if marker)
            for state, markers in markers_by_state.items()
        }

    def _active_markers(self) -> tuple[str, ...]:
        markers = self._markers_by_state[self._state]
        return markers + self._answer_tags if self._state == "answer" else markers

    def _on_text(self, text: str) -> None:
        if self._state == "reasoning":
            self._output.reasoning += self._strip_layout(text)
        elif self._state == "tool_call":
            self._call_text += text
        elif self._format is LLAMA and self._may_start_unmarked_call(text):
            self._state = "tool_call"
            self._call_text = text.lstrip()
        elif self._state == "answer" and self._answer_started and not self._active_markers():
            # No marker can follow, so white space need not wait.
            self._output.text += self._trailing_space + text
            self._trailing_space = ""
        elif text := self._strip_layout(text):
            self._output.text += text
            self._state = "answer"
            self._answer_started = True

    def _may_start_unmarked_call(self, text: str) -> bool:
        return bool(self._tools) and not self._answer_started and text.lstrip().startswith("{")

    def _on_marker(self, marker: str) -> None:
        if self._state == "tool_call":
            if not self._try_finish_call():
                self._call_text += marker  # The marker may be part of a string argument.
            elif marker == self._format.call_start:  # It ended one call, and starts the next.
                self._on_marker(marker)
        elif marker == self._format.call_start:
            self._state = "tool_call"
            self._call_text = ""
        elif marker == self._format.reasoning_start:
            self._begin("reasoning")
        else:
            if self._state == "reasoning":
                self._answer_tags = self._format.answer_tags
            self._begin("answer")

    def _on_end(self) -> None:
        if self._state == "tool_call" and not self._try_finish_call():
            # What only looked like a call is part of the answer.
            self._output.text += self._trailing_space + self._format.call_start + self._call_text
        elif self._state != "reasoning":
            self._output.text += self._trailing_space

    def _try_finish_call(self) -> bool:
        """Emits the collected text as tool calls, if these are complete."""
        calls = self._format.parse(self._call_text, self._tools)
        if not calls or (self._format is LLAMA and calls[0].name not in self._tools):
            return False
        self._output.tool_calls += calls
        self._begin("answer")
        return True

    def _begin(self, state: _State) -> None:
        """Enters a state at a marker, and drops the white space on both sides of the marker."""
        self._state = state
        self._trailing_space = ""
        self._skip_leading_space = True

    def _strip_layout(self, text: str) -> str:
        """Returns the part of `text` that cannot turn out to be white space next to a marker."""
        text = text.lstrip() if self._skip_leading_space else self._trailing_space + text
        if text:
            self._skip_leading_space = False
        stripped = text.rstrip()
        self._trailing_space = text[len(stripped) :]
        return stripped


class _HarmonyParser(OutputParser):
    """Parses gpt-oss's messages, each with a header that names its channel and its recipient."""

    def __init__(self, tools: ToolSchemas, start: OutputStart) -> None:
        super().__init__()
        self._tools = tools
        self._state = "answer" if start == "answer" else "header"
        self._message = ""  # the current message's header, and for a tool call its body too

    def _active_markers(self) -> tuple[str, ...]:
        return ("<|message|>",) if self._state == "header" else ("<|end|>",)

    def _on_text(self, text: str) -> None:
        if self._state == "reasoning":
            self._output.reasoning += text
        elif self._state == "answer":
            self._output.text += text
        else:
            self._message += text

    def _on_marker(self, marker: str) -> None:
        if self._state == "tool_call" and not HARMONY.parse(self._message, self._tools):
            self._message += marker  # The marker may be part of a string argument.
        elif self._state != "header":
            self._on_end()
            self._state = "header"
            self._message = ""
        elif self._tools and "to=functions." in self._message:
            self._state = "tool_call"
            self._message += marker
        else:
            self._state = "reasoning" if re.search(r"analysis|to=", self._message) else "answer"

    def _on_end(self) -> None:
        if self._state == "header" and "<|" not in self._message:  # The model wrote no header.
            self._output.text += self._message
        elif self._state == "tool_call":
            if calls := HARMONY.parse(self._message, self._tools):
                self._output.tool_calls += calls
            else:
                self._output.text += self._message.partition("<|message|>")[2]


def make_output_parser(
    call_format: ToolCallFormat, tools: ToolSchemas, start: OutputStart, is_continued: bool = False
) -> OutputParser:
    """`is_continued` says that the prompt ends in the middle of the answer."""
    if call_format is HARMONY:
        return _HarmonyParser(tools, start)
    return _TaggedParser(call_format, tools, start, is_continued)
