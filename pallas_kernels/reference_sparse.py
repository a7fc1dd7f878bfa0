"""DeepSeek sparse attention in plain XLA: the indexer, and attention to the keys that it selects.

A token is *deep* if it could see more than `top_k` keys. Only deep tokens are worked on here, a few
at a time, so a step without any runs neither loop. With float32 operands this is the reference, and
the gemm kernels use it with theirs.
"""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.gemm.products import Operand, gemm, to_operand
from pallas_kernels.heads import PAGE_SIZE, Heads
from pallas_kernels.operands import AttentionMetadata, KVCache, one_token_tiles
from pallas_kernels.reference import zeros_after
from pallas_kernels.reference_cache import read_pages, read_slots, rotate_and_cache
from pallas_kernels.sparse_sizes import INDEXER_PAGES_AT_ONCE, TOKENS_AT_ONCE


def select_keys(
    qkv: jax.Array,
    cache: KVCache,
    heads: Heads,
    metadata: AttentionMetadata,
    head_weights: jax.Array,
    top_k: int,
    dtype: str = "float32",
) -> tuple[jax.Array, KVCache]:
    """Caches the indexer's keys, and returns an `AttentionMetadata.selection` and the cache.

    A key scores sum(head_weights * relu(queries @ key)). Of equal scores, the earlier key wins.
    """
    queries, cache = rotate_and_cache(qkv, cache, heads, metadata, norms=None)
    _, _, positions, sequences = one_token_tiles(metadata).tiles[: len(qkv)].T
    chunk_pages = min(INDEXER_PAGES_AT_ONCE, metadata.page_table.shape[1])
    chunk_keys = chunk_pages * PAGE_SIZE

    def best_positions(tokens: jax.Array) -> jax.Array:
        query = to_operand(queries[tokens], dtype)
        position = positions[tokens, None]

        def add_chunk(i: jax.Array, best: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            page_indices = i * chunk_pages + jnp.arange(chunk_pages)
            pages = metadata.page_table.at[sequences[tokens, None], page_indices].get(mode="clip")
            keys = read_pages(cache, pages, 0, 0).reshape(len(tokens), chunk_keys, -1)
            by_head = jax.nn.relu(gemm(query, to_operand(keys, dtype)))
            scores = (by_head * head_weights[tokens, :, None]).sum(1)
            key_positions = jnp.broadcast_to(i * chunk_keys + jnp.arange(chunk_keys), scores.shape)
            # Even a NaN must rank above the keys that are not visible. And -0 must tie with 0.
            scores = jnp.where(scores == 0, 0, jnp.nan_to_num(scores))
            scores = jnp.where(key_positions <= position, scores, -jnp.inf)
            best_scores, chosen = lax.top_k(jnp.hstack([best[0], scores]), top_k)
            return best_scores, jnp.take_along_axis(jnp.hstack([best[1], key_positions]), chosen, 1)

        shape = (len(tokens), top_k)
        initial = (jnp.full(shape, -jnp.inf), jnp.zeros(shape, jnp.int32))
        return lax.fori_loop(0, position.max() // chunk_keys + 1, add_chunk, initial)[1]

    first_keys = zeros_after(queries, (len(qkv), top_k)).astype(jnp.int32) + jnp.arange(top_k)
    all_visible = jnp.minimum(first_keys, positions[:, None])
    selected = _update_deep_tokens(all_visible, best_positions, metadata, top_k)
    pages = metadata.page_table[sequences[:, None], selected // PAGE_SIZE]
    return pages * PAGE_SIZE + selected % PAGE_SIZE, cache


def without_deep_tokens(metadata: AttentionMetadata) -> AttentionMetadata:
    """Cuts the tiles down to the tokens that attend to all keys. It may leave any tile empty."""
    if metadata.selection is None:
        return metadata
    _, count, position, _ = metadata.tiles.T
    count = jnp.clip(metadata.selection.shape[1] - position, 0, count)
    return replace(metadata, tiles=jnp.asarray(metadata.tiles).at[:, 1].set(count))


def attend_deep_tokens(
    output: jax.Array,
    queries: jax.Array,
    cache: KVCache,
    heads: Heads,
    metadata: AttentionMetadata,
    dtype: str = "float32",
) -> jax.Array:
    """Fills in the rows of `output` that `without_deep_tokens` left out.

    `queries` is [tokens, num_heads, head_dim], after RoPE.
    """
    selection = metadata.selection
    if selection is None:
        return output

    def attend(tokens: jax.Array) -> jax.Array:
        keys = read_slots(cache, selection[tokens])
        scores = gemm(to_operand(queries[tokens], dtype), to_operand(keys, dtype))
        weights = Operand(jax.nn.softmax(scores * heads.scale).astype(dtype))
        values = to_operand(keys[..., -heads.latent_dim :], dtype, axis=-2)
        return gemm(weights, values, transposed=False).reshape(len(tokens), -1)

    return _update_deep_tokens(output, attend, metadata, top_k=selection.shape[1])


def _update_deep_tokens(
    rows: jax.Array,
    compute_rows: Callable[[jax.Array], jax.Array],
    metadata: AttentionMetadata,
    top_k: int,
) -> jax.Array:
    """Replaces each deep token's row. `compute_rows` is given the indices of a few such tokens."""
    _, count, position, _ = one_token_tiles(metadata).tiles[: len(rows)].T
    is_deep = (count > 0) & (position >= top_k)
    (deep_tokens,) = jnp.nonzero(is_deep, size=len(rows))
    num_deep = is_deep.sum()
    batch_size = min(TOKENS_AT_ONCE, len(rows))

    def update_batch(i: jax.Array, rows: jax.Array) -> jax.Array:
        # The last batch is filled up with repeats of its last token.
        tokens = deep_tokens[jnp.minimum(i * batch_size + jnp.arange(batch_size), num_deep - 1)]
        return rows.at[tokens].set(compute_rows(tokens))

    return lax.fori_loop(0, ceil_div(num_deep, batch_size), update_batch, rows)
