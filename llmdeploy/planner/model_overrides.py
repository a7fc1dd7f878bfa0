"""Writes a recipe's `model.rope` and `model.pooling` over the file's own settings.

A saved plan holds the settings that its model was read from, and so these too.
"""

from dataclasses import replace
from typing import Any

from llmdeploy.arch.rope import LONG_ROPE_DIVISORS
from llmdeploy.arch.settings import POOLING_TYPES
from llmdeploy.checkpoint.header import Header
from llmdeploy.errors import RecipeError
from llmdeploy.spec.recipe import Model, RopeScaling


def with_overrides(header: Header, model: Model) -> Header:
    prefix = f"{header.architecture}."
    settings = _rope_settings(header, model.rope) if model.rope else {}
    if model.pooling:
        settings["pooling_type"] = POOLING_TYPES[model.pooling]
    metadata = header.metadata | {prefix + key: value for key, value in settings.items()}
    return replace(header, metadata={k: v for k, v in metadata.items() if v is not None})


def _rope_settings(header: Header, rope: RopeScaling) -> dict[str, Any]:
    """None removes a setting."""

    def stored(key: str) -> Any:
        return header.metadata.get(f"{header.architecture}.{key}")

    settings: dict[str, Any] = {"rope.freq_base": rope.base} if rope.base else {}
    if not (rope.scaling or rope.factor or rope.original_context):
        return settings
    if LONG_ROPE_DIVISORS in header.tensors:
        raise RecipeError(("model", "rope"), "the model has LongRoPE, whose factors are fixed")
    scaling = rope.scaling or ("yarn" if stored("rope.scaling.type") == "yarn" else "linear")
    original_context = (
        rope.original_context
        or stored("rope.scaling.original_context_length")
        or stored("context_length")
    )
    factor = rope.factor or stored("rope.scaling.factor") or 1.0
    if scaling == "none":
        factor = 1.0
    if scaling != "yarn":  # the file's YaRN settings would be refused as unread
        for name in ("beta_fast", "beta_slow", "truncate", "ext_factor", "attn_factor"):
            settings[f"rope.scaling.yarn_{name}"] = None
    if isinstance(original_context, int) and isinstance(factor, int | float):
        settings["context_length"] = round(original_context * factor)
    return settings | {
        "rope.scaling.type": scaling,
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": original_context,
    }
