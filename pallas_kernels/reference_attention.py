"""Paged attention in plain XLA and float32, which every fast kernel is checked against."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.heads import PAGE_SIZE, Heads
from pallas_kernels.operands import AttentionMetadata, HeadNorms, KVCache
from pallas_kernels.reference import zeros_after
from pallas_kernels.reference_cache import (
    first_visible_page,
    is_visible,
    read_pages,
    rotate_and_cache,
)
from pallas_kernels.reference_sizes import PAGES_AT_ONCE
from pallas_kernels.reference_sparse import attend_deep_tokens, without_deep_tokens

_EXACT = lax.Precision.HIGHEST
_INITIAL_MAX = -1e30  # finite, so that a round without a visible key makes no NaN


def attend(
    qkv: jax.Array,
    cache: KVCache,
    heads: Heads,
    metadata: AttentionMetadata,
    sinks: jax.Array | None = None,
    norms: HeadNorms | None = None,
) -> tuple[jax.Array, KVCache]:
    """Applies the head norms and RoPE, writes the new keys and values to the cache, and attends.

    qkv is float32 [tokens, features], ordered as `Heads` says, and `sinks` is [num_heads]. Returns
    float32 [tokens, num_heads * v_head_dim] and the updated cache.
    """
    num_tokens = len(qkv)
    rotated, cache = rotate_and_cache(qkv, cache, heads, metadata, norms)
    first_token, count, position, sequence = without_deep_tokens(metadata).tiles.T
    offsets = jnp.arange(metadata.tile_tokens)
    tokens = jnp.where(offsets < count[:, None], first_token[:, None] + offsets, num_tokens)
    queries = rotated.at[tokens].get(mode="clip")
    queries = queries.reshape(*tokens.shape, heads.num_kv_heads, -1, heads.head_dim)
    horizon = 0 * position if metadata.horizons is None else metadata.horizons[sequence]
    out = _attend_tiles(
        queries,
        cache,
        heads,
        position=position,
        count=count,
        horizon=horizon,
        page_table=metadata.page_table[sequence],
        sinks=sinks,
    )
    result = zeros_after(out, (num_tokens, heads.num_heads * heads.v_head_dim))
    result = result.at[tokens].set(out.reshape(*tokens.shape, -1), mode="drop")
    return attend_deep_tokens(result, rotated, cache, heads, metadata), cache


def _attend_tiles(
    queries: jax.Array,
    cache: KVCache,
    heads: Heads,
    *,
    position: jax.Array,
    count: jax.Array,
    horizon: jax.Array,
    page_table: jax.Array,
    sinks: jax.Array | None,
) -> jax.Array:
    """An online softmax over a few pages at a time, for only as many as the sequences hold.

    `queries` is [tiles, tile tokens, KV heads, queries per KV head, head_dim]. The arguments from
    `position` to `page_table` have a row for each tile.
    """
    num_tiles = len(queries)
    leading = queries.shape[:-1]
    query_positions = position[:, None] + jnp.arange(queries.shape[1])
    first_page = first_visible_page(position, heads)
    last_key = jnp.maximum(position + count - 1, horizon)
    num_pages = jnp.where(count > 0, last_key // PAGE_SIZE + 1 - first_page, 0).max()

    def attend_pages(i: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        max_score, weight_sum, out = state
        page_indices = first_page[:, None] + i * PAGES_AT_ONCE + jnp.arange(PAGES_AT_ONCE)
        kv = read_pages(cache, jnp.take_along_axis(page_table, page_indices, 1, mode="clip"))
        kv = jnp.moveaxis(kv, 1, 3)
        kv = kv.reshape(num_tiles, heads.num_kv_heads, heads.planes, -1, heads.head_dim)
        key_positions = page_indices[..., None] * PAGE_SIZE + jnp.arange(PAGE_SIZE)
        key_positions = key_positions.reshape(num_tiles, 1, -1)
        scores = jnp.einsum("ntkgd,nksd->ntkgs", queries, kv[:, :, 0], precision=_EXACT)
        mask = is_visible(key_positions, query_positions[..., None], horizon[:, None, None], heads)
        scores = jnp.where(mask[:, :, None, None], scores * heads.scale, -jnp.inf)
        # What earlier sequences left in these pages may be anything, NaN included.
        is_written = (key_positions <= last_key[:, None, None])[..., None]
        values = jnp.where(is_written, kv[:, :, -1, :, -heads.v_head_dim :], 0)
        new_max = jnp.maximum(max_score, scores.max(-1))
        weights = jnp.exp(scores - new_max[..., None])
        rescale = jnp.exp(max_score - new_max)
        added = jnp.einsum("ntkgs,nksd->ntkgd", weights, values, precision=_EXACT)
        return new_max, weight_sum * rescale + weights.sum(-1), out * rescale[..., None] + added

    if sinks is None:
        max_score = jnp.full(leading, _INITIAL_MAX)
        weight_sum = jnp.full(leading, 0.0)
    else:  # a sink is the score of a key that every query sees, and whose value is zero
        max_score = jnp.broadcast_to(sinks.reshape(leading[2:]), leading)
        weight_sum = jnp.full(leading, 1.0)
    initial = (max_score, weight_sum, zeros_after(queries, (*leading, heads.v_head_dim)))
    num_rounds = ceil_div(num_pages, PAGES_AT_ONCE)
    _, weight_sum, out = lax.fori_loop(0, num_rounds, attend_pages, initial)
    return out / weight_sum[..., None]
