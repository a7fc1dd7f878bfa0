"""Keeps a password or token that is part of a URL out of messages and process lists."""

import json
import os
import re
import sys

_URL_CREDENTIALS = re.compile(
    # The scheme. Its two slashes become one if the URL has been treated as a file's path.
    r"\b((?:https?|ftps?|ssh):/{1,2})"
    # The login, as `user:TOKEN@` or `TOKEN@`.
    r"(?:[^\s/]*@"
    # Or `user:` and something that is not a port, which is a password with an unescaped slash.
    r"|[^\s/:@\[]+:(?!\d+\b)[^\s/]*/\S*)",
    re.IGNORECASE,
)
_ARGUMENTS_VARIABLE = "_LLMDEPLOY_ARGUMENTS"


def redact_credentials(text: str) -> str:
    """Returns the text with `***` in place of the login of each URL."""
    return _URL_CREDENTIALS.sub(r"\1***@", text)


def hide_from_process_list() -> None:
    """Starts this process again with a redacted command line, if the real one has a credential.

    Every user can read a process's command line, but only its owner can read its environment. So
    the real arguments travel in a variable, and the same call in the new process restores them.
    """
    real_arguments = os.environ.pop(_ARGUMENTS_VARIABLE, None)
    if real_arguments is not None:
        sys.argv[1:] = json.loads(real_arguments)
        return
    redacted_command = [redact_credentials(word) for word in sys.orig_argv]
    if redacted_command != sys.orig_argv:
        environment = os.environ | {_ARGUMENTS_VARIABLE: json.dumps(sys.argv[1:])}
        os.execve(sys.executable, [sys.executable, *redacted_command[1:]], environment)
