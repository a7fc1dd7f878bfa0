"""Gemma 4's feed-forward block: an MLP and a mixture of experts side by side, each normed."""

from dataclasses import dataclass, replace
from typing import Self

from llmdeploy.arch.block import Block, TensorParallel
from llmdeploy.arch.blocks.mlp import Mlp
from llmdeploy.arch.blocks.moe import Moe
from llmdeploy.arch.tensor_list import TensorList
from llmdeploy.arch.tensors import Role
from llmdeploy.arch.work import Work


@dataclass(frozen=True, kw_only=True)
class ParallelFeedForward(Block):
    role = Role.FEED_FORWARD

    mlp: Mlp
    moe: Moe

    @property
    def anchor(self) -> str:
        return self.moe.anchor

    def declare_tensors(self, tensors: TensorList) -> None:
        for branch in (self.mlp, self.moe):
            branch.declare_tensors(tensors.part(tp_size=branch.tp_size))
        tensors.norm("post_ffw_norm_1")
        tensors.norm("post_ffw_norm_2")

    def work(self, hidden_size: int) -> Work:
        dense = self.mlp.work(hidden_size)
        sparse = self.moe.work(hidden_size)
        return replace(
            sparse,
            intermediate_size=dense.intermediate_size,
            # The two all-reduces do not wait for each other, so they count as one.
            all_reduces=max(dense.all_reduces, sparse.all_reduces),
        )

    def sharded(self, split: TensorParallel) -> Self:
        return replace(self, mlp=self.mlp.sharded(split), moe=self.moe.sharded(split))
