"""Paged attention as batched GEMMs over chunks of the KV cache, with an online softmax.

From qkv [tokens, (query heads + key heads + value heads) * head_dim] it computes float32 [tokens,
num_heads * v_head_dim]. Only pages that hold visible tokens are gathered.

In prefill, a loop takes one tile of queries at a time, and an inner loop takes its chunks of keys.
In decode, the chunks of all sequences go into one list, which is run in batches. So a long sequence
costs the others nothing, and a batch fills the GPU.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.gemm import sizes
from pallas_kernels.gemm.attention_chunks import (
    QueryTiles,
    SoftmaxState,
    attend_chunks,
    attention_operand,
    select_chunks,
)
from pallas_kernels.gemm.products import Operand
from pallas_kernels.heads import PAGE_SIZE, Heads
from pallas_kernels.operands import AttentionMetadata, HeadNorms, KVCache, cut_into_tiles
from pallas_kernels.reference import zeros_after
from pallas_kernels.reference_cache import rotate_and_cache
from pallas_kernels.reference_sparse import attend_deep_tokens, without_deep_tokens


def attend(
    dtype: str,
    qkv: jax.Array,
    cache: KVCache,
    heads: Heads,
    metadata: AttentionMetadata,
    sinks: jax.Array | None,
    norms: HeadNorms | None,
) -> tuple[jax.Array, KVCache]:
    """`reference.attend`, where `dtype` is the type of the GEMMs' operands."""
    rotated, cache = rotate_and_cache(qkv, cache, heads, metadata, norms)
    output = _attend_densely(dtype, rotated, cache, heads, without_deep_tokens(metadata), sinks)
    return attend_deep_tokens(output, rotated, cache, heads, metadata, dtype), cache


def _attend_densely(
    dtype: str,
    rotated: jax.Array,
    cache: KVCache,
    heads: Heads,
    metadata: AttentionMetadata,
    sinks: jax.Array | None,
) -> jax.Array:
    num_tokens = len(rotated)
    rotated = rotated.reshape(num_tokens, heads.num_kv_heads, -1, heads.head_dim)
    if cache.data.dtype == jnp.float16:  # an infinite query could score minus infinity unnoticed
        rotated = jnp.where(jnp.abs(rotated) <= cache.cache_type.max_magnitude, rotated, jnp.nan)
    queries = attention_operand(rotated, cache, dtype, axis=-1)
    tiles = _query_tiles(metadata)
    layer = _LayerAttention(cache, heads, metadata, sinks)
    if metadata.tile_tokens == 1:  # then tile i is token i
        tiles = jax.tree.map(lambda field: field[:num_tokens], tiles)
        return layer.decode(queries, tiles)

    output = layer.prefill(queries, tiles)
    # Only a sequence's last tile can have a single token, so each sequence has at most one.
    is_single = tiles.num_tokens == 1
    is_single &= tiles.sequence == jnp.arange(len(metadata.page_table))[:, None]
    singles = jax.tree.map(lambda field: jnp.where(is_single, field, 0).sum(1), tiles)
    single_queries = jax.tree.map(lambda array: array[singles.first_token], queries)
    single_outputs = layer.decode(single_queries, singles)
    rows = jnp.where(singles.num_tokens > 0, singles.first_token, num_tokens)
    return output.at[rows].set(single_outputs, mode="drop")


def _query_tiles(metadata: AttentionMetadata) -> QueryTiles:
    first_token, num_tokens, first_position, sequence = metadata.tiles.T
    if metadata.horizons is None:
        horizon = jnp.zeros_like(first_position)
    else:
        horizon = metadata.horizons[sequence]
    return QueryTiles(first_token, num_tokens, first_position, sequence, horizon)


@dataclass(frozen=True)
class _LayerAttention:
    """One layer's attention in one step, once the new keys and values are in the cache."""

    cache: KVCache
    heads: Heads
    metadata: AttentionMetadata
    sinks: jax.Array | None

    def prefill(self, queries: Operand, tiles: QueryTiles) -> jax.Array:
        """The outputs [tokens, features], filled in for the tiles that have several tokens."""
        heads, page_table = self.heads, self.metadata.page_table
        num_tokens, tile_tokens = len(queries.values), self.metadata.tile_tokens
        chunk_pages = min(sizes.PREFILL_PAGES, page_table.shape[1])
        is_prefill = tiles.num_tokens > 1
        (prefill_tiles,) = jnp.nonzero(is_prefill, size=len(is_prefill))

        def attend_tile(i: jax.Array, output: jax.Array) -> jax.Array:
            tile: QueryTiles = jax.tree.map(lambda field: field[prefill_tiles[i]][None], tiles)
            is_token = jnp.arange(tile_tokens) < tile.num_tokens
            rows = jnp.where(is_token, tile.first_token + jnp.arange(tile_tokens), num_tokens)

            def gather_tile(array: jax.Array) -> jax.Array:
                by_head = array.at[rows].get(mode="clip").swapaxes(0, 1)
                num_queries = tile_tokens * heads.queries_per_kv
                return by_head.reshape(1, heads.num_kv_heads, num_queries, -1)

            tile_queries = jax.tree.map(gather_tile, queries)

            def add_chunk(chunk_index: jax.Array, state: SoftmaxState) -> SoftmaxState:
                chunk = select_chunks(
                    heads,
                    page_table,
                    tile,
                    page_offset=chunk_index * chunk_pages,
                    chunk_pages=chunk_pages,
                    tile_tokens=tile_tokens,
                )
                return state.merge(attend_chunks(tile_queries, self.cache, heads, chunk))

            num_chunks = ceil_div(tile.num_visible_pages(heads)[0], chunk_pages)
            state = lax.fori_loop(0, num_chunks, add_chunk, SoftmaxState.empty(tile_queries, heads))
            by_head = state.normalize(self.sinks).reshape(heads.num_kv_heads, tile_tokens, -1)
            by_token = by_head.swapaxes(0, 1).reshape(tile_tokens, -1)
            return output.at[rows].set(by_token, mode="drop")

        zeros = zeros_after(queries.values, (num_tokens, heads.num_heads * heads.v_head_dim))
        return lax.fori_loop(0, is_prefill.sum(), attend_tile, zeros)

    def decode(self, queries: Operand, tiles: QueryTiles) -> jax.Array:
        """The outputs [tiles, features] for tiles of at most one token, given a query for each."""
        heads, page_table = self.heads, self.metadata.page_table
        num_tiles = len(tiles.num_tokens)
        max_pages = page_table.shape[1]
        if heads.sliding_window and self.metadata.horizons is None:
            max_pages = min(max_pages, ceil_div(heads.sliding_window - 1, PAGE_SIZE) + 1)
        chunk_pages = min(sizes.DECODE_PAGES, max_pages)
        max_chunks = num_tiles * ceil_div(max_pages, chunk_pages)
        small_batch, large_batch = (
            min(batch_size, max_chunks) for batch_size in sizes.decode_batch_sizes(heads, num_tiles)
        )

        # The list of chunks depends on no layer's values, so XLA computes it once in each step.
        chunk_table = cut_into_tiles(
            tiles.num_visible_pages(heads), chunk_pages, max_chunks * chunk_pages
        )
        chunk_tiles, page_offsets, page_counts = (
            jnp.pad(column[:max_chunks], (0, -max_chunks % large_batch)) for column in chunk_table
        )
        tile_of_chunk = jax.tree.map(lambda field: field[chunk_tiles], tiles)
        chunks = select_chunks(
            heads,
            page_table,
            tile_of_chunk._replace(num_tokens=jnp.minimum(page_counts, 1)),  # masks unused chunks
            page_offset=page_offsets,
            chunk_pages=chunk_pages,
            tile_tokens=1,
        )
        num_chunks = (page_counts > 0).sum()

        def attend_batch(start: jax.Array | int, batch_size: int) -> SoftmaxState:
            batch_tiles, batch_chunks = jax.tree.map(
                lambda array: lax.dynamic_slice_in_dim(array, start, batch_size),
                (chunk_tiles, chunks),
            )
            batch_queries = jax.tree.map(lambda array: array[batch_tiles], queries)
            states = attend_chunks(batch_queries, self.cache, heads, batch_chunks)
            return states.merge_by_tile(batch_tiles, num_tiles)

        def run_one_batch(batch_size: int) -> jax.Array:
            return attend_batch(0, batch_size).normalize(self.sinks).reshape(num_tiles, -1)

        def run_all_batches() -> jax.Array:
            def add_batch(i: jax.Array, state: SoftmaxState) -> SoftmaxState:
                return state.merge(attend_batch(i * large_batch, large_batch))

            num_batches = ceil_div(num_chunks, large_batch)
            state = lax.fori_loop(0, num_batches, add_batch, SoftmaxState.empty(queries, heads))
            return state.normalize(self.sinks).reshape(num_tiles, -1)

        # On ROCm, the host waits for the GPU at every branch and every iteration of a loop. So most
        # contexts take one branch and no loop, and a short sliding window takes neither.
        batch_sizes = sorted({small_batch, large_batch})
        branches: list[Callable[[], jax.Array]] = [partial(run_one_batch, n) for n in batch_sizes]
        if max_chunks > large_batch:
            branches.append(run_all_batches)
        first_that_fits = (num_chunks > jnp.array(batch_sizes)).sum()
        return lax.switch(first_that_fits, branches)
