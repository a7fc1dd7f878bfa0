"""What all attention over the paged KV cache shares: its metadata for a step, and the call."""

import jax
import jax.numpy as jnp
import numpy as np

from llmdeploy.arch.rope import Rope
from llmdeploy.layers.batch import ForwardBatch
from llmdeploy.layers.scope import Scope
from llmdeploy.ops.interface import Ops
from pallas_kernels.heads import PAGE_SIZE, Heads
from pallas_kernels.operands import AttentionMetadata, HeadNorms, KVCache, cut_into_tiles


def attend(
    scope: Scope,
    qkv: jax.Array,
    heads: Heads,
    metadata: AttentionMetadata,
    head_norms: HeadNorms | None = None,
) -> jax.Array:
    """Applies RoPE, adds the keys and values to the block's KV cache, and attends."""
    cache = KVCache(scope.cache_type, **scope.state)
    sinks = scope.weights.get("attn_sinks.weight")
    result, cache = scope.ops.attend(qkv, cache, heads, metadata, sinks, head_norms)
    for name in scope.state:
        scope.state[name] = getattr(cache, name)
    return result


def attention_metadata(
    heads: Heads, rope: Rope | None, batch: ForwardBatch, ops: Ops
) -> AttentionMetadata:
    page_tables = _page_tables(heads, batch)
    positions = batch.positions
    pages = page_tables.at[batch.sequence_of_token, positions // PAGE_SIZE].get(mode="clip")

    tile_tokens = ops.tile_tokens(heads, batch.padded_tokens, len(page_tables))
    sequence, offset, count = cut_into_tiles(batch.num_tokens, tile_tokens, batch.padded_tokens)
    first_token = batch.sequence_starts[sequence] + offset
    first_position = batch.start_position[sequence] + offset

    if rope:
        rope_positions = _mrope_positions(batch) if rope.mrope_sections else positions[:, None]
        divisors = batch.weights.get(rope.divisor_tensor(batch.context) or "")
        cos, sin = _cos_and_sin(heads, rope, rope_positions, divisors)
    else:  # the kernels always rotate, here by an angle of 0
        cos = jnp.ones((batch.padded_tokens, heads.head_dim))
        sin = jnp.zeros_like(cos)

    horizons = None
    if batch.bidirectional_images and batch.may_hold_images and heads.sliding_window:
        last_position = batch.start_position + batch.num_tokens - 1
        horizons = jnp.where(batch.image_columns > 0, last_position, 0)

    return AttentionMetadata(
        live=jnp.stack([batch.sequence_ends[-1], (count > 0).sum()]),
        tiles=jnp.stack([first_token, count, first_position, sequence], 1),
        page_table=page_tables,
        slot_mapping=pages * PAGE_SIZE + positions % PAGE_SIZE,
        cos=cos,
        sin=sin,
        tile_tokens=tile_tokens,
        horizons=horizons,
        starts=batch.start_position,
    )


def _page_tables(heads: Heads, batch: ForwardBatch) -> jax.Array:
    """A sliding-window layer ignores the scheduler's pages, and goes round its slot's own ring."""
    if not heads.sliding_window:
        return batch.page_tables
    ring_pages = batch.ring_pages(heads.sliding_window)
    return batch.slot[:, None] * ring_pages + jnp.arange(batch.page_tables.shape[1]) % ring_pages


def _mrope_positions(batch: ForwardBatch) -> jax.Array:
    """Each token's time, row and column, or one position where the three are equal.

    All tokens of an image have the same time, and differ by row and column.
    """
    sequence = batch.sequence_of_token
    text_positions = batch.positions + batch.rope_offset[sequence]
    if not batch.may_hold_images:
        return text_positions[:, None]
    image_columns = batch.image_columns[sequence]
    index_in_chunk = batch.positions - batch.start_position[sequence]
    index_in_image = jnp.where(image_columns > 0, index_in_chunk + batch.image_offset[sequence], 0)
    row, column = jnp.divmod(index_in_image, jnp.maximum(image_columns, 1))
    time = text_positions - index_in_image
    return jnp.stack([time, time + row, time + column], 1)


def _cos_and_sin(
    heads: Heads, rope: Rope, positions: jax.Array, divisors: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """[tokens, head_dim] each, such that RoPE is x * cos + x[heads.rope_partners] * sin."""
    index = np.arange(heads.head_dim)
    num_pairs = heads.rotary_dim // 2
    pair = np.minimum(index // 2, num_pairs - 1) if heads.interleaved_rope else index % num_pairs
    frequencies = jnp.asarray(rope.frequencies(heads.rotary_dim), jnp.float32)
    if divisors is not None:
        frequencies /= divisors
    if positions.shape[1] > 1:
        positions = positions[:, rope.mrope_axes(heads.rotary_dim)[pair]]
    angles = positions * frequencies[pair]
    signs = np.sign(index - heads.rope_partners)  # 0 for the values that RoPE leaves alone
    cos = jnp.where(signs != 0, rope.mscale * jnp.cos(angles), 1)
    return cos, jnp.sin(angles) * (rope.mscale * signs).astype(np.float32)
