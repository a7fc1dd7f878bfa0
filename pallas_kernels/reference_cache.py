"""The paged KV cache in plain XLA: writing it, reading it, and which keys a query sees."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.heads import CACHE_BLOCK, PAGE_SIZE, CacheType, Heads
from pallas_kernels.operands import AttentionMetadata, HeadNorms, KVCache, RMSNorm


def rotate_and_cache(
    qkv: jax.Array,
    cache: KVCache,
    heads: Heads,
    metadata: AttentionMetadata,
    norms: HeadNorms | None,
) -> tuple[jax.Array, KVCache]:
    """Applies the head norms and RoPE, and writes this step's keys and values to the cache.

    Returns the queries [tokens, num_heads, head_dim] and the updated cache.
    """
    all_heads = qkv.reshape(len(qkv), -1, heads.head_dim)
    boundaries = [heads.num_heads, heads.num_heads + heads.num_kv_heads]
    queries, keys, values = jnp.split(all_heads, boundaries, 1)
    queries = rotate(norms[0](queries) if norms else queries, heads, metadata)
    if metadata.read_only:
        return queries, cache
    if norms:
        key_norm = norms[1]
        keys = key_norm(keys)
        if heads.normed_values:
            values = RMSNorm(jnp.ones(1), key_norm.epsilon)(values)
    rows = _flag_overflow(rotate(keys, heads, metadata), values, heads, cache.cache_type)
    return queries, _write(cache, rows, metadata)


def rotate(x: jax.Array, heads: Heads, metadata: AttentionMetadata) -> jax.Array:
    """Applies RoPE to x [tokens, heads, head_dim]."""
    partners = np.array(heads.rope_partners)
    return x * metadata.cos[:, None] + x[..., partners] * metadata.sin[:, None]


def _flag_overflow(
    keys: jax.Array, values: jax.Array, heads: Heads, cache_type: CacheType
) -> jax.Array:
    """Stacks keys and values to [tokens, KV heads, planes, head_dim], and marks any overflow.

    A token that the cache cannot hold gets a NaN key, which spoils exactly the queries that see
    it. An infinite key could score minus infinity and be ignored. A NaN value would also spoil
    earlier tokens, whose weight for it is zero.
    """
    fits = jnp.abs(keys) <= cache_type.max_magnitude
    if heads.latent_dim:  # the key's first feature is not part of its value
        nan_key = jnp.where(jnp.arange(heads.head_dim) == 0, jnp.nan, 0)
        return jnp.where(fits.all(-1, keepdims=True), keys, nan_key)[:, :, None]
    fits &= jnp.abs(values) <= cache_type.max_magnitude
    return jnp.stack([jnp.where(fits, keys, jnp.nan), jnp.where(fits, values, 0)], 2)


def first_visible_page(position: jax.Array, heads: Heads) -> jax.Array:
    """The index, within its sequence, of the first page that a query at `position` attends to."""
    if not heads.sliding_window:
        return jnp.zeros_like(position)
    return jnp.maximum(position - heads.sliding_window + 1, 0) // PAGE_SIZE


def is_visible(key: jax.Array, query: jax.Array, horizon: jax.Array, heads: Heads) -> jax.Array:
    """The attention mask: whether the token at position `query` attends to that at `key`."""
    visible = key <= jnp.maximum(query, horizon)
    if heads.sliding_window:
        visible = visible & (query - key < heads.sliding_window)
    if heads.symmetric_window:
        visible = visible & (key - query < heads.sliding_window)
    return visible


def _write(cache: KVCache, rows: jax.Array, metadata: AttentionMetadata) -> KVCache:
    """Stores rows [tokens, KV heads, planes, head_dim]. Padding goes out of bounds, and is lost."""
    is_live = jnp.arange(len(rows)) < metadata.live[0]
    page = jnp.where(is_live, metadata.slot_mapping // PAGE_SIZE, len(cache.data))
    offset = metadata.slot_mapping % PAGE_SIZE
    if cache.scales is None:
        rows = rows.astype(cache.data.dtype)
    else:
        rows, scales = _quantize(rows, cache.cache_type.bits)
        cache = replace(cache, scales=cache.scales.at[page, ..., offset].set(scales, mode="drop"))
    return replace(cache, data=cache.data.at[page, :, :, offset].set(rows, mode="drop"))


def _quantize(rows: jax.Array, bits: int) -> tuple[jax.Array, jax.Array]:
    """Returns int8 codes and float16 scales. A block's largest magnitude gets the lowest code."""
    blocks = rows.reshape(*rows.shape[:-1], -1, CACHE_BLOCK)
    code_limit = 1 << (bits - 1)
    low = blocks.min(-1)
    high = blocks.max(-1)
    scales = (jnp.where(high > -low, high, low) / -code_limit).astype(jnp.float16)
    divisors = jnp.where(scales == 0, 1, scales)[..., None]
    codes = jnp.clip(jnp.round(blocks / divisors), -code_limit, code_limit - 1).astype(jnp.int8)
    if bits == 4:
        codes = (codes[..., : CACHE_BLOCK // 2] & 0xF) | (codes[..., CACHE_BLOCK // 2 :] << 4)
    return codes.reshape(*rows.shape[:-1], -1), scales


def read_pages(cache: KVCache, *index: jax.Array | int) -> jax.Array:
    """Returns float32 [..., PAGE_SIZE, head_dim]. `index` is pages, then maybe KV head, plane."""
    scales = None if cache.scales is None else cache.scales[index].swapaxes(-1, -2)
    return _to_floats(cache.data[index], scales, cache.cache_type)


def read_slots(cache: KVCache, slots: jax.Array) -> jax.Array:
    """Returns float32 [..., head_dim]: single keys of the first KV head."""
    page, offset = jnp.divmod(slots, PAGE_SIZE)
    scales = None if cache.scales is None else cache.scales[page, 0, 0, :, offset]
    return _to_floats(cache.data[page, 0, 0, offset], scales, cache.cache_type)


def _to_floats(data: jax.Array, scales: jax.Array | None, cache_type: CacheType) -> jax.Array:
    if scales is None:
        return data.astype(jnp.float32)
    scales = scales.astype(jnp.float32)
    codes = data.reshape(*scales.shape, -1)
    if cache_type.bits == 4:  # the shifts extend each nibble's sign
        codes = jnp.concatenate([(codes << 4) >> 4, codes >> 4], -1)
    return (codes * scales[..., None]).reshape(*data.shape[:-1], math.prod(codes.shape[-2:]))
