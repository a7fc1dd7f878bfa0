"""Checks that `api_key_env` holds names of environment variables, and not the API key itself.

The value may be a secret, so no message here may repeat it.
"""

import os
import re
from typing import Any

_KNOWN_TOKEN_PREFIX = re.compile(r"(hf|sk|pk|rk|gsk|xai|r8|gh[pousr]|github_pat|npm|api_org)_")
# These match one word between a name's underscores. Random text mixes letters and digits more.
_UPPER_CASE_WORD = re.compile(r"[A-Z]{0,24}|[A-Z]{0,12}\d{1,5}[A-Z]{0,4}\d?")
_MIXED_CASE_WORD = re.compile(r"[A-Z]{0,12}|[a-z]{0,16}\d{0,2}|[a-z]{0,12}([A-Z][a-z]{2,12}){1,4}")
_NOT_A_NAME = "expected the name of a variable, such as LLMDEPLOY_API_KEY, never the key itself"


def parse_variable_names(value: Any) -> str | tuple[str, ...] | None:
    """Accepts one name or a list of names. It checks only that they are identifiers."""
    if value in (None, "", [], ()):
        return None
    names = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(name, str) and name.isidentifier() for name in names):
        raise ValueError(_NOT_A_NAME)
    return value if isinstance(value, str) else tuple(names)


def refuse_secrets(names: tuple[str, ...]) -> None:
    """Refuses a name that is not set in this environment and looks like an API key.

    The syntax alone does not tell, since many keys are valid identifiers.
    """
    if not all(name in os.environ or _looks_like_a_name(name) for name in names):
        raise ValueError(f"{_NOT_A_NAME}; this looks like a key, and no such variable is set")


def _looks_like_a_name(name: str) -> bool:
    words = name.split("_")
    if name.isupper():
        return all(_UPPER_CASE_WORD.fullmatch(word) for word in words)
    # A variable's value ends up here when the shell expands `--set serving.api_key_env=$KEY`.
    if _KNOWN_TOKEN_PREFIX.match(name) or name in os.environ.values():
        return False
    could_be_a_password = len(words) == 1 and not re.search("key|token", name, re.IGNORECASE)
    return not could_be_a_password and all(_MIXED_CASE_WORD.fullmatch(word) for word in words)
