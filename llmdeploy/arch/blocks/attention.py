"""Multi-head and grouped-query attention, over a paged KV cache."""

from dataclasses import dataclass, replace
from typing import Self

from llmdeploy.arch.block import Block, TensorParallel
from llmdeploy.arch.rope import Rope
from llmdeploy.arch.settings import MAX_HEAD_DIM, Settings
from llmdeploy.arch.state import StateSpec, kv_cache_specs
from llmdeploy.arch.tensor_list import COLUMN_PARALLEL, ROW_PARALLEL, TensorList
from llmdeploy.arch.tensors import FusedRows, Role, Shard
from llmdeploy.arch.work import Work
from pallas_kernels.heads import CacheType, Heads


@dataclass(frozen=True)
class QueryTemperature:
    """Llama 4's and Ministral's: queries are scaled by 1 + beta * log(1 + position // period)."""

    beta: float
    period: int


@dataclass(frozen=True, kw_only=True)
class Attention(Block):
    role = Role.ATTENTION

    heads: Heads
    rope: Rope | None  # None for a layer without positions (NoPE)
    norm: str | None = "attn_norm"
    qk_norm: bool = False  # each query and key head has an RMS norm
    wide_qk_norm: bool = False  # one RMS norm spans all query heads, and one all key heads
    query_temperature: QueryTemperature | None = None
    bidirectional: bool = False  # tokens see later ones too, as in an encoder
    # A sliding window keeps all its pages in the pool, instead of going round a ring.
    keeps_all_pages: bool = False
    shares_kv: bool = False  # it has only queries, and reads the cache of `Layer.kv_source`
    output_gate: bool = False  # a sigmoid gate on the result, projected along with the queries

    @property
    def anchor(self) -> str:
        return "attn_output.weight"

    @property
    def local_heads(self) -> Heads:
        """The heads that one device computes."""
        return replace(
            self.heads,
            num_heads=self.heads.num_heads // self.tp_size,
            num_kv_heads=self.heads.num_kv_heads // self.tp_size,
        )

    @property
    def cached_heads(self) -> Heads:
        """`local_heads` as the KV cache is laid out for them."""
        heads = self.local_heads
        return (
            replace(heads, sliding_window=0, symmetric_window=False)
            if self.keeps_all_pages
            else heads
        )

    def declare_tensors(self, tensors: TensorList) -> None:
        heads = self.heads
        q_size = heads.num_heads * heads.head_dim
        kv_size = heads.num_kv_heads * heads.head_dim
        if self.rope:
            self.rope.declare_tensors(tensors, heads.rotary_dim)
        if self.norm:
            tensors.norm(self.norm)
        if self.shares_kv:
            tensors.linear("attn_q", (q_size, tensors.hidden_size), COLUMN_PARALLEL)
            for name in ("attn_k", "attn_v", "attn_k_norm"):  # early files have them
                tensors.unused(f"{name}.weight")
        elif tensors.has("attn_qkv.weight"):
            self._declare_fused_qkv(tensors, q_size, kv_size)
        else:
            self._declare_separate_qkv(tensors, q_size, kv_size)
        tensors.linear("attn_output", (tensors.hidden_size, q_size), ROW_PARALLEL, is_output=True)
        tensors.vector("attn_sinks.weight", (heads.num_heads,), Shard(axis=0), optional=True)
        if self.qk_norm:
            tensors.norm("attn_q_norm", heads.head_dim)
        if self.qk_norm and not self.shares_kv:
            tensors.norm("attn_k_norm", heads.head_dim)
        if self.wide_qk_norm:
            tensors.vector("attn_q_norm.weight", (q_size,), Shard(axis=0))
            tensors.vector("attn_k_norm.weight", (kv_size,), Shard(axis=0))

    def _declare_separate_qkv(self, tensors: TensorList, q_size: int, kv_size: int) -> None:
        hidden_size = tensors.hidden_size
        if self.output_gate:
            tensors.fused_linear("attn_q", (2 * q_size, hidden_size), self._query_and_gate(q_size))
        else:
            tensors.linear("attn_q", (q_size, hidden_size), COLUMN_PARALLEL)
        tensors.linear("attn_k", (kv_size, hidden_size), COLUMN_PARALLEL)
        # Gemma 4 can derive its values from the key projection.
        if tensors.has("attn_v.weight") or not self.heads.normed_values:
            tensors.linear("attn_v", (kv_size, hidden_size), COLUMN_PARALLEL)

    def _declare_fused_qkv(self, tensors: TensorList, q_size: int, kv_size: int) -> None:
        hidden_size = tensors.hidden_size
        if not self.output_gate:
            by_heads = replace(COLUMN_PARALLEL, segments=(self.heads.queries_per_kv, 1, 1))
            tensors.linear("attn_qkv", (q_size + 2 * kv_size, hidden_size), by_heads)
            return
        projections = self._query_and_gate(q_size) | {
            "attn_k": (FusedRows(2 * q_size, kv_size), COLUMN_PARALLEL),
            "attn_v": (FusedRows(2 * q_size + kv_size, kv_size), COLUMN_PARALLEL),
        }
        tensors.fused_linear("attn_qkv", (2 * q_size + 2 * kv_size, hidden_size), projections)

    def _query_and_gate(self, q_size: int) -> dict[str, tuple[FusedRows, Shard]]:
        """In the file, the rows of each head's query are followed by those of its gate."""
        head_dim = self.heads.head_dim
        query = FusedRows(0, 2 * q_size, period=2 * head_dim, runs=(range(head_dim),))
        gate = replace(query, runs=(range(head_dim, 2 * head_dim),))
        return {"attn_q": (query, COLUMN_PARALLEL), "attn_gate": (gate, COLUMN_PARALLEL)}

    def state(self, cache_type: CacheType, draft_tokens: int) -> dict[str, StateSpec]:
        return {} if self.shares_kv else kv_cache_specs(self.cached_heads, cache_type)

    def work(self, hidden_size: int) -> Work:
        heads = self.local_heads
        q_size = heads.num_heads * heads.head_dim
        qkv_size = q_size + 2 * heads.num_kv_heads * heads.head_dim
        gate_size = q_size if self.output_gate else 0
        # These two make a second copy of the projections.
        qkv_copies = 2 if self.wide_qk_norm or self.query_temperature else 1
        return Work(
            attention=heads,
            activation_size=qkv_copies * qkv_size + q_size + gate_size,
            largest_matrices=((qkv_size, hidden_size), (hidden_size, q_size)),
            all_reduces=int(self.tp_size > 1) * (2 if self.wide_qk_norm else 1),
        )

    def sharded(self, split: TensorParallel) -> Self:
        if self.heads.num_kv_heads % split.size or not split.allows(self.anchor):
            return self
        return replace(self, tp_size=split.size)


def read_heads(
    settings: Settings, layer: int, *, interleaved_rope: bool = False, key_suffix: str = ""
) -> Heads:
    """`interleaved_rope` is llama.cpp's normal RoPE type, and the default is its NeoX type.

    `key_suffix` is `_swa` where a file gives sliding-window layers their own sizes.
    """
    num_heads = settings.integer("attention.head_count", layer=layer)
    num_kv_heads = settings.integer("attention.head_count_kv", num_heads, layer)
    usual_head_dim = settings.hidden_size // num_heads
    head_dim = settings.integer(f"attention.key_length{key_suffix}", usual_head_dim)
    settings.require(f"attention.value_length{key_suffix}", head_dim)
    rotary_dim = settings.integer(f"rope.dimension_count{key_suffix}", head_dim)
    if num_heads % num_kv_heads or rotary_dim % 2 or not 0 < rotary_dim <= head_dim <= MAX_HEAD_DIM:
        raise settings.refusal(
            f"{num_heads} query and {num_kv_heads} key heads that turn {rotary_dim} of {head_dim}"
        )
    return Heads(
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        scale=head_dim**-0.5,
        rotary_dim=rotary_dim,
        interleaved_rope=interleaved_rope,
    )
