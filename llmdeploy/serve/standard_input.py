"""Piped text or a file, whether it was saved as UTF-8 or UTF-16."""

from __future__ import annotations

import io
import json
import sys
from typing import IO, TextIO, cast


def text_input(file: IO[bytes] | None = None) -> TextIO:
    """Bytes that are not valid become surrogates, so that the caller can refuse just that part."""
    raw = cast(io.BufferedReader, file or sys.stdin.buffer)
    return io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), "surrogateescape")
