"""Attention to one chunk of the KV cache as two batched GEMMs, and the merging of such results."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.gemm.products import Operand, gemm, to_operand
from pallas_kernels.heads import PAGE_SIZE, Heads
from pallas_kernels.operands import KVCache
from pallas_kernels.reference import zeros_after
from pallas_kernels.reference_cache import first_visible_page, is_visible, read_pages

# It is finite, so that a query which sees no key of a chunk gets weights of zero, and not NaN.
_INITIAL_MAX = -1e30


class QueryTiles(NamedTuple):
    """Runs of tokens that each lie within one sequence. Every field is int32 [tiles]."""

    first_token: jax.Array  # within the step
    num_tokens: jax.Array
    first_position: jax.Array  # within the sequence
    sequence: jax.Array
    horizon: jax.Array  # every token also sees the keys up to here, as within an image

    def last_key(self) -> jax.Array:
        """The position of the last visible key, or -1 for an empty tile."""
        last = jnp.maximum(self.first_position + self.num_tokens - 1, self.horizon)
        return jnp.where(self.num_tokens > 0, last, -1)

    def num_visible_pages(self, heads: Heads) -> jax.Array:
        end_page = self.last_key() // PAGE_SIZE + 1
        return jnp.maximum(end_page - first_visible_page(self.first_position, heads), 0)


class KVChunks(NamedTuple):
    """Runs of pages, each of which one tile of queries attends to."""

    pages: jax.Array  # int32 [chunks, pages of a chunk]
    mask: jax.Array  # bool [chunks, tokens of a tile, keys of a chunk]


class SoftmaxState(NamedTuple):
    """The online softmax over some of the keys: FlashAttention's m, l and unnormalized O."""

    row_max: jax.Array  # [..., KV heads, queries, 1]
    row_sum: jax.Array  # [..., KV heads, queries, 1]
    output: jax.Array  # [..., KV heads, queries, v_head_dim]

    @classmethod
    def empty(cls, queries: Operand, heads: Heads) -> SoftmaxState:
        shape = queries.values.shape[:-1]
        output = zeros_after(queries.values, (*shape, heads.v_head_dim))
        return cls(jnp.full((*shape, 1), _INITIAL_MAX), jnp.zeros((*shape, 1)), output)

    def merge(self, other: SoftmaxState) -> SoftmaxState:
        row_max = jnp.maximum(self.row_max, other.row_max)
        self_rescale = jnp.exp(self.row_max - row_max)
        other_rescale = jnp.exp(other.row_max - row_max)
        row_sum = self.row_sum * self_rescale + other.row_sum * other_rescale
        output = self.output * self_rescale + other.output * other_rescale
        return SoftmaxState(row_max, row_sum, output)

    def merge_by_tile(self, chunk_tiles: jax.Array, num_tiles: int) -> SoftmaxState:
        """Merges the states of chunks into one for each tile, given each chunk's tile.

        It selects instead of multiplying by zero, so that a NaN stays within its own sequence.
        """
        belongs = (chunk_tiles == jnp.arange(num_tiles)[:, None])[..., None, None, None]
        row_max = jnp.where(belongs, self.row_max, _INITIAL_MAX).max(1)
        rescale = jnp.exp(self.row_max - row_max[:, None])
        row_sum = jnp.where(belongs, self.row_sum * rescale, 0).sum(1)
        output = jnp.where(belongs, self.output * rescale, 0).sum(1)
        return SoftmaxState(row_max, row_sum, output)

    def normalize(self, sinks: jax.Array | None) -> jax.Array:
        """The attention output. A head's sink acts as one more key, which has no value."""
        if sinks is None:
            return self.output / self.row_sum
        num_kv_heads, num_queries = self.row_max.shape[-3:-1]
        sinks = sinks.reshape(num_kv_heads, -1, 1)
        sinks = jnp.tile(sinks, (1, num_queries // sinks.shape[1], 1))
        return self.output / (self.row_sum + jnp.exp(sinks - self.row_max))


def select_chunks(
    heads: Heads,
    page_table: jax.Array,
    tiles: QueryTiles,
    *,
    page_offset: jax.Array,
    chunk_pages: int,
    tile_tokens: int,
) -> KVChunks:
    """For each tile, the chunk that starts `page_offset` pages after its first visible page."""
    first_page = first_visible_page(tiles.first_position, heads) + page_offset
    last_key = tiles.last_key()
    # Past the sequence's end a chunk repeats the last page, which is then read from L2.
    last_page = jnp.maximum(last_key // PAGE_SIZE, 0)
    logical_pages = jnp.minimum(first_page[:, None] + jnp.arange(chunk_pages), last_page[:, None])
    key_positions = (first_page * PAGE_SIZE)[:, None, None] + jnp.arange(chunk_pages * PAGE_SIZE)
    query_positions = tiles.first_position[:, None, None] + jnp.arange(tile_tokens)[:, None]
    mask = is_visible(key_positions, query_positions, tiles.horizon[:, None, None], heads)
    pages = page_table[tiles.sequence[:, None], logical_pages]
    return KVChunks(pages, mask & (key_positions <= last_key[:, None, None]))


def attend_chunks(queries: Operand, cache: KVCache, heads: Heads, chunks: KVChunks) -> SoftmaxState:
    """Queries [chunks, KV heads, tokens * queries_per_kv, head_dim] each attend to their chunk."""
    dtype = queries.values.dtype.name

    def gather(plane: int) -> jax.Array:
        """Keys or values, as [chunks, KV heads, keys of a chunk, head_dim]."""
        pages = chunks.pages[:, None]
        rows = read_pages(cache, pages, jnp.arange(heads.num_kv_heads)[:, None], plane)
        return rows.reshape(len(rows), heads.num_kv_heads, -1, heads.head_dim)

    keys = attention_operand(gather(0), cache, dtype, axis=-1)
    scores = gemm(queries, keys) * heads.scale
    mask = jnp.repeat(chunks.mask, heads.queries_per_kv, 1)[:, None]
    scores = jnp.where(mask, scores, -jnp.inf)
    row_max = scores.max(-1, keepdims=True, initial=_INITIAL_MAX)
    weights = jnp.exp(scores - row_max)
    values = gather(heads.planes - 1)[..., -heads.v_head_dim :]
    # An earlier sequence may have left NaN in these pages, which a weight of zero would not hide.
    values = jnp.where(chunks.mask.any(1)[:, None, :, None], values, 0)
    output = gemm(
        Operand(weights.astype(dtype)),
        attention_operand(values, cache, dtype, axis=-2),
        transposed=False,
    )
    return SoftmaxState(row_max, weights.sum(-1, keepdims=True), output)


def attention_operand(x: jax.Array, cache: KVCache, dtype: str, *, axis: int) -> Operand:
    """With a float16 cache, attention has float16's range anyway, and saves the scaling kernels."""
    if cache.data.dtype == jnp.float16:
        return Operand(x.astype(dtype))
    return to_operand(x, dtype, axis)
