"""The token embedding."""

from dataclasses import dataclass

from llmdeploy.arch.block import Block
from llmdeploy.arch.tensor_list import TensorList
from llmdeploy.arch.tensors import Role
from llmdeploy.checkpoint.tensor_names import EMBEDDING

POSITIONS = "position_embd.weight"
TOKEN_TYPES = "token_types.weight"


@dataclass(frozen=True, kw_only=True)
class Embedding(Block):
    role = Role.EMBEDDING

    vocab_size: int
    scale: float = 1.0
    max_positions: int = 0  # of a model that has learned a vector for each position

    @property
    def anchor(self) -> str:
        return EMBEDDING

    def declare_tensors(self, tensors: TensorList) -> None:
        tensors.table(EMBEDDING, (self.vocab_size, tensors.hidden_size))


@dataclass(frozen=True, kw_only=True)
class BertEmbedding(Embedding):
    """Adds vectors for the position and for the text of a pair, and applies a LayerNorm."""

    num_token_types: int

    def declare_tensors(self, tensors: TensorList) -> None:
        super().declare_tensors(tensors)
        hidden_size = tensors.hidden_size
        if self.max_positions:
            tensors.vector(POSITIONS, (self.max_positions, hidden_size))
        # A file's [1, n] is read as a vector.
        shape = (self.num_token_types, hidden_size) if self.num_token_types > 1 else (hidden_size,)
        tensors.vector(TOKEN_TYPES, shape, optional=True)
        tensors.norm("token_embd_norm", bias=True)
