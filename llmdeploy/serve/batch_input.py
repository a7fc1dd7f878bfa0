"""Reads the lines of a batch's input, from a file or a pipe."""

import hashlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from llmdeploy.errors import InputError
from llmdeploy.serve.json_body import MAX_BODY_BYTES, parse_json
from llmdeploy.serve.text_input import decode_input
from llmdeploy.text.json_values import Json

_DIGEST_CHARACTERS = 12
_BYTE_ORDER_MARK = "\ufeff"


def short_digest(text: str) -> str:
    """A hash of the text that is short enough to be part of a result's id."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:_DIGEST_CHARACTERS]


@dataclass(frozen=True)
class InputLine:
    number: int  # It counts from 1, and blank lines count too.
    text: str
    too_long: bool = False  # If so, `text` is only the start of the line.

    @property
    def digest(self) -> str:
        return short_digest(self.text)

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


def read_input_lines(source: Path | None) -> tuple[Iterator[InputLine], int | None]:
    """Returns the lines that are not blank, and their count unless they come from a pipe."""
    file = _open_source(source)
    num_lines = None
    if file.seekable():
        start = file.tell()
        num_lines = sum(1 for _ in _read_lines(file))
        file.seek(start)
    return _read_lines_and_close(file), num_lines


def _open_source(source: Path | None) -> TextIO:
    try:
        if source is not None and str(source) != "-":
            return decode_input(source.open("rb"))
        if sys.stdin.isatty():
            raise InputError("batch mode reads JSON Lines: give --input FILE, or pipe them in")
        return decode_input(sys.stdin.buffer)
    except OSError as error:
        raise InputError(f"cannot open {source}: {error.strerror}") from None


def _read_lines_and_close(file: TextIO) -> Iterator[InputLine]:
    """The reading thread closes the file. Another thread would wait for a pipe's pending read."""
    with file:
        yield from _read_lines(file)


def _read_lines(file: TextIO) -> Iterator[InputLine]:
    number = 0
    while line := file.readline(MAX_BODY_BYTES + 1):
        number += 1
        too_long = len(line.removesuffix("\n")) > MAX_BODY_BYTES
        if too_long:
            skipped = line
            while skipped and not skipped.endswith("\n"):
                skipped = file.readline(MAX_BODY_BYTES)
        # Files that were joined with `cat` keep each one's byte order mark.
        if text := line.lstrip(_BYTE_ORDER_MARK).strip():
            yield InputLine(number, text, too_long=too_long)
