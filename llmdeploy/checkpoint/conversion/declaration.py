"""What a family declares about its conversion from safetensors to GGUF."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from llmdeploy.checkpoint.hf_config import HfConfig
from llmdeploy.checkpoint.lazy_tensor import LazyTensor

Settings = dict[str, Any]  # These are GGUF's keys, without the architecture's name.
Tensors = dict[str, LazyTensor]
Order = Callable[[Settings], np.ndarray]  # It gives, for each new position, the stored one.
Transform = Callable[[LazyTensor, Settings], LazyTensor]
Split = Callable[[LazyTensor, Settings], Tensors]


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """The fields about tensors apply in the order in which they stand here.

    Names leave out `layers.N.` and `blk.N.`, and also `.weight` and `.bias` except in `transforms`.
    """

    architecture: str
    model_types: tuple[str, ...]
    # Where a model_type has several conversions, the registry's first that applies is taken.
    applies: Callable[[HfConfig], bool] = lambda _: True

    defaults: Mapping[str, Any] = field(default_factory=dict)  # They are transformers'.
    # It refuses any setting that GGUF would lose.
    read_settings: Callable[[HfConfig], Settings]

    # `*` stands for an expert's number, and those tensors are stacked. A tensor that is not named
    # here keeps its name, so that the architecture refuses it.
    names: Mapping[str, str]
    mtp_layers: Literal["kept", "dropped"] | None = None  # They follow the last layer.
    # These reorder a module's outputs, in its weight and its bias, and its inputs.
    row_orders: Mapping[str, Order] = field(default_factory=dict)
    column_orders: Mapping[str, Order] = field(default_factory=dict)
    transforms: Mapping[str, Transform] = field(default_factory=dict)  # The keys may hold `*`.
    splits: Mapping[str, Split] = field(default_factory=dict)
    fusions: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # It adds or replaces tensors in any other way, by their whole names.
    finish: Callable[[HfConfig, Tensors], None] = lambda *_: None
