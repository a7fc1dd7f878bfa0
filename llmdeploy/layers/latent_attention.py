"""Multi-head latent attention (MLA), with the key projection absorbed into the queries."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from llmdeploy.arch.blocks.latent_attention import LatentAttention
from llmdeploy.layers.batch import ForwardBatch
from llmdeploy.layers.paged_attention import attend, attention_metadata
from llmdeploy.layers.scope import Scope
from llmdeploy.layers.tensor_parallel import (
    row_parallel_project,
)
from llmdeploy.ops.interface import Ops
from pallas_kernels.operands import AttentionMetadata


def metadata(block: LatentAttention, batch: ForwardBatch, ops: Ops) -> AttentionMetadata:
    return attention_metadata(block.local_heads, block.rope, batch, ops)


def forward(
    block: LatentAttention, scope: Scope, x: jax.Array, residual: jax.Array | None
) -> jax.Array:
    q, kv = project_down(block, scope, x)
    return attend_and_project(block, scope, q, kv, residual)


def project_down(block: LatentAttention, scope: Scope, x: jax.Array) -> list[jax.Array]:
    """The queries, of low rank if they have one, and the latent with the key's rotary part."""
    first_q = "attn_q_a" if block.q_lora_rank else "attn_q"
    projected = scope.project(x, first_q, "attn_kv_a_mqa", norm="attn_norm")
    return jnp.split(projected, [projected.shape[1] - block.heads.head_dim], 1)


def with_latent_eps(block: LatentAttention, scope: Scope) -> Scope:
    """The scope for the norms of what `project_down` returns."""
    return replace(scope, norm_eps=block.latent_norm_eps or scope.norm_eps)


def attend_and_project(
    block: LatentAttention, scope: Scope, q: jax.Array, kv: jax.Array, residual: jax.Array | None
) -> jax.Array:
    heads = block.local_heads
    num_tokens = len(q)
    scope = with_latent_eps(block, scope)
    latent, k_rope = jnp.split(kv, [heads.latent_dim], 1)
    if block.q_lora_rank:
        q = scope.project(q, "attn_q_b", norm="attn_q_a_norm")
    q = q.reshape(num_tokens, heads.num_heads, -1)
    q_nope, q_rope = jnp.split(q, [block.qk_nope_head_dim], 2)

    q = jnp.concatenate([q_rope, _project_each_head(scope, q_nope, "attn_k_b")], 2)
    latent = scope.rms_norm("attn_kv_a_norm")(latent)
    qk = jnp.concatenate([q.reshape(num_tokens, -1), k_rope, latent], 1)
    attended = attend(scope, qk, heads, scope.metadata).reshape(num_tokens, heads.num_heads, -1)

    values = _project_each_head(scope, attended, "attn_v_b").reshape(num_tokens, -1)
    return row_parallel_project(scope, values, "attn_output", residual, block.tp_size)


def _project_each_head(scope: Scope, x: jax.Array, name: str) -> jax.Array:
    return scope.ops_for_all(name).project_heads(x, scope.linear(name), scope.live)
