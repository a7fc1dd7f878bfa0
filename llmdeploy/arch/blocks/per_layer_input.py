"""Gemma's per-layer embeddings: each token has a small vector for every layer, which gates it."""

from dataclasses import dataclass

from llmdeploy.arch.block import Block
from llmdeploy.arch.tensor_list import TensorList
from llmdeploy.arch.tensors import Role

LAYER_INPUT = "layer_input"  # in `Scope.shared`: this layer's vector for each token


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbedding(Block):
    """Makes the vectors of all layers at once, from a table and from the token's embedding."""

    role = Role.EMBEDDING

    vocab_size: int
    num_layers: int
    size: int

    @property
    def anchor(self) -> str:
        return "per_layer_model_proj.weight"

    def declare_tensors(self, tensors: TensorList) -> None:
        tensors.table("per_layer_token_embd.weight", (self.vocab_size, self.num_layers * self.size))
        tensors.linear("per_layer_model_proj", (self.num_layers * self.size, tensors.hidden_size))
        tensors.norm("per_layer_proj_norm", self.size)


@dataclass(frozen=True, kw_only=True)
class PerLayerInput(Block):
    """proj(gelu(inp_gate(x)) * the layer's vector)."""

    role = Role.FEED_FORWARD

    size: int

    @property
    def anchor(self) -> str:
        return "proj.weight"

    @property
    def shared_inputs(self) -> tuple[str, ...]:
        return (LAYER_INPUT,)

    def declare_tensors(self, tensors: TensorList) -> None:
        tensors.linear("inp_gate", (self.size, tensors.hidden_size))
        tensors.linear("proj", (tensors.hidden_size, self.size))
