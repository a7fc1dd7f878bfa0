"""Piped text, whether it was saved as UTF-8 or UTF-16."""

from __future__ import annotations

import io
import json
import sys
from typing import TextIO, cast


def text_input() -> TextIO:
    """Bytes that are not valid become surrogates, so that the caller can refuse just that part."""
    raw = cast(io.BufferedReader, sys.stdin.buffer)
    return io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), "surrogateescape")
