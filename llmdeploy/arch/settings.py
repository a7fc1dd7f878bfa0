"""Reads an architecture's settings from GGUF metadata, and refuses any that nothing has read."""

import math
from typing import Any, get_args

import numpy as np
from gguf import PoolingType

from llmdeploy.checkpoint.header import Header
from llmdeploy.errors import InputError
from llmdeploy.spec.recipe import Pooling

MAX_LAYERS = 1024
MAX_HEAD_DIM = 1024
POOLING_TYPES = {name: int(PoolingType[name.upper()]) for name in get_args(Pooling)}
# Settings that may stay unread: they repeat what the shapes say, or change nothing in the families
# that ignore them. A family for which one does matter must read it.
_INFORMATIVE = {
    "vocab_size",
    "feed_forward_length",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "classifier.output_labels",
    "dense_2_feat_in",
    "dense_2_feat_out",
    "dense_3_feat_in",
    "dense_3_feat_out",
    "rope.scaling.finetuned",
    "rope.dimension_sections",  # text has the same position on every axis
    "rope.scaling.original_context_length",
}


class Metadata:
    """Typed access to the keys under one prefix. A key without a default must be present."""

    def __init__(self, header: Header, prefix: str) -> None:
        self.header = header
        self.values_read: dict[str, Any] = {}  # by their whole keys, as JSON can hold them
        self._prefix = prefix

    def refusal(self, reason: str) -> InputError:
        header = self.header
        return InputError(f"{header.name}: cannot run this {header.architecture} model: {reason}")

    def any_key(self, whole_key: str, default: object = None) -> Any:
        """An unchecked value, also from outside the prefix. An array becomes a list."""
        if whole_key not in self.header.metadata:
            return default
        value = self.header.metadata[whole_key]
        if isinstance(value, np.ndarray):
            value = value.tolist()
        self.values_read[whole_key] = value
        return value

    def value(self, key: str, default: object = None) -> Any:
        value = self.any_key(self._prefix + key, default)
        if value is None:
            raise self.refusal(f"the setting {key} is missing")
        return value

    def integer(self, key: str, default: int | None = None, layer: int | None = None) -> int:
        """With `layer`, the file may give a list with a value for each layer."""
        value = self.value(key, default)
        if layer is not None and isinstance(value, list) and layer < len(value):
            value = value[layer]
        if type(value) is not int or not (0 < value < 2**31 or value == default):
            raise self.refusal(f"{key} must be a positive whole number, not {value!r:.60}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.value(key, default)
        if not isinstance(value, int | float) or not (0 < value < math.inf or value == default):
            raise self.refusal(f"{key} must be a positive number, not {value!r:.60}")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.value(key, default)
        if not isinstance(value, bool):
            raise self.refusal(f"{key} must be true or false, not {value!r:.60}")
        return value

    def require(self, key: str, supported: object) -> None:
        """Refuses a file that gives any other value."""
        value = self.value(key, supported)
        if value != supported:
            raise self.refusal(f"{key} is {value!r:.60}, and only {supported} is supported")


class Settings(Metadata):
    """The settings of a language model: the keys that begin with its architecture's name."""

    def __init__(self, header: Header) -> None:
        super().__init__(header, prefix=f"{header.architecture}.")
        self.any_key("general.architecture")
        self.hidden_size = self.integer("embedding_length")
        self.num_stored_layers = self.integer("block_count")  # with any MTP layers
        self.num_layers = self.num_stored_layers - self.integer("nextn_predict_layers", 0)
        if self.num_layers < 1 or self.num_stored_layers > MAX_LAYERS:
            raise self.refusal(f"it has {self.num_layers} layers, and the limit is {MAX_LAYERS}")

    def layer_pattern(self, key: str, default_period: int) -> list[bool]:
        """For each layer, whether it is of the kind that `key` names, such as sliding-window.

        A file gives a list of flags, or a period in which all layers but the last are of that kind.
        """
        flags = self.value(key, default_period)
        is_list = isinstance(flags, list) and all(isinstance(flag, int) for flag in flags)
        if is_list and len(flags) >= self.num_layers:
            return [bool(flag) for flag in flags[: self.num_layers]]
        period = self.integer(key, default_period)
        return [(i + 1) % period != 0 for i in range(self.num_layers)]

    def refuse_unread(self) -> None:
        """A setting that nothing has read might change the result, unless it is zero."""
        # These lie outside the architecture's own settings, and change what the weights mean.
        if any(key.startswith("prism.hadamard.") for key in self.header.metadata):
            raise self.refusal("Hadamard-rotated weights (prism.hadamard) are not supported")
        for whole_key, value in sorted(self.header.metadata.items()):
            key = whole_key.removeprefix(self._prefix)
            if key == whole_key or whole_key in self.values_read or key in _INFORMATIVE:
                continue
            if not isinstance(value, int | float) or value != 0:
                raise self.refusal(f"the setting {key} is not supported")
