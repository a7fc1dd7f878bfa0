"""Attention as batched GEMMs over chunks of the KV cache, for only the pages that hold tokens.

A tile of several tokens walks its own keys. Lone tokens, as in decoding, pool theirs in one list of
chunks, so a long sequence costs its neighbours nothing and a batch fills the GPU.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gemm import sizes
from pallas_kernels.gemm.products import Operand, gemm, to_operand
from pallas_kernels.heads import PAGE_SIZE, Heads
from pallas_kernels.operands import AttentionMetadata, HeadNorms, KVCache, cut_into_tiles
from pallas_kernels.reference import zeros_after
from pallas_kernels.reference_cache import (
    first_page_seen,
    is_visible,
    read_pages,
    rotate_and_cache,
)

_NO_SCORE = -1e30  # finite, so that a query which sees nothing in a chunk gets weights of zero


class Tiles(NamedTuple):
    """Runs of tokens within one sequence. Each field is int32 [tiles]."""

    first: jax.Array
    length: jax.Array
    position: jax.Array
    sequence: jax.Array
    horizon: jax.Array


class Chunks(NamedTuple):
    """Runs of pages that a tile attends to."""

    pages: jax.Array  # int32 [chunks, pages of a chunk]
    visible: jax.Array  # bool [chunks, tokens of a tile, keys of a chunk]


class Softmax(NamedTuple):
    """Attention to some of the keys, not yet normalized: [..., key heads, queries, 1 or size]."""

    top: jax.Array
    total: jax.Array
    out: jax.Array

    def joined(self, other: Softmax) -> Softmax:
        top = jnp.maximum(self.top, other.top)
        mine, theirs = jnp.exp(self.top - top), jnp.exp(other.top - top)
        total = self.total * mine + other.total * theirs
        return Softmax(top, total, self.out * mine + other.out * theirs)

    def result(self, sinks: jax.Array | None) -> jax.Array:
        if sinks is None:
            return self.out / self.total
        keys, queries = self.top.shape[-3:-1]
        sinks = sinks.reshape(keys, -1, 1)
        sinks = jnp.tile(sinks, (1, queries // sinks.shape[1], 1))
        return self.out / (self.total + jnp.exp(sinks - self.top))


def attend(
    dtype: str,
    qkv: jax.Array,
    cache: KVCache,
    heads: Heads,
    at: AttentionMetadata,
    sinks: jax.Array | None,
    norms: HeadNorms | None,
) -> tuple[jax.Array, KVCache]:
    """`reference.attend`, where `dtype` is that of the GEMMs' operands."""
    rotated, cache = rotate_and_cache(qkv, cache, heads, at, norms)
    rotated = rotated.reshape(len(qkv), heads.num_kv_heads, -1, heads.head_dim)
    if cache.data.dtype == jnp.float16:  # an infinite query could score minus infinity unnoticed
        rotated = jnp.where(jnp.abs(rotated) <= cache.kind.largest, rotated, jnp.nan)
    queries = _operand(rotated, cache, dtype, -1)
    first, count, position, sequence = at.tiles.T
    horizon = jnp.zeros_like(position) if at.horizons is None else at.horizons[sequence]
    tiles = Tiles(first, count, position, sequence, horizon)
    if at.tile_tokens == 1:  # so tile i is token i
        tiles = jax.tree.map(lambda field: field[: len(qkv)], tiles)
        return _attend_lone(queries, cache, heads, at, tiles, sinks), cache

    result = _attend_tiles(queries, cache, heads, at, tiles, sinks)
    # Only a sequence's last tile can be a lone token.
    is_lone = (count == 1) & (sequence == jnp.arange(len(at.pages))[:, None])
    lone = jax.tree.map(lambda field: jnp.where(is_lone, field, 0).sum(1), tiles)
    queries = jax.tree.map(lambda array: array[lone.first], queries)
    out = _attend_lone(queries, cache, heads, at, lone, sinks)
    return result.at[jnp.where(lone.length > 0, lone.first, len(qkv))].set(out, mode="drop"), cache


def _attend_tiles(
    queries: Operand,
    cache: KVCache,
    heads: Heads,
    at: AttentionMetadata,
    tiles: Tiles,
    sinks: jax.Array | None,
) -> jax.Array:
    """The results [tokens, features] of the tiles that have several tokens."""
    tokens, size = len(queries.values), at.tile_tokens
    pages_at_once = min(sizes.PREFILL_PAGES, at.pages.shape[1])
    is_wanted = tiles.length > 1
    order = jnp.nonzero(is_wanted, size=len(is_wanted))[0]

    def add_tile(i: jax.Array, result: jax.Array) -> jax.Array:
        tile: Tiles = jax.tree.map(lambda field: field[order[i]][None], tiles)
        rows = jnp.where(jnp.arange(size) < tile.length, tile.first + jnp.arange(size), tokens)

        def gathered(array: jax.Array) -> jax.Array:
            own = array.at[rows].get(mode="clip").swapaxes(0, 1)
            return own.reshape(1, heads.num_kv_heads, size * heads.queries_per_kv, -1)

        own = jax.tree.map(gathered, queries)

        def add_chunk(j: jax.Array, state: Softmax) -> Softmax:
            chunk = _chunks(heads, at.pages, tile, j * pages_at_once, pages_at_once, size)
            return state.joined(_softmax(own, cache, heads, chunk))

        chunks = -(-_pages_seen(heads, tile)[0] // pages_at_once)
        out = lax.fori_loop(0, chunks, add_chunk, _nothing(own, heads)).result(sinks)
        out = out.reshape(heads.num_kv_heads, size, -1).swapaxes(0, 1).reshape(size, -1)
        return result.at[rows].set(out, mode="drop")

    empty = zeros_after(queries.values, (tokens, heads.num_heads * heads.v_head_dim))
    return lax.fori_loop(0, is_wanted.sum(), add_tile, empty)


def _attend_lone(
    queries: Operand,
    cache: KVCache,
    heads: Heads,
    at: AttentionMetadata,
    tiles: Tiles,
    sinks: jax.Array | None,
) -> jax.Array:
    """The results [tiles, features] of tiles of at most one token, with a query for each."""
    count, pages = len(tiles.length), at.pages
    most_pages = pages.shape[1]
    if heads.sliding_window and at.horizons is None:
        most_pages = min(most_pages, -(-(heads.sliding_window - 1) // PAGE_SIZE) + 1)
    size = min(sizes.DECODE_PAGES, most_pages)
    most = count * -(-most_pages // size)
    small, large = (min(batch, most) for batch in sizes.decode_batches(heads, count))
    # The list depends on no layer's values, so XLA makes it once for each step.
    owner, offset, held = cut_into_tiles(_pages_seen(heads, tiles), size, most * size)
    owner, offset, held = (jnp.pad(a[:most], (0, -most % large)) for a in (owner, offset, held))
    owners = jax.tree.map(lambda field: field[owner], tiles)._replace(length=jnp.minimum(held, 1))
    listed = owner, _chunks(heads, pages, owners, offset, size, 1)

    def batch(start: jax.Array | int, length: int) -> Softmax:
        own, chunks = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, length), listed)
        parts = _softmax(jax.tree.map(lambda array: array[own], queries), cache, heads, chunks)
        return _joined_by_owner(parts, own, count)

    def one_batch(length: int) -> jax.Array:
        return batch(0, length).result(sinks).reshape(count, -1)

    def all_batches() -> jax.Array:
        def add_batch(i: jax.Array, state: Softmax) -> Softmax:
            return state.joined(batch(i * large, large))

        state = lax.fori_loop(0, -(-needed // large), add_batch, _nothing(queries, heads))
        return state.result(sinks).reshape(count, -1)

    # On ROCm, the host waits for the GPU at every branch and at every turn of a loop. So most
    # contexts take one branch and no loop, and a short window takes neither.
    needed, lengths = (held > 0).sum(), sorted({small, large})
    branches: list[Callable[[], jax.Array]] = [partial(one_batch, length) for length in lengths]
    if most > large:
        branches.append(all_batches)
    return lax.switch((needed > jnp.array(lengths)).sum(), branches)


def _last_key(tiles: Tiles) -> jax.Array:
    last = jnp.maximum(tiles.position + tiles.length - 1, tiles.horizon)
    return jnp.where(tiles.length > 0, last, -1)


def _pages_seen(heads: Heads, tiles: Tiles) -> jax.Array:
    return jnp.maximum(
        _last_key(tiles) // PAGE_SIZE + 1 - first_page_seen(tiles.position, heads), 0
    )


def _chunks(
    heads: Heads, pages: jax.Array, tiles: Tiles, offset: jax.Array, size: int, tokens: int
) -> Chunks:
    """For each tile of `tokens`, `size` pages from `offset` past the first that it sees."""
    first, last_key = first_page_seen(tiles.position, heads) + offset, _last_key(tiles)
    # Past its end a chunk repeats one page, which is then read from the GPU's cache.
    last_page = jnp.maximum(last_key // PAGE_SIZE, 0)
    index = jnp.minimum(first[:, None] + jnp.arange(size), last_page[:, None])
    key = (first * PAGE_SIZE)[:, None, None] + jnp.arange(size * PAGE_SIZE)
    query = tiles.position[:, None, None] + jnp.arange(tokens)[:, None]
    visible = is_visible(key, query, tiles.horizon[:, None, None], heads)
    return Chunks(pages[tiles.sequence[:, None], index], visible & (key <= last_key[:, None, None]))


def _softmax(queries: Operand, cache: KVCache, heads: Heads, chunks: Chunks) -> Softmax:
    """Queries [chunks, key heads, tokens * group, size] attend, each to its own chunk."""
    dtype = queries.values.dtype.name

    def read(plane: int) -> jax.Array:
        held = read_pages(
            cache, chunks.pages[:, None], jnp.arange(heads.num_kv_heads)[:, None], plane
        )
        return held.reshape(len(held), heads.num_kv_heads, -1, heads.head_dim)

    scores = gemm(queries, _operand(read(0), cache, dtype, -1)) * heads.scale
    scores = jnp.where(
        jnp.repeat(chunks.visible, heads.queries_per_kv, 1)[:, None], scores, -jnp.inf
    )
    top = scores.max(-1, keepdims=True, initial=_NO_SCORE)
    weights = jnp.exp(scores - top)
    # What earlier sequences left in these pages may be anything.
    values = read(heads.planes - 1)[..., -heads.v_head_dim :]
    values = jnp.where(chunks.visible.any(1)[:, None, :, None], values, 0)
    out = gemm(Operand(weights.astype(dtype)), _operand(values, cache, dtype, -2), transposed=False)
    return Softmax(top, weights.sum(-1, keepdims=True), out)


def _operand(x: jax.Array, cache: KVCache, dtype: str, axis: int) -> Operand:
    """With a float16 cache, attention has float16's range, and saves the launches that scale."""
    if cache.data.dtype == jnp.float16:
        return Operand(x.astype(dtype))
    return to_operand(x, dtype, axis)


def _joined_by_owner(parts: Softmax, owner: jax.Array, count: int) -> Softmax:
    """Selects instead of multiplying by zero, so that a NaN stays within its own sequence."""
    is_own = (owner == jnp.arange(count)[:, None])[..., None, None, None]
    top = jnp.where(is_own, parts.top, _NO_SCORE).max(1)
    fade = jnp.exp(parts.top - top[:, None])
    total, out = (jnp.where(is_own, x * fade, 0).sum(1) for x in (parts.total, parts.out))
    return Softmax(top, total, out)


def _nothing(queries: Operand, heads: Heads) -> Softmax:
    lead = queries.values.shape[:-1]
    out = zeros_after(queries.values, (*lead, heads.v_head_dim))
    return Softmax(jnp.full((*lead, 1), _NO_SCORE), jnp.zeros((*lead, 1)), out)
