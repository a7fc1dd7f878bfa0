"""The final norm, and the projection to logits."""

from dataclasses import dataclass, replace
from typing import Self

from llmdeploy.arch.block import SHARD_MULTIPLE, Block, TensorParallel
from llmdeploy.arch.tensor_list import COLUMN_PARALLEL, TensorList
from llmdeploy.arch.tensors import Role
from llmdeploy.checkpoint.tensor_names import EMBEDDING, LM_HEAD

OUTPUT_NORM = "output_norm"


@dataclass(frozen=True, kw_only=True)
class LmHead(Block):
    role = Role.HEAD

    vocab_size: int
    tied: bool  # the embedding is this matrix too
    norm: str = OUTPUT_NORM
    logit_scale: float = 1.0
    logit_softcap: float = 0.0  # 0 for none

    @property
    def anchor(self) -> str:
        return EMBEDDING if self.tied else LM_HEAD

    @property
    def output_size(self) -> int:
        return self.vocab_size

    def declare_tensors(self, tensors: TensorList) -> None:
        if not self.tied:
            tensors.linear("output", (self.vocab_size, tensors.hidden_size), COLUMN_PARALLEL)
        tensors.norm(self.norm)

    def sharded(self, split: TensorParallel) -> Self:
        if (
            self.tied
            or self.vocab_size % (split.size * SHARD_MULTIPLE)
            or not split.allows(LM_HEAD)
        ):
            return self
        return replace(self, tp_size=split.size)
