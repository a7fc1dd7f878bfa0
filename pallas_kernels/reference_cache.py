"""The paged KV cache in plain XLA: writing it, reading it, and which keys a query sees."""

from __future__ import annotations

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.heads import CACHE_BLOCK, PAGE_SIZE, CacheType, Heads
from pallas_kernels.operands import AttentionMetadata, HeadNorms, KVCache, RMSNorm


def rotate_and_cache(
    qkv: jax.Array, cache: KVCache, heads: Heads, at: AttentionMetadata, norms: HeadNorms | None
) -> tuple[jax.Array, KVCache]:
    """The queries [tokens, heads, size], and the cache with this step's keys and values."""
    split = qkv.reshape(len(qkv), -1, heads.head_dim)
    queries, keys, values = jnp.split(
        split, [heads.num_heads, heads.num_heads + heads.num_kv_heads], 1
    )
    if norms:
        queries, keys = norms[0](queries), norms[1](keys)
        values = RMSNorm(jnp.ones(1), norms[1].epsilon)(values) if heads.normed_values else values
    cos, sin, partners = at.cos[:, None], at.sin[:, None], np.array(heads.partners)
    queries, keys = (x * cos + x[..., partners] * sin for x in (queries, keys))
    rows = _flag_overflow(keys, values, heads, cache.kind)
    return queries, _write(cache, rows, at)


def _flag_overflow(keys: jax.Array, values: jax.Array, heads: Heads, kind: CacheType) -> jax.Array:
    """Rows [tokens, key heads, planes, size], in which what the cache cannot hold is a NaN key.

    That spoils exactly the queries that see the token. An infinite key could score minus infinity
    and be ignored. A NaN value would also spoil earlier tokens, whose weight for it is zero.
    """
    fits = jnp.abs(keys) <= kind.largest
    if heads.latent_dim:  # the key's first number is not part of its value
        flag = jnp.where(jnp.arange(heads.head_dim) == 0, jnp.nan, 0)
        return jnp.where(fits.all(-1, keepdims=True), keys, flag)[:, :, None]
    fits &= jnp.abs(values) <= kind.largest
    return jnp.stack([jnp.where(fits, keys, jnp.nan), jnp.where(fits, values, 0)], 2)


def first_page_seen(position: jax.Array, heads: Heads) -> jax.Array:
    if not heads.sliding_window:
        return jnp.zeros_like(position)
    return jnp.maximum(position - heads.sliding_window + 1, 0) // PAGE_SIZE


def is_visible(key: jax.Array, query: jax.Array, horizon: jax.Array, heads: Heads) -> jax.Array:
    """Whether the token at position `query` attends to that at position `key`."""
    reached = key <= jnp.maximum(query, horizon)
    return reached & (query - key < heads.sliding_window) if heads.sliding_window else reached


def _write(cache: KVCache, rows: jax.Array, at: AttentionMetadata) -> KVCache:
    """Stores rows [tokens, key heads, planes, size]."""
    page = jnp.where(jnp.arange(len(rows)) < at.live[0], at.slots // PAGE_SIZE, len(cache.data))
    offset = at.slots % PAGE_SIZE
    if cache.scales is not None:
        blocks, half = rows.reshape(*rows.shape[:-1], -1, CACHE_BLOCK), 1 << cache.kind.bits - 1
        low, high = blocks.min(-1), blocks.max(-1)
        scale = (jnp.where(high > -low, high, low) / -half).astype(jnp.float16)
        divisor = jnp.where(scale == 0, 1, scale)[..., None]
        codes = jnp.clip(jnp.round(blocks / divisor), -half, half - 1).astype(jnp.int8)
        if cache.kind.bits == 4:
            codes = codes[..., : CACHE_BLOCK // 2] & 15 | codes[..., CACHE_BLOCK // 2 :] << 4
        rows = codes.reshape(*rows.shape[:-1], -1)
        cache = replace(cache, scales=cache.scales.at[page, ..., offset].set(scale, mode="drop"))
    else:
        rows = rows.astype(cache.data.dtype)
    return replace(cache, data=cache.data.at[page, :, :, offset].set(rows, mode="drop"))


def read_pages(cache: KVCache, *index: jax.Array | int) -> jax.Array:
    """float32 [..., PAGE, size], by page, and if given then by key head and plane."""
    data = cache.data[index]
    if cache.scales is None:
        return data.astype(jnp.float32)
    scales = cache.scales[index].swapaxes(-1, -2).astype(jnp.float32)
    codes = data.reshape(*scales.shape, -1)
    if cache.kind.bits == 4:
        codes = jnp.concatenate([codes << 4 >> 4, codes >> 4], -1)
    return (codes * scales[..., None]).reshape(*data.shape[:-1], math.prod(codes.shape[-2:]))
