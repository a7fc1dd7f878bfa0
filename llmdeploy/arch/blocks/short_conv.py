"""LFM2's gated short convolution. Its only state is its last few inputs."""

from dataclasses import dataclass, replace
from typing import Self

from llmdeploy.arch.block import Block, TensorParallel
from llmdeploy.arch.blocks.recurrent import conv_state
from llmdeploy.arch.state import StateSpec
from llmdeploy.arch.tensor_list import COLUMN_PARALLEL, ROW_PARALLEL, TensorList
from llmdeploy.arch.tensors import Role, Shard
from llmdeploy.arch.work import Recurrence, Work
from pallas_kernels.heads import CacheType


@dataclass(frozen=True, kw_only=True)
class ShortConv(Block):
    role = Role.ATTENTION

    channels: int
    kernel_size: int

    @property
    def anchor(self) -> str:
        return "shortconv.out_proj.weight"

    @property
    def local_channels(self) -> int:
        return self.channels // self.tp_size

    def declare_tensors(self, tensors: TensorList) -> None:
        hidden_size = tensors.hidden_size
        by_channels = replace(COLUMN_PARALLEL, segments=(1, 1, 1))  # B, C and x
        tensors.norm("attn_norm")
        tensors.linear("shortconv.in_proj", (3 * self.channels, hidden_size), by_channels)
        tensors.vector("shortconv.conv.weight", (self.channels, self.kernel_size), Shard(axis=0))
        out_shape = (hidden_size, self.channels)
        tensors.linear("shortconv.out_proj", out_shape, ROW_PARALLEL, is_output=True)

    def state(self, cache_type: CacheType, draft_tokens: int) -> dict[str, StateSpec]:
        return conv_state(self.local_channels, self.kernel_size, draft_tokens)

    def work(self, hidden_size: int) -> Work:
        channels = self.local_channels
        return Work(
            recurrence=Recurrence(
                run_lengths=(channels,), conv_dim=channels, conv_kernel_size=self.kernel_size
            ),
            activation_size=2 * channels,  # B and C
            largest_matrices=((3 * channels, hidden_size), (hidden_size, channels)),
            all_reduces=int(self.tp_size > 1),
        )

    def sharded(self, split: TensorParallel) -> Self:
        if self.channels % split.size or not split.allows(self.anchor):
            return self
        return replace(self, tp_size=split.size)
