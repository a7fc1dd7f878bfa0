"""Handles llama-server's `samplers` field, which lists the samplers that act, in their order."""

from collections.abc import Sequence
from typing import Any

from llmdeploy.errors import InputError
from llmdeploy.spec.recipe import Sampling

# The samplers that exist here, in their fixed order, each with the settings that turn it off.
_OFF_SETTINGS: dict[str, dict[str, float]] = {
    "penalties": {"repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "temperature": {"temperature": 1},
}
# These may be listed, because the settings that would turn them on are refused.
_ALWAYS_OFF = ("dry", "top_n_sigma", "typ_p", "typical_p", "typical", "typ", "xtc", "tfs_z")
_ALIASES = {"temp": "temperature", "nucleus": "top_p"}
_NAME_BY_LETTER = {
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


def disable_unlisted_samplers(samplers: str | Sequence[str], sampling: Sampling) -> dict[str, Any]:
    """Returns the settings that turn off each sampler that is not listed.

    `samplers` is a list of names, or a string with a letter for each. Those that have an effect
    under `sampling` must be in the fixed order.
    """
    listed = []
    for entry in samplers:
        if isinstance(samplers, str):
            name = _NAME_BY_LETTER.get(entry, entry)
        else:
            name = entry.replace("-", "_")
        name = _ALIASES.get(name, name)
        if name in _OFF_SETTINGS:
            listed.append(name)
        elif name not in _ALWAYS_OFF:
            raise InputError(f"samplers: {entry!r:.40} is not supported")

    active = [name for name in listed if _has_effect(name, sampling)]
    if active != [name for name in _OFF_SETTINGS if name in active]:
        raise InputError(f"samplers: only the order {', '.join(_OFF_SETTINGS)} is supported")

    settings: dict[str, Any] = {}
    for name, off_settings in _OFF_SETTINGS.items():
        if name not in listed:
            settings |= off_settings
    return settings


def _has_effect(sampler: str, sampling: Sampling) -> bool:
    return any(getattr(sampling, key) != off for key, off in _OFF_SETTINGS[sampler].items())
