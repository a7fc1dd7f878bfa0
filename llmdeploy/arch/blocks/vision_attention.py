"""A vision transformer's attention: every patch attends to all, with RoPE by row and column."""

from dataclasses import dataclass

from llmdeploy.arch.block import Block
from llmdeploy.arch.state import StateSpec, kv_cache_specs
from llmdeploy.arch.tensor_list import TensorList
from llmdeploy.arch.tensors import Role
from llmdeploy.arch.work import Work
from pallas_kernels.arithmetic import round_up
from pallas_kernels.heads import CacheType, Heads


@dataclass(frozen=True, kw_only=True)
class VisionAttention(Block):
    role = Role.ATTENTION

    num_heads: int
    head_dim: int
    head_dim_multiple: int  # heads are padded with zeros to a size that the kernels take
    scale: float
    rope_theta: float
    fused_qkv: bool = False
    layer_norm: bool = False  # the input's norm is a LayerNorm, instead of an RMS norm
    qkv_norm: bool = False  # each head has an RMS norm; that of the values has no weights
    # Usually RoPE pairs the two halves of a head, and turns the first pairs by the row. With this,
    # each half is rotated within itself: the first by the column, and the second by the row.
    rotates_halves_apart: bool = False

    @property
    def anchor(self) -> str:
        return "attn_out.weight"

    @property
    def heads(self) -> Heads:
        """As the attention kernel sees them, with their padding."""
        return Heads(
            num_heads=self.num_heads,
            num_kv_heads=self.num_heads,
            head_dim=round_up(self.head_dim, self.head_dim_multiple),
            scale=self.scale,
            rotary_dim=self.head_dim,
            interleaved_rope=False,
        )

    def declare_tensors(self, tensors: TensorList) -> None:
        hidden_size = tensors.hidden_size
        tensors.norm("ln1", bias=self.layer_norm)
        if self.fused_qkv:
            tensors.linear("attn_qkv", (3 * hidden_size, hidden_size))
        else:
            for name in ("attn_q", "attn_k", "attn_v"):
                tensors.linear(name, (hidden_size, hidden_size))
        if self.qkv_norm:
            tensors.norm("attn_q_norm", self.head_dim)
            tensors.norm("attn_k_norm", self.head_dim)
        tensors.linear("attn_out", (hidden_size, hidden_size), is_output=True)

    def state(self, cache_type: CacheType, draft_tokens: int) -> dict[str, StateSpec]:
        return kv_cache_specs(self.heads, cache_type)

    def work(self, hidden_size: int) -> Work:
        return Work(attention=self.heads, activation_size=3 * self.num_heads * self.heads.head_dim)
