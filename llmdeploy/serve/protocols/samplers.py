"""llama-server's `samplers`: which of them act, and in what order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llmdeploy.errors import InputError
from llmdeploy.spec.recipe import Sampling

# In the order in which they act here, each with the settings that turn it off.
_BUILT: dict[str, dict[str, float]] = {
    "penalties": {"repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "temperature": {"temperature": 1},
}
_ALWAYS_OFF = ("dry", "top_n_sigma", "typ_p", "typical_p", "typical", "typ", "xtc", "tfs_z")
_OTHER_NAMES = {"temp": "temperature", "nucleus": "top_p"}
_LETTERS = {
    "e": "penalties",
    "d": "dry",
    "s": "top_n_sigma",
    "k": "top_k",
    "y": "typ_p",
    "p": "top_p",
    "m": "min_p",
    "x": "xtc",
    "t": "temperature",
}


def settings_for(samplers: str | Sequence[str], sampling: Sampling) -> dict[str, Any]:
    """Turns off those that are not listed. A string has a letter for each."""
    listed = []
    for given in samplers:
        name = _LETTERS.get(given, given) if isinstance(samplers, str) else given.replace("-", "_")
        name = _OTHER_NAMES.get(name, name)
        if name in _BUILT:
            listed.append(name)
        elif name not in _ALWAYS_OFF:
            raise InputError(f"samplers: {given!r:.40} is not supported")
    acting = [
        name
        for name in listed
        if any(getattr(sampling, key) != off for key, off in _BUILT[name].items())
    ]
    if acting != [name for name in _BUILT if name in acting]:
        raise InputError(f"samplers: only the order {', '.join(_BUILT)} is supported")
    return {key: off for name in _BUILT if name not in listed for key, off in _BUILT[name].items()}
