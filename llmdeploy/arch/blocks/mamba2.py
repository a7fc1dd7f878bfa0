"""Mamba-2, the state-space block of Nemotron-H and of Granite 4.0-H."""

from dataclasses import dataclass, replace
from typing import Self

from llmdeploy.arch.block import Block, TensorParallel
from llmdeploy.arch.blocks.recurrent import conv_state, read_conv_kernel_size, recurrent_state
from llmdeploy.arch.settings import MAX_HEAD_DIM, Settings
from llmdeploy.arch.state import StateSpec
from llmdeploy.arch.tensor_list import ROW_PARALLEL, TensorList
from llmdeploy.arch.tensors import Role, Shard
from llmdeploy.arch.work import Recurrence, Work
from pallas_kernels.heads import CacheType, MambaHeads


@dataclass(frozen=True, kw_only=True)
class Mamba2(Block):
    """Devices take whole groups of heads. If there is only one, each takes some of its heads."""

    role = Role.ATTENTION

    heads: MambaHeads
    conv_kernel_size: int

    @property
    def anchor(self) -> str:
        return "ssm_out.weight"

    @property
    def splits_a_group(self) -> bool:
        """Then every device computes B and C, and the group's norm needs an all-reduce."""
        return self.heads.num_groups < self.tp_size

    @property
    def local_heads(self) -> MambaHeads:
        """The heads that one device computes."""
        return replace(
            self.heads,
            num_heads=self.heads.num_heads // self.tp_size,
            num_groups=max(1, self.heads.num_groups // self.tp_size),
        )

    def declare_tensors(self, tensors: TensorList) -> None:
        heads = self.heads
        b_size = heads.num_groups * heads.state_size
        by_heads = Shard(axis=0)
        xbc = (heads.inner_size, b_size, b_size)
        conv_shard = Shard(axis=0, segments=xbc)
        in_shard = Shard(axis=0, segments=(heads.inner_size, *xbc, heads.num_heads))  # z, xBC, dt
        if self.splits_a_group:
            conv_shard = replace(conv_shard, replicated=(1, 2))
            in_shard = replace(in_shard, replicated=(2, 3))

        tensors.norm("attn_norm")
        tensors.linear("ssm_in", (sum(in_shard.segments), tensors.hidden_size), in_shard)
        tensors.vector("ssm_conv1d.weight", (heads.conv_dim, self.conv_kernel_size), conv_shard)
        tensors.vector(
            "ssm_conv1d.bias", (heads.conv_dim,), conv_shard, optional=True, placeholder=0
        )
        tensors.vector("ssm_dt.bias", (heads.num_heads,), by_heads, placeholder=0)
        tensors.vector("ssm_a", (heads.num_heads, 1), by_heads, placeholder=-0.1)
        tensors.vector("ssm_d", (heads.num_heads, 1), by_heads)
        group_axis = (heads.num_groups,) if heads.num_groups > 1 else ()  # as a header has it
        tensors.vector("ssm_norm.weight", (*group_axis, heads.group_size), by_heads)
        out_shape = (tensors.hidden_size, heads.inner_size)
        tensors.linear("ssm_out", out_shape, ROW_PARALLEL, is_output=True)

    def state(self, cache_type: CacheType, draft_tokens: int) -> dict[str, StateSpec]:
        heads = self.local_heads
        shape = (heads.num_heads, heads.state_size, heads.head_dim)
        conv = conv_state(heads.conv_dim, self.conv_kernel_size, draft_tokens)
        return conv | recurrent_state(shape, heads.conv_dim + heads.num_heads, draft_tokens)

    def work(self, hidden_size: int) -> Work:
        heads = self.local_heads
        projected_size = heads.inner_size + heads.conv_dim + heads.num_heads
        return Work(
            recurrence=Recurrence(
                state_size=heads.inner_size * heads.state_size,
                operations_per_value=7,
                head_dim=heads.head_dim,
                run_lengths=(heads.state_size, heads.group_size),
                conv_dim=heads.conv_dim,
                conv_kernel_size=self.conv_kernel_size,
            ),
            activation_size=2 * heads.inner_size + heads.num_heads,  # z, dt and the output
            largest_matrices=((projected_size, hidden_size), (hidden_size, heads.inner_size)),
            all_reduces=int(self.tp_size > 1) + self.splits_a_group,
            extra_launch_fraction=0.4,
        )

    def sharded(self, split: TensorParallel) -> Self:
        heads = self.heads
        divisible = heads.num_heads if heads.num_groups == 1 else heads.num_groups
        if divisible % split.size or not split.allows(self.anchor):
            return self
        return replace(self, tp_size=split.size)


def read_mamba2(settings: Settings) -> Mamba2:
    inner_size = settings.integer("ssm.inner_size")
    num_heads = settings.integer("ssm.time_step_rank")
    heads = MambaHeads(
        num_heads=num_heads,
        num_groups=settings.integer("ssm.group_count"),
        head_dim=inner_size // num_heads,
        state_size=settings.integer("ssm.state_size"),
    )
    if inner_size % num_heads or num_heads % heads.num_groups or heads.state_size > MAX_HEAD_DIM:
        raise settings.refusal(
            f"its Mamba layers have {inner_size} features in {num_heads} heads and "
            f"{heads.num_groups} groups, with states of {heads.state_size}"
        )
    return Mamba2(heads=heads, conv_kernel_size=read_conv_kernel_size(settings, "ssm.conv_kernel"))
