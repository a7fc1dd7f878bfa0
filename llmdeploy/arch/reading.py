"""Reads an architecture's settings from a header, and refuses one that nothing has read."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from llmdeploy.arch.config import Experts, Rope
from llmdeploy.checkpoint.header import Header
from llmdeploy.errors import InputError
from pallas_kernels.heads import Heads

MAX_LAYERS, MAX_HEAD_SIZE = 1024, 1024
# Settings that no supported architecture's result depends on, or that repeat what shapes say.
_INFORMATIVE = {
    "vocab_size",
    "feed_forward_length",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "rope.scaling.finetuned",
    "rope.dimension_sections",  # text has the same position on every axis
    "rope.scaling.original_context_length",
}


class Reading:
    def __init__(self, header: Header) -> None:
        self.header, prefix = header, f"{header.architecture}."
        own = (key for key in header.metadata if key.startswith(prefix))
        self._settings = {key.removeprefix(prefix): header.metadata[key] for key in own}
        self._unread = set(self._settings) - _INFORMATIVE
        self.width, self.stored_layers = self.count("embedding_length"), self.count("block_count")
        self.layers = self.stored_layers - self.count("nextn_predict_layers", 0)
        if self.layers < 1 or self.stored_layers > MAX_LAYERS:
            raise self.refusal(f"it has {self.layers} layers, and the limit is {MAX_LAYERS}")

    def refusal(self, reason: str) -> InputError:
        header = self.header
        return InputError(f"{header.name}: cannot run this {header.architecture} model: {reason}")

    def finish(self) -> None:
        self.require("attention.causal", True)
        # These lie outside the architecture's own settings, and change what the weights mean.
        if any(key.startswith("prism.hadamard.") for key in self.header.metadata):
            raise self.refusal("Hadamard-rotated weights (prism.hadamard) are not supported")
        for key in sorted(self._unread):
            if not isinstance(value := self._settings[key], int | float) or value != 0:
                raise self.refusal(f"the setting {key} is not supported")

    def _setting(self, key: str, default: object) -> object:
        self._unread.discard(key)
        if (value := self._settings.get(key, default)) is None:
            raise self.refusal(f"the setting {key} is missing")
        return value

    def count(self, key: str, default: int | None = None, layer: int | None = None) -> int:
        """With `layer`, the file may give a value for each layer."""
        value = self._setting(key, default)
        if layer is not None and isinstance(value, np.ndarray) and layer < len(value):
            value = value[layer].item()
        if type(value) is not int or not (0 < value < 2**31 or value == default):
            raise self.refusal(f"{key} must be a positive whole number, not {value!r:.60}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._setting(key, default)
        if not isinstance(value, int | float) or not (0 < value < math.inf or value == default):
            raise self.refusal(f"{key} must be a positive number, not {value!r:.60}")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self._setting(key, default), bool):
            raise self.refusal(f"{key} must be true or false, not {value!r:.60}")
        return value

    def all_but_every(self, key: str, period: int) -> list[bool]:
        """A flag for each layer: the file's list, or true but for the last layer of each period."""
        flags = self._setting(key, period)
        if isinstance(flags, np.ndarray) and len(flags) >= self.layers:
            return flags[: self.layers].astype(bool).tolist()
        period = self.count(key, period)
        return [(i + 1) % period != 0 for i in range(self.layers)]

    def require(self, key: str, supported: object) -> None:
        if not np.array_equal(value := self._setting(key, supported), supported):  # type: ignore[arg-type]
            raise self.refusal(f"{key} is {value!r:.60}, and only {supported} is supported")

    def heads(self, layer: int, *, interleaved_rope: bool = False, suffix: str = "") -> Heads:
        queries = self.count("attention.head_count", layer=layer)
        keys = self.count("attention.head_count_kv", queries, layer)
        size = self.count(f"attention.key_length{suffix}", self.width // queries)
        self.require(f"attention.value_length{suffix}", size)
        rotary = self.count(f"rope.dimension_count{suffix}", size)
        if queries % keys or rotary % 2 or not 0 < rotary <= size <= MAX_HEAD_SIZE:
            raise self.refusal(f"{queries} query and {keys} key heads that turn {rotary} of {size}")
        return Heads(queries, keys, size, size**-0.5, rotary, interleaved_rope)

    def rope(self) -> Rope:
        kind = str(self._setting("rope.scaling.type", "linear"))
        stretch = self.number("rope.scaling.factor", 0) or self.number("rope.scale_linear", 0) or 1
        rope = Rope(
            self.number("rope.freq_base", 1e4),
            stretch,
            magnitude=self.number("rope.scaling.attn_factor", 1),
        )
        if kind == "yarn" and rope.base > 1:
            self.require("rope.scaling.yarn_ext_factor", 1)
            self.require("rope.scaling.yarn_attn_factor", 1)
            return replace(
                rope,
                yarn_context=self.count(
                    "rope.scaling.original_context_length", self.count("context_length")
                ),
                fast_turns=self.number("rope.scaling.yarn_beta_fast", 32),
                slow_turns=self.number("rope.scaling.yarn_beta_slow", 1),
                whole_bounds=self.flag("rope.scaling.yarn_truncate", True),
                magnitude=rope.magnitude * (1 + 0.1 * math.log(stretch)),
            )
        if kind not in ("none", "linear"):
            raise self.refusal(f"RoPE scaling of type {kind!r:.60} is not supported")
        return rope if kind == "linear" else replace(rope, stretch=1.0)

    def sections(self) -> tuple[int, ...]:
        value = self._setting("rope.dimension_sections", np.zeros(0, int))
        if (
            not isinstance(value, np.ndarray)
            or value.dtype.kind not in "iu"
            or len(value) not in (0, 3, 4)
        ):
            raise self.refusal("rope.dimension_sections must be three or four whole numbers")
        return tuple(value[:3].tolist())

    def hidden(self, layer: int) -> int:
        return self.count("feed_forward_length", layer=layer)

    def experts(self, layer: int) -> Experts:
        count, used = self.count("expert_count"), self.count("expert_used_count")
        hidden = self.count("expert_feed_forward_length", 0, layer) or self.hidden(layer)
        groups, top_k_groups = (self.count(f"expert_group{n}_count", 0) or 1 for n in ("", "_used"))
        few = groups > 1 and count < 2 * groups
        if count % groups or few or top_k_groups > groups or used > count // groups * top_k_groups:
            raise self.refusal(
                f"it uses {used} of {count} experts, in {top_k_groups} of {groups} groups"
            )
        scale = self.number("expert_weights_scale", 0) or 1
        return Experts(count, used, hidden, scale=scale, groups=groups, top_k_groups=top_k_groups)
