"""The token embedding."""

from dataclasses import dataclass

from llmdeploy.arch.block import Block
from llmdeploy.arch.tensor_list import TensorList
from llmdeploy.arch.tensors import Role
from llmdeploy.checkpoint.tensor_names import EMBEDDING


@dataclass(frozen=True, kw_only=True)
class Embedding(Block):
    role = Role.EMBEDDING

    vocab_size: int
    scale: float = 1.0

    @property
    def anchor(self) -> str:
        return EMBEDDING

    def declare_tensors(self, tensors: TensorList) -> None:
        tensors.matrix(EMBEDDING, (self.vocab_size, tensors.hidden_size))
