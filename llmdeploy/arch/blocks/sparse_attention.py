"""DeepSeek sparse attention (DSA): latent attention to only the `top_k` keys that an indexer picks.

The "lightning indexer" is a small attention without values, which has a paged cache of its own.
Under tensor parallelism every device runs all of it, and so makes the same selection.
"""

from dataclasses import dataclass, replace

from llmdeploy.arch.blocks.latent_attention import LatentAttention
from llmdeploy.arch.state import StateSpec, kv_cache_specs
from llmdeploy.arch.tensor_list import TensorList
from llmdeploy.arch.work import Work
from pallas_kernels.heads import CacheType, Heads

INDEXER_STATE = "indexer_"  # begins the names of the arrays of the indexer's cache
SELECTION = "selection"  # in `Scope.shared`
_INDEXER_MATRICES = ("indexer.attn_q_b", "indexer.attn_k", "indexer.proj")


@dataclass(frozen=True, kw_only=True)
class SparseLatentAttention(LatentAttention):
    top_k: int
    indexer: Heads | None  # without one, it uses the selection of the last layer that has one

    @property
    def shared_inputs(self) -> tuple[str, ...]:
        return () if self.indexer else (SELECTION,)

    def declare_tensors(self, tensors: TensorList) -> None:
        super().declare_tensors(tensors)
        if self.indexer is None:  # some files repeat the earlier layer's tensors here
            for name in (*_INDEXER_MATRICES, "indexer.k_norm"):
                tensors.unused(f"{name}.weight")
            tensors.unused("indexer.k_norm.bias")
            return
        num_heads, head_dim = self.indexer.num_heads, self.indexer.head_dim
        tensors.linear("indexer.attn_q_b", (num_heads * head_dim, self.q_lora_rank))
        tensors.linear("indexer.attn_k", (head_dim, tensors.hidden_size))
        tensors.norm("indexer.k_norm", head_dim, bias=True)
        tensors.linear("indexer.proj", (num_heads, tensors.hidden_size))

    def state(self, cache_type: CacheType, draft_tokens: int) -> dict[str, StateSpec]:
        specs = super().state(cache_type, draft_tokens)
        if self.indexer:
            for name, spec in kv_cache_specs(self.indexer, cache_type).items():
                specs[INDEXER_STATE + name] = spec
        return specs

    def work(self, hidden_size: int) -> Work:
        work = replace(super().work(hidden_size), top_k=self.top_k)
        if self.indexer is None:
            return work
        queries = (self.indexer.num_heads * self.indexer.head_dim, self.q_lora_rank)
        return replace(
            work,
            indexer=self.indexer,
            largest_matrices=(*work.largest_matrices, queries),
            extra_launch_fraction=work.extra_launch_fraction + 0.8,
            extra_gemm_launches=work.extra_gemm_launches + 10,
        )
