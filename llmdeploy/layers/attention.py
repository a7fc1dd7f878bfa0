"""Multi-head and grouped-query attention."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from llmdeploy.arch.blocks.attention import Attention
from llmdeploy.layers.batch import ForwardBatch
from llmdeploy.layers.paged_attention import attend, attention_metadata
from llmdeploy.layers.scope import Scope
from llmdeploy.layers.tensor_parallel import all_reduce, row_parallel_project
from llmdeploy.ops.interface import Ops
from pallas_kernels.operands import AttentionMetadata


class Metadata(NamedTuple):
    paged: AttentionMetadata
    query_scales: jax.Array | None  # float32 [tokens, 1]


def metadata(block: Attention, batch: ForwardBatch, ops: Ops) -> Metadata:
    paged = attention_metadata(block.cached_heads, block.rope, batch, ops)
    if block.bidirectional:
        paged = replace(paged, horizons=batch.start_position + batch.num_tokens - 1)
    if block.shares_kv:
        paged = replace(paged, read_only=True)
    query_scales = None
    temperature = block.query_temperature
    if temperature and batch.context > temperature.period:
        periods = batch.positions[:, None] // temperature.period
        query_scales = 1 + temperature.beta * jnp.log1p(periods.astype(jnp.float32))
    return Metadata(paged, query_scales)


def forward(block: Attention, scope: Scope, x: jax.Array, residual: jax.Array | None) -> jax.Array:
    heads = block.local_heads
    qkv = scope.project(x, *_projections(block, scope), norm=block.norm)
    if block.wide_qk_norm:
        qkv = _apply_wide_norms(block, scope, qkv)
    if scope.metadata.query_scales is not None:
        is_query = np.arange(qkv.shape[1]) < heads.num_heads * heads.head_dim
        qkv *= jnp.where(is_query, scope.metadata.query_scales, 1)
    head_norms = None
    if block.qk_norm:
        query_norm = scope.rms_norm("attn_q_norm")
        head_norms = (query_norm, query_norm if block.shares_kv else scope.rms_norm("attn_k_norm"))
    attended = attend(scope, qkv, heads, scope.metadata.paged, head_norms)
    if block.output_gate:
        attended *= jax.nn.sigmoid(scope.project(x, "attn_gate", norm=block.norm))
    return row_parallel_project(scope, attended, "attn_output", residual, block.tp_size)


def _projections(block: Attention, scope: Scope) -> list[str]:
    if block.shares_kv:
        return ["attn_q"]
    if scope.has("attn_qkv"):
        return ["attn_qkv"]
    return ["attn_q", "attn_k", "attn_v" if scope.has("attn_v") else "attn_k"]


def _apply_wide_norms(block: Attention, scope: Scope, qkv: jax.Array) -> jax.Array:
    """Each device holds only some heads, so the mean squares are taken over all devices."""
    q_weight = scope.weights["attn_q_norm.weight"]
    k_weight = scope.weights["attn_k_norm.weight"]
    q, k, v = jnp.split(qkv, [len(q_weight), len(q_weight) + len(k_weight)], 1)
    mean_squares = jnp.stack([(q * q).mean(1), (k * k).mean(1)], 1)
    mean_squares = all_reduce(mean_squares, block.tp_size) / block.tp_size
    factors = lax.rsqrt(mean_squares + scope.norm_eps)
    return jnp.concatenate([q * factors[:, :1] * q_weight, k * factors[:, 1:] * k_weight, v], 1)
