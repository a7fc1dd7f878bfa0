"""Keeps a password or token in an address out of messages and process lists."""

from __future__ import annotations

import json
import os
import re
import sys

# After the scheme, whose two slashes become one in a path: `me:TOKEN@` or `TOKEN@`. Or else `me:`
# and what cannot be a port, which is a password with an unescaped slash.
_CREDENTIALS = re.compile(
    r"\b((?:https?|ftps?|ssh):/{1,2})(?:[^\s/]*@|[^\s/:@\[]+:(?!\d+\b)[^\s/]*/\S*)", re.IGNORECASE
)
_ARGUMENTS = "_LLMDEPLOY_ARGUMENTS"


def redacted(text: str) -> str:
    return _CREDENTIALS.sub(r"\1***@", text)


def hide_from_process_list() -> None:
    """Every user can read a command line, but only its owner a process's environment.

    So a command with a credential starts again, with its real arguments in the environment.
    """
    if (arguments := os.environ.pop(_ARGUMENTS, None)) is not None:
        sys.argv[1:] = json.loads(arguments)
    elif (shown := [redacted(word) for word in sys.orig_argv]) != sys.orig_argv:
        environment = os.environ | {_ARGUMENTS: json.dumps(sys.argv[1:])}
        os.execve(sys.executable, [sys.executable, *shown[1:]], environment)
