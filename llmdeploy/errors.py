"""Failures that a user can act on. The command line prints their text and exits with `status`."""

import difflib
from collections.abc import Iterable

from llmdeploy.credentials import redact_credentials


class LlmdeployError(Exception):
    """The base of llmdeploy's errors. Raised directly, it means that a valid job failed to run."""

    status = 1

    def __init__(self, message: str = "") -> None:
        # Messages quote what the user typed, which may be a URL with a password.
        super().__init__(redact_credentials(message))


class InputError(LlmdeployError, ValueError):
    """A recipe, profile, model file or request is wrong, or asks for what is not supported."""

    status = 2


class RecipeError(InputError):
    """A key of the recipe does not suit the model or the profile.

    `key` is its path, such as ("serving", "context"). The planner catches this error and adds the
    file and line where the key was written.
    """

    def __init__(self, key: tuple[str | int, ...], problem: str) -> None:
        super().__init__(problem)
        self.key = key


class MachineError(LlmdeployError):
    """The model does not fit, or this machine is not the one that the profile describes."""

    status = 3


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """Returns the end of an error message: the nearest valid spelling, or else all of them."""
    spellings = {name.lower(): name for name in valid}
    if nearest := difflib.get_close_matches(wrong.lower(), spellings, n=1):
        return f"did you mean '{spellings[nearest[0]]}'?"
    return f"expected one of: {', '.join(spellings.values())}"
