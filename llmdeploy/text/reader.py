"""Sorts a model's output into reasoning, answer and tool calls, however it is cut into chunks."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from llmdeploy.text.dialects import HARMONY, LLAMA, Call, Dialect, Schemas

# `open`: the model may yet start a thought. `thought`: the prompt has started one.
Start = Literal["open", "thought", "answer"]


@dataclass
class Parts:
    reasoning: str = ""
    text: str = ""
    calls: list[Call] = field(default_factory=list)


def unsure_from(text: str, markers: Iterable[str]) -> int:
    """Where the end of the text starts to look like the beginning of a marker."""
    starts = (
        i
        for marker in markers
        for i in range(max(0, len(text) - len(marker) + 1), len(text))
        if text[i] == marker[0] and marker.startswith(text[i:])
    )
    return min(starts, default=len(text))


class Reader:
    """Takes text as it is, for a raw prompt."""

    def __init__(self) -> None:
        self._unsure, self._parts = "", Parts()
        self._space, self._trimming = "", False
        self._state = "answer"

    def feed(self, text: str, final: bool = False) -> Parts:
        text, self._parts = self._unsure + text, Parts()
        while True:
            markers = self._markers()
            found = [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]
            at, marker = min(
                found, default=(len(text) if final else unsure_from(text, markers), "")
            )
            self._text(text[:at])
            if markers != self._markers():  # the text has ended a state in which others counted
                text = text[at:]
            elif marker:
                self._marker(marker)
                text = text[at + len(marker) :]
            else:
                break
        self._unsure = text[at:]
        if final:
            self._end()
        return self._parts

    @property
    def thinking(self) -> bool:
        return self._state == "thought"

    def _markers(self) -> tuple[str, ...]:
        return ()

    def _text(self, text: str) -> None:
        self._parts.text += text

    def _marker(self, marker: str) -> None: ...

    def _end(self) -> None: ...

    def _trimmed(self, text: str) -> str:
        """White space next to a marker is layout. So what ends `text` waits for what follows."""
        text = text.lstrip() if self._trimming else self._space + text
        self._trimming &= not text
        kept = text.rstrip()
        self._space = text[len(kept) :]
        return kept

    def _boundary(self) -> None:
        self._space, self._trimming = "", True


class _Tagged(Reader):
    """An optional thought, then an answer with calls between markers."""

    def __init__(self, dialect: Dialect, tools: Schemas, start: Start) -> None:
        super().__init__()
        self._dialect, self._tools, self._call = dialect, tools, ""
        self._state = start
        self._trimming, self._answered = start == "thought", False

    def _markers(self) -> tuple[str, ...]:
        dialect = self._dialect
        calls = (dialect.call[0], *dialect.section) if self._tools else ()
        markers = {
            "open": (dialect.thought[0], *calls),
            "thought": (dialect.thought[1],),
            "answer": calls,
            "call": (dialect.call[1],),
        }
        return tuple(filter(None, markers[self._state]))

    def _text(self, text: str) -> None:
        if self._state == "thought":
            self._parts.reasoning += self._trimmed(text)
        elif self._state == "call":
            self._call += text
        elif (
            not self._answered
            and self._tools
            and self._dialect is LLAMA
            and text.lstrip()[:1] == "{"
        ):
            self._state, self._call = "call", text.lstrip()
        elif self._state == "answer" and not self._tools and self._answered:
            self._parts.text, self._space = self._parts.text + self._space + text, ""
        elif text := self._trimmed(text):
            self._parts.text += text
            self._state, self._answered = "answer", True

    def _marker(self, marker: str) -> None:
        dialect = self._dialect
        if self._state == "call":
            if not self._took_call():
                self._call += marker  # it may stand inside a string
        elif marker == dialect.call[0]:
            self._state, self._call = "call", ""
        else:
            self._state = "thought" if marker == dialect.thought[0] else "answer"
            self._boundary()

    def _took_call(self) -> bool:
        call = self._dialect.parse(self._call, self._tools)
        if call and (self._dialect is not LLAMA or call.name in self._tools):
            self._parts.calls.append(call)
            self._state = "answer"
            self._boundary()
        return self._state != "call"

    def _end(self) -> None:
        if self._state == "call" and not self._took_call():
            self._parts.text += self._space + self._dialect.call[0] + self._call
        elif self._state != "thought":
            self._parts.text += self._space


class _Harmony(Reader):
    """Messages, each with a header that names its channel and its recipient."""

    def __init__(self, tools: Schemas, start: Start) -> None:
        super().__init__()
        self._tools, self._held = tools, ""
        self._state = "answer" if start == "answer" else "header"

    def _markers(self) -> tuple[str, ...]:
        return ("<|message|>",) if self._state == "header" else ("<|end|>",)

    def _text(self, text: str) -> None:
        if self._state == "thought":
            self._parts.reasoning += text
        elif self._state == "answer":
            self._parts.text += text
        else:
            self._held += text

    def _marker(self, marker: str) -> None:
        if self._state == "call" and not HARMONY.parse(self._held, self._tools):
            self._held += marker  # it may stand inside a string
        elif self._state != "header":
            self._end()
            self._state, self._held = "header", ""
        elif self._tools and "to=functions." in self._held:
            self._state, self._held = "call", self._held + marker
        else:
            self._state = "thought" if re.search(r"analysis|to=", self._held) else "answer"

    def _end(self) -> None:
        if self._state == "header" and "<|" not in self._held:  # it never wrote a header
            self._parts.text += self._held
        elif self._state == "call":
            call = HARMONY.parse(self._held, self._tools)
            self._parts.calls += [call] if call else []
            self._parts.text += "" if call else self._held.partition("<|message|>")[2]


def reader_for(dialect: Dialect, tools: Schemas, start: Start) -> Reader:
    return _Harmony(tools, start) if dialect is HARMONY else _Tagged(dialect, tools, start)
