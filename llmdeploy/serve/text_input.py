"""Reads piped text or a file, whether it was saved as UTF-8 or as UTF-16."""

import io
import json
from typing import IO, TextIO, cast

_SNIFFED_BYTES = 4


def decode_input(file: IO[bytes]) -> TextIO:
    """Invalid bytes become lone surrogates, so that the caller can refuse only that part."""
    buffered = cast(io.BufferedReader, file)
    encoding = json.detect_encoding(buffered.peek(_SNIFFED_BYTES)[:_SNIFFED_BYTES])
    return io.TextIOWrapper(buffered, encoding, errors="surrogateescape")
