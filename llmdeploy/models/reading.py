"""Reads an architecture's settings and tensors from a header, and refuses what is left over."""

from __future__ import annotations

import math

from llmdeploy.checkpoint.header import Header
from llmdeploy.errors import InputError
from llmdeploy.models.description import EMBEDDING, HEAD, Description, Layer, Rope
from pallas_kernels.heads import Heads

MAX_LAYERS = 1024
# Settings that say nothing about the computation.
_INFORMATIVE = {"vocab_size", "rope.scaling.finetuned", "feed_forward_length"}


class Reading:
    def __init__(self, header: Header) -> None:
        self._header, prefix = header, f"{header.architecture}."
        own = {
            k.removeprefix(prefix): v for k, v in header.metadata.items() if k.startswith(prefix)
        }
        self._settings, self._unread = own, set(own) - _INFORMATIVE
        self._unclaimed = set(header.tensors)
        self.width, self.layers = self.count("embedding_length"), self.count("block_count")
        if self.layers > MAX_LAYERS:
            raise self.refusal(f"it has {self.layers} layers, and the limit is {MAX_LAYERS}")

    def refusal(self, reason: str) -> InputError:
        return InputError(
            f"{self._header.name}: cannot run this {self._header.architecture} model: {reason}"
        )

    def _setting(self, key: str, default: object) -> object:
        self._unread.discard(key)
        if (value := self._settings.get(key, default)) is None:
            raise self.refusal(f"the setting {key} is missing")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        value = self._setting(key, default)
        if type(value) is not int or not (0 < value < 2**31 or value == default):
            raise self.refusal(f"{key} must be a positive whole number, not {value!r:.60}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._setting(key, default)
        if not isinstance(value, int | float) or not (0 < value < math.inf or value == default):
            raise self.refusal(f"{key} must be a positive number, not {value!r:.60}")
        return float(value)

    def require(self, key: str, supported: object) -> None:
        if (value := self._setting(key, supported)) != supported:
            raise self.refusal(f"{key} is {value!r:.60}, and only {supported} is supported")

    def tensor(self, name: str, *shape: int, optional: bool = False) -> None:
        self._unclaimed.discard(name)
        if (found := self._header.tensors.get(name)) is None:
            if not optional:
                raise self.refusal(f"the tensor {name} is missing")
        elif found.shape != shape:
            raise self.refusal(
                f"{name} has the shape {found.shape}, but its settings imply {shape}"
            )

    def linear(self, name: str, *shape: int) -> None:
        self.tensor(f"{name}.weight", *shape)
        self.tensor(f"{name}.bias", *shape[:-1], optional=True)

    def heads(self, *, adjacent_pairs: bool) -> Heads:
        queries = self.count("attention.head_count")
        keys = self.count("attention.head_count_kv", queries)
        size = self.count("attention.key_length", self.width // queries)
        self.require("attention.value_length", size)
        self.require("attention.causal", True)
        rotary = self.count("rope.dimension_count", size)
        if queries % keys or rotary % 2 or not 0 < rotary <= size:
            raise self.refusal(f"{queries} query and {keys} key heads that turn {rotary} of {size}")
        scale = self.number("attention.scale", 0) or size**-0.5
        return Heads(queries, keys, size, scale, rotary, adjacent_pairs)

    def rope(self) -> Rope:
        kind, base = (
            self._setting("rope.scaling.type", "linear"),
            self.number("rope.freq_base", 1e4),
        )
        stretch = self.number("rope.scaling.factor", 0) or self.number("rope.scale_linear", 0) or 1
        original = self.count("rope.scaling.original_context_length", self.count("context_length"))
        magnitude = self.number("rope.scaling.attn_factor", 1)
        fast = self.number("rope.scaling.yarn_beta_fast", 32)
        slow = self.number("rope.scaling.yarn_beta_slow", 1)
        if kind == "yarn" and base > 1:
            return Rope(
                base, stretch, original, fast, slow, magnitude * (1 + 0.1 * math.log(stretch))
            )
        if kind not in ("none", "linear"):
            raise self.refusal(f"RoPE scaling of type {kind!r:.60} is not supported")
        return Rope(base, stretch if kind == "linear" else 1.0, magnitude=magnitude)

    def describe(self, layers: list[Layer]) -> Description:
        """Checks the tensors of a pre-norm decoder with these layers, and that nothing is left."""
        embedding, width = self._header.tensors.get(EMBEDDING), self.width
        vocabulary = embedding.shape[0] if embedding else 0
        self.tensor(EMBEDDING, vocabulary, width)
        self.tensor(HEAD, vocabulary, width, optional=True)
        self.tensor("output_norm.weight", width)
        self.tensor("rope_freqs.weight", layers[0].heads.rotary // 2, optional=True)
        for i, layer in enumerate(layers):
            self._layer_tensors(f"blk.{i}", layer)
        context, epsilon = (
            self.count("context_length"),
            self.number("attention.layer_norm_rms_epsilon"),
        )
        if self._unclaimed:
            raise self.refusal(f"the tensor {min(self._unclaimed)} is not supported")
        if unknown := sorted(key for key in self._unread if self._is_set(key)):
            raise self.refusal(f"the setting {unknown[0]} is not supported")
        return Description(
            self._header.architecture, width, vocabulary, context, epsilon, tuple(layers)
        )

    def _is_set(self, key: str) -> bool:
        value = self._settings[key]
        return not isinstance(value, int | float) or value != 0

    def _layer_tensors(self, block: str, layer: Layer) -> None:
        heads, width = layer.heads, self.width
        for norm in ("attn_norm", layer.feed_forward_norm):
            self.tensor(f"{block}.{norm}.weight", width)
        for name, count in (("q", heads.queries), ("k", heads.keys), ("v", heads.keys)):
            self.linear(f"{block}.attn_{name}", count * heads.size, width)
        self.linear(f"{block}.attn_output", width, heads.queries * heads.size)
        stack, suffix = ((layer.experts,), "_exps") if layer.experts else ((), "")
        if layer.experts:
            self.linear(f"{block}.ffn_gate_inp", layer.experts, width)
        for name in ("gate", "up"):
            self.linear(f"{block}.ffn_{name}{suffix}", *stack, layer.hidden, width)
        self.linear(f"{block}.ffn_down{suffix}", *stack, width, layer.hidden)
