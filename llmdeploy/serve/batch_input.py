"""The lines of a batch's input."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from llmdeploy.errors import InputError
from llmdeploy.serve.bodies import MAX_BODY_BYTES, parse_json
from llmdeploy.serve.standard_input import text_input
from llmdeploy.text.dialects import Json


@dataclass(frozen=True)
class Line:
    number: int
    text: str
    too_long: bool = False  # then `text` is only its start

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode(errors="replace")).hexdigest()[:12]

    def parse(self) -> Json:
        if self.too_long:
            raise InputError(f"the line is longer than {MAX_BODY_BYTES >> 20} MiB")
        try:
            self.text.encode()
        except UnicodeEncodeError:
            raise InputError("not UTF-8 text") from None
        if self.text.startswith("["):
            raise InputError("expected one request a line; `jq -c '.[]'` makes that of an array")
        return parse_json(self.text)


def read_lines(source: Path | None) -> tuple[Iterator[Line], int | None]:
    """The lines that are not blank, and their count unless they come from a pipe."""
    from_stdin = source is None or str(source) == "-"
    if from_stdin and sys.stdin.isatty():
        raise InputError("batch mode reads JSON Lines: give --input FILE, or pipe them in")
    try:
        text = text_input(source.open("rb") if source and not from_stdin else None)
    except OSError as error:
        raise InputError(f"cannot open {source}: {error.strerror}") from None
    total = None
    if text.seekable():
        start = text.tell()
        total = sum(1 for _ in _lines(text))
        text.seek(start)
    return _lines_then_close(text), total


def _lines_then_close(text: TextIO) -> Iterator[Line]:
    """Only the reader closes it: closing a pipe from another thread would wait for its read."""
    with text:
        yield from _lines(text)


def _lines(text: TextIO) -> Iterator[Line]:
    number = 0
    while line := text.readline(MAX_BODY_BYTES + 1):
        number += 1
        too_long = len(line.removesuffix("\n")) > MAX_BODY_BYTES
        rest = line
        while too_long and rest and not rest.endswith("\n"):
            rest = text.readline(MAX_BODY_BYTES)
        # Files joined with `cat` keep each one's byte order mark.
        if stripped := line.lstrip("\ufeff").strip():
            yield Line(number, stripped, too_long)
