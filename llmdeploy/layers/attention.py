"""Attention blocks. Each returns what its output projection takes, and the updated cache."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from llmdeploy.arch.config import Attention, LatentAttention, Rope
from llmdeploy.layers.scope import Scope
from pallas_kernels.heads import Heads
from pallas_kernels.operands import AttentionMetadata, KVCache


def rotation(
    heads: Heads, rope: Rope, positions: jax.Array, divisors: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The cosines and signed sines of `AttentionMetadata`, from positions [tokens, 1 or 3 axes]."""
    index, half = np.arange(heads.head_dim), heads.rotary_dim // 2
    pair = np.minimum(index // 2, half - 1) if heads.interleaved_rope else index % half
    frequencies = jnp.asarray(rope.frequencies(heads.rotary_dim), jnp.float32)
    if rope.divided and divisors is not None:
        frequencies /= divisors
    own = positions[:, rope.axes(heads.rotary_dim)[pair]] if positions.shape[1] > 1 else positions
    angles, signs = own * frequencies[pair], np.sign(index - heads.partners)
    cos = jnp.where(signs != 0, rope.magnitude * jnp.cos(angles), 1)
    return cos, jnp.sin(angles) * (rope.magnitude * signs).astype(np.float32)


def attention(
    s: Scope, mixer: Attention, x: jax.Array, cache: KVCache, at: AttentionMetadata
) -> tuple[jax.Array, KVCache]:
    separate = "attn_q", "attn_k", "attn_v" if s.has("attn_v") else "attn_k"
    qkv = s.project(x, *("attn_qkv",) if s.has("attn_qkv") else separate, norm="attn_norm")
    norms = (s.norm("attn_q_norm"), s.norm("attn_k_norm")) if mixer.head_norms else None
    mixed, cache = s.ops.attend(qkv, cache, mixer.heads, at, s.vector("attn_sinks.weight"), norms)
    if mixer.gated:
        mixed *= jax.nn.sigmoid(s.project(x, "attn_gate", norm="attn_norm"))
    return mixed, cache


def latent_attention(
    s: Scope, mixer: LatentAttention, x: jax.Array, cache: KVCache, at: AttentionMetadata
) -> tuple[jax.Array, KVCache]:
    heads, first = mixer.heads, "attn_q_a" if mixer.query_rank else "attn_q"
    both = s.project(x, first, "attn_kv_a_mqa", norm="attn_norm")
    queries = both[:, : -heads.head_dim]
    latent = both[:, -heads.head_dim : -heads.rotary_dim]
    key_rotary = both[:, -heads.rotary_dim :]
    if mixer.query_rank:
        queries = s.project(queries, "attn_q_b", norm="attn_q_a_norm")
    plain, rotary = jnp.split(queries.reshape(len(x), heads.num_heads, -1), [mixer.plain_size], 2)
    absorbed = s.ops_for("attn_k_b").project_heads(plain, s.linear("attn_k_b"), s.live)
    queries = jnp.concatenate([rotary, absorbed], 2)
    qk = jnp.concatenate(
        [queries.reshape(len(x), -1), key_rotary, s.norm("attn_kv_a_norm")(latent)], 1
    )
    mixed, cache = s.ops.attend(qk, cache, heads, at, None, None)
    mixed = mixed.reshape(len(x), heads.num_heads, -1)
    values = s.ops_for("attn_v_b").project_heads(mixed, s.linear("attn_v_b"), s.live)
    return values.reshape(len(x), -1), cache
