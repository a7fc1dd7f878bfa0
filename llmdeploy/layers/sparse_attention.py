"""DeepSeek sparse attention: the indexer selects each token's keys, for latent attention."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from llmdeploy.arch.blocks.sparse_attention import INDEXER_STATE, SELECTION, SparseLatentAttention
from llmdeploy.layers import latent_attention
from llmdeploy.layers.batch import ForwardBatch
from llmdeploy.layers.paged_attention import attention_metadata
from llmdeploy.layers.scope import Scope, without_prefix
from llmdeploy.ops.interface import Ops
from pallas_kernels.heads import Heads
from pallas_kernels.operands import AttentionMetadata, KVCache

_KEY_NORM_EPS = 1e-6  # no file states it


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparseMetadata:
    attention: AttentionMetadata
    indexer: AttentionMetadata | None
    # int32 [1]: the tokens up to the last that has more keys than it may attend to. Only such
    # tokens need the indexer's queries.
    live_queries: jax.Array


def metadata(block: SparseLatentAttention, batch: ForwardBatch, ops: Ops) -> SparseMetadata:
    heads = block.indexer
    is_deep = (batch.num_tokens > 0) & (batch.start_position + batch.num_tokens > block.top_k)
    return SparseMetadata(
        attention=latent_attention.metadata(block, batch, ops),
        indexer=attention_metadata(heads, block.rope, batch, ops) if heads else None,
        live_queries=jnp.where(is_deep, batch.sequence_ends, 0).max(keepdims=True),
    )


def forward(
    block: SparseLatentAttention, scope: Scope, x: jax.Array, residual: jax.Array | None
) -> jax.Array:
    q, kv = latent_attention.project_down(block, scope, x)
    if block.indexer:
        scope.shared[SELECTION] = _select_keys(block, block.indexer, scope, x, q)
    latent_scope = replace(
        scope,
        state={name: x for name, x in scope.state.items() if not name.startswith(INDEXER_STATE)},
        metadata=replace(scope.metadata.attention, selection=scope.shared[SELECTION]),
    )
    result = latent_attention.attend_and_project(block, latent_scope, q, kv, residual)
    scope.state.update(latent_scope.state)
    return result


def _select_keys(
    block: SparseLatentAttention, heads: Heads, scope: Scope, x: jax.Array, q: jax.Array
) -> jax.Array:
    """The models also scale the scores by positive constants, which change no selection."""
    projected = scope.project(x, "indexer.attn_k", "indexer.proj", norm="attn_norm")
    key, head_weights = jnp.split(projected, [heads.head_dim], 1)
    key = replace(scope, norm_eps=_KEY_NORM_EPS).layer_norm("indexer.k_norm", key)
    query_scope = replace(
        latent_attention.with_latent_eps(block, scope), live=scope.metadata.live_queries
    )
    queries = query_scope.project(q, "indexer.attn_q_b", norm="attn_q_a_norm")

    arrays = without_prefix(scope.state, INDEXER_STATE)
    selection, cache = scope.ops.select_keys(
        jnp.concatenate([queries, key], 1),
        KVCache(scope.cache_type, **arrays),
        heads,
        scope.metadata.indexer,
        head_weights,
        block.top_k,
    )
    scope.state.update({INDEXER_STATE + name: getattr(cache, name) for name in arrays})
    return selection
