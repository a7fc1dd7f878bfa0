"""Tells the name of an environment variable from a secret that was typed in its place.

No message here may repeat the value.
"""

from __future__ import annotations

import os
import re
from typing import Any

_TOKEN_PREFIX = re.compile(r"(hf|sk|pk|rk|gsk|xai|r8|gh[pousr]|github_pat|npm|api_org)_")
_UPPER_CASE_WORD = re.compile(r"[A-Z]{0,24}|[A-Z]{0,12}\d{1,5}[A-Z]{0,4}\d?")
_OTHER_WORD = re.compile(r"[A-Z]{0,12}|[a-z]{0,16}\d{0,2}|[a-z]{0,12}([A-Z][a-z]{2,12}){1,4}")
_NOT_A_NAME = "expected the name of a variable, such as LLMDEPLOY_API_KEY, never the key itself"


def variable_names(value: Any) -> str | tuple[str, ...] | None:
    """One name or a list of them. Only the syntax is checked."""
    if value in (None, "", [], ()):
        return None
    names = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(name, str) and name.isidentifier() for name in names):
        raise ValueError(_NOT_A_NAME)
    return value if isinstance(value, str) else tuple(names)


def refuse_secrets(names: tuple[str, ...]) -> None:
    """Many keys are valid identifiers. A variable that is not set here must read like a name."""
    if not all(name in os.environ or _reads_like_a_name(name) for name in names):
        raise ValueError(f"{_NOT_A_NAME}; this looks like a key, and no such variable is set")


def _reads_like_a_name(name: str) -> bool:
    words = name.split("_")
    if name.isupper():
        return all(_UPPER_CASE_WORD.fullmatch(word) for word in words)
    if _TOKEN_PREFIX.match(name) or name in os.environ.values():  # as from api_key_env=$KEY
        return False
    could_be_a_password = len(words) == 1 and not re.search("key|token", name, re.IGNORECASE)
    return not could_be_a_password and all(_OTHER_WORD.fullmatch(word) for word in words)
