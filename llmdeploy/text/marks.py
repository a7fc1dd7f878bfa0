"""Keeps the spelling of a control token text, so that a message cannot end its own turn."""

from __future__ import annotations

import re

# Put inside a control token's spelling, it keeps that spelling text. Unicode reserves it for such
# private use, and the tokenizer removes it.
TEXT_MARK = "\ufdd0"


def mark_as_text(control: re.Pattern[str], text: str) -> str:
    return control.sub(lambda match: TEXT_MARK.join(match[0]), text)
