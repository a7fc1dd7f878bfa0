"""DeepSeek's multi-head latent attention (MLA).

The key projection is absorbed into the queries and the value projection is applied to the result,
so the KV cache holds only the latent and the rotary part of the key, as one shared head.
"""

from dataclasses import dataclass, replace
from typing import Self

from llmdeploy.arch.block import Block, TensorParallel
from llmdeploy.arch.rope import Rope
from llmdeploy.arch.state import StateSpec, kv_cache_specs
from llmdeploy.arch.tensor_list import COLUMN_PARALLEL, ROW_PARALLEL, TensorList
from llmdeploy.arch.tensors import Role, Shard
from llmdeploy.arch.work import Work
from pallas_kernels.heads import CacheType, Heads


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Block):
    role = Role.ATTENTION

    heads: Heads  # as the attention kernel sees them, after absorbing
    rope: Rope
    q_lora_rank: int  # 0 if the queries are projected directly
    qk_nope_head_dim: int  # the part of a query head that RoPE leaves alone
    v_head_dim: int
    latent_norm_eps: float | None = None  # if the two low-rank norms do not have the model's

    @property
    def anchor(self) -> str:
        return "attn_output.weight"

    @property
    def local_heads(self) -> Heads:
        """The heads that one device computes. Every device caches the whole latent."""
        return replace(self.heads, num_heads=self.heads.num_heads // self.tp_size)

    @property
    def qk_head_dim(self) -> int:
        return self.qk_nope_head_dim + self.heads.rotary_dim

    def declare_tensors(self, tensors: TensorList) -> None:
        hidden_size = tensors.hidden_size
        num_heads = self.heads.num_heads
        latent_dim = self.heads.latent_dim
        q_size = num_heads * self.qk_head_dim
        self.rope.declare_tensors(tensors, self.heads.rotary_dim)
        tensors.norm("attn_norm")
        if self.q_lora_rank:
            tensors.linear("attn_q_a", (self.q_lora_rank, hidden_size))
            tensors.norm("attn_q_a_norm", self.q_lora_rank)
            tensors.linear("attn_q_b", (q_size, self.q_lora_rank), COLUMN_PARALLEL)
        else:
            tensors.linear("attn_q", (q_size, hidden_size), COLUMN_PARALLEL)
        tensors.linear("attn_kv_a_mqa", (self.heads.head_dim, hidden_size))
        tensors.norm("attn_kv_a_norm", latent_dim)
        by_heads = Shard(axis=0)
        tensors.matrix("attn_k_b.weight", (num_heads, latent_dim, self.qk_nope_head_dim), by_heads)
        tensors.matrix("attn_v_b.weight", (num_heads, self.v_head_dim, latent_dim), by_heads)
        output_shape = (hidden_size, num_heads * self.v_head_dim)
        tensors.linear("attn_output", output_shape, ROW_PARALLEL, is_output=True)

    def state(self, cache_type: CacheType, draft_tokens: int) -> dict[str, StateSpec]:
        return kv_cache_specs(self.local_heads, cache_type)

    def work(self, hidden_size: int) -> Work:
        heads = self.local_heads
        return Work(
            attention=heads,
            activation_size=heads.num_heads
            * (self.qk_head_dim + heads.head_dim + heads.latent_dim),
            largest_matrices=(
                (heads.num_heads * self.qk_head_dim, self.q_lora_rank or hidden_size),
                (hidden_size, heads.num_heads * self.v_head_dim),
            ),
            all_reduces=int(self.tp_size > 1),
            extra_launch_fraction=1.6,
            extra_gemm_launches=10,
        )

    def sharded(self, split: TensorParallel) -> Self:
        if self.heads.num_heads % split.size or not split.allows(self.anchor):
            return self
        return replace(self, tp_size=split.size)
