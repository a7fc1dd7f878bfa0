"""The gated delta net, Qwen's linear attention."""

from dataclasses import dataclass, replace
from typing import Self

from llmdeploy.arch.block import Block, TensorParallel
from llmdeploy.arch.blocks.recurrent import conv_state, recurrent_state
from llmdeploy.arch.state import StateSpec
from llmdeploy.arch.tensor_list import ROW_PARALLEL, TensorList
from llmdeploy.arch.tensors import Role, Shard
from llmdeploy.arch.work import Recurrence, Work
from pallas_kernels.heads import CacheType, DeltaHeads


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(Block):
    role = Role.ATTENTION

    heads: DeltaHeads
    conv_kernel_size: int

    @property
    def anchor(self) -> str:
        return "ssm_out.weight"

    @property
    def local_heads(self) -> DeltaHeads:
        """The heads that one device computes."""
        return replace(
            self.heads,
            num_k_heads=self.heads.num_k_heads // self.tp_size,
            num_v_heads=self.heads.num_v_heads // self.tp_size,
        )

    def declare_tensors(self, tensors: TensorList) -> None:
        heads = self.heads
        value_size = heads.num_v_heads * heads.head_dim
        # Unless grouped, the value heads come in runs, each of which uses every key head once. A
        # device takes its own key heads' part of each run.
        runs = (heads.values_per_key,) if heads.grouped else (1,) * heads.values_per_key
        by_value_heads = Shard(axis=0, segments=runs)
        by_qkv_heads = Shard(axis=0, segments=(1, 1, *runs))

        tensors.norm("attn_norm")
        one_for_each_head = (heads.num_v_heads, by_value_heads)
        if tensors.has("ssm_in.weight") and heads.grouped:  # Qwen3-Next's first files
            group_size = heads.values_per_key * heads.head_dim
            qkv_lengths = (heads.head_dim, heads.head_dim, group_size)
            inputs = {
                "attn_qkv": (qkv_lengths, by_qkv_heads),
                "attn_gate": ((group_size,), by_value_heads),
            }
            tensors.interleaved("ssm_in", heads.num_k_heads, inputs)
        else:
            tensors.stacked_or_separate(
                "attn_qkv_gate",
                {
                    "attn_qkv": (heads.conv_dim, by_qkv_heads),
                    "attn_gate": (value_size, by_value_heads),
                },
            )
        if heads.grouped:
            group = ((heads.values_per_key,), by_value_heads)
            tensors.interleaved(
                "ssm_ba", heads.num_k_heads, {"ssm_beta": group, "ssm_alpha": group}
            )
        else:
            tensors.stacked_or_separate(
                "ssm_beta_alpha", {"ssm_beta": one_for_each_head, "ssm_alpha": one_for_each_head}
            )
        tensors.vector("ssm_conv1d.weight", (heads.conv_dim, self.conv_kernel_size), by_qkv_heads)
        tensors.vector("ssm_dt.bias", (heads.num_v_heads,), by_value_heads, placeholder=0)
        tensors.vector("ssm_a", (heads.num_v_heads,), by_value_heads, placeholder=-0.1)
        tensors.norm("ssm_norm", heads.head_dim)
        output_shard = replace(ROW_PARALLEL, segments=runs)
        tensors.linear("ssm_out", (tensors.hidden_size, value_size), output_shard, is_output=True)

    def state(self, cache_type: CacheType, draft_tokens: int) -> dict[str, StateSpec]:
        heads = self.local_heads
        shape = (heads.num_v_heads, heads.head_dim, heads.head_dim)
        conv = conv_state(heads.conv_dim, self.conv_kernel_size, draft_tokens)
        return conv | recurrent_state(shape, heads.conv_dim + 2 * heads.num_v_heads, draft_tokens)

    def work(self, hidden_size: int) -> Work:
        heads = self.local_heads
        value_size = heads.num_v_heads * heads.head_dim
        return Work(
            recurrence=Recurrence(
                state_size=value_size * heads.head_dim,
                operations_per_value=14,
                head_dim=heads.head_dim,
                run_lengths=(heads.head_dim,),
                conv_dim=heads.conv_dim,
                conv_kernel_size=self.conv_kernel_size,
            ),
            activation_size=value_size,
            largest_matrices=((heads.conv_dim, hidden_size), (hidden_size, value_size)),
            all_reduces=int(self.tp_size > 1),
            extra_launch_fraction=0.7,
        )

    def sharded(self, split: TensorParallel) -> Self:
        if self.heads.num_k_heads % split.size or not split.allows(self.anchor):
            return self
        return replace(self, tp_size=split.size)
