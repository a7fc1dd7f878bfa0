"""The dense feed-forward network."""

import math
from dataclasses import dataclass, replace
from typing import Self

from llmdeploy.arch.block import Block, TensorParallel
from llmdeploy.arch.settings import Settings
from llmdeploy.arch.tensor_list import COLUMN_PARALLEL, ROW_PARALLEL, TensorList
from llmdeploy.arch.tensors import Role
from llmdeploy.arch.work import Work
from pallas_kernels.activation import GatedActivation

SILU = GatedActivation()
EXACT_GELU = GatedActivation(exact_gelu=True)
# The tanh approximation, since (1 + tanh(y)) / 2 = sigmoid(2y).
GELU = GatedActivation(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))
SQUARED_RELU = GatedActivation(squared_relu=True)


@dataclass(frozen=True, kw_only=True)
class Mlp(Block):
    """down(activation(gate(x)) * up(x)), or down(activation(up(x))) if it is not gated."""

    role = Role.FEED_FORWARD

    intermediate_size: int
    activation: GatedActivation = SILU
    gated: bool = True
    fused_gate_up: bool = False  # the file's `ffn_up` holds the gate's rows, then its own
    norm: str | None = "ffn_norm"
    layer_norm: bool = False  # the norm is a LayerNorm with a bias, instead of an RMS norm
    suffix: str = ""  # of its matrices' names: `_shexp` for a shared expert

    @property
    def anchor(self) -> str:
        return f"ffn_down{self.suffix}.weight"

    def declare_tensors(self, tensors: TensorList) -> None:
        up_shape = (self.intermediate_size, tensors.hidden_size)
        down_shape = (tensors.hidden_size, self.intermediate_size)
        gate, up = f"ffn_gate{self.suffix}", f"ffn_up{self.suffix}"
        if self.norm:
            tensors.norm(self.norm, bias=self.layer_norm)
        if self.fused_gate_up:
            half = (self.intermediate_size, COLUMN_PARALLEL)
            tensors.stacked_or_separate(up, {gate: half, up: half})
        else:
            if self.gated:
                tensors.linear(gate, up_shape, COLUMN_PARALLEL)
            tensors.linear(up, up_shape, COLUMN_PARALLEL)
        tensors.linear(
            f"ffn_down{self.suffix}", down_shape, ROW_PARALLEL, is_output=True, can_pad=True
        )

    def work(self, hidden_size: int) -> Work:
        return Work(
            intermediate_size=self.intermediate_size // self.tp_size,
            all_reduces=int(self.tp_size > 1),
        )

    def sharded(self, split: TensorParallel) -> Self:
        if self.intermediate_size % split.size or not split.allows(self.anchor):
            return self
        return replace(self, tp_size=split.size)


def read_mlp(settings: Settings, layer: int) -> Mlp:
    return Mlp(intermediate_size=settings.integer("feed_forward_length", layer=layer))
