"""The `rope` kernel: QK norm, RoPE, and the write of new keys and values to the KV cache.

From qkv, float32 [tokens, (query heads + key heads + value heads) * head_dim], it returns the
queries as float16 [tokens, num_heads * head_dim]. They are multiplied by the softmax scale and by
log2(e), so that attention's scores come out in base 2.

    grid    (tokens, groups of four heads)
    warp    takes one query, key or value head. Of each 64 features, a lane holds two neighbours.

In the smallest steps there is no such launch: the `attention` kernel calls `rope_one_head` itself.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.gpu_sizes import ROTARY_DIM_MULTIPLE, WARP_SIZE, WARPS
from pallas_kernels.heads import CACHE_TYPES, PAGE_SIZE, Heads
from pallas_kernels.mosaic.kv_cache import CacheRow
from pallas_kernels.mosaic.launch import launch
from pallas_kernels.mosaic.threads import Ref, Threads, Word, as_floats
from pallas_kernels.operands import AttentionMetadata, HeadNorms, KVCache

_FLOAT16_MAX = CACHE_TYPES["f16"].max_magnitude  # attention reads every type of cache as float16


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AttentionInputs:
    """The operands that the `rope` and `attention` kernels share."""

    qkv: jax.Array
    cache: KVCache  # holds `jax.Ref`s, which the kernels update in place, unless it is read-only
    metadata: AttentionMetadata
    norms: HeadNorms | None
    heads: Heads = field(metadata={"static": True})

    @property
    def num_qkv_heads(self) -> int:
        """The query, key and value heads in one token's row of `qkv`."""
        if self.metadata.read_only:
            return self.heads.num_heads
        return self.heads.num_heads + self.heads.planes * self.heads.num_kv_heads


def rope_and_cache(threads: Threads, inputs: AttentionInputs) -> jax.Array:
    """Returns the rotated queries, and adds the step's keys and values to `inputs.cache`."""
    heads, num_qkv_heads, num_tokens = inputs.heads, inputs.num_qkv_heads, len(inputs.qkv)

    def body(inputs: AttentionInputs, queries: Ref) -> None:
        token = lax.axis_index("token")
        unclamped_head = lax.axis_index("heads") * WARPS + threads.warp()

        @pl.when(token < inputs.metadata.live[0])
        def _() -> None:
            head = jnp.minimum(unclamped_head, num_qkv_heads - 1)
            query_start = (token * heads.num_heads + head) * (heads.head_dim // 2)
            rope_one_head(
                threads,
                inputs,
                token=threads.per_thread(token),
                head=head,
                where=unclamped_head < num_qkv_heads,
                queries=queries,
                query_start=query_start,
            )

    return launch(
        threads,
        body,
        "rope",
        inputs,
        out_type=jax.ShapeDtypeStruct((num_tokens, heads.num_heads * heads.head_dim), jnp.float16),
        grid={"token": num_tokens, "heads": ceil_div(num_qkv_heads, WARPS)},
    )


def rope_one_head(
    threads: Threads,
    inputs: AttentionInputs,
    *,
    token: Word,
    head: Word,
    where: Any,
    queries: Ref,
    query_start: Word,
) -> None:
    """Inside a kernel, each warp norms, rotates and stores one head of one token.

    A key or a value goes to the KV cache. A query goes to word `query_start` of `queries`. Warps
    cannot branch apart, so each computes all three cases and selects its own.
    """
    heads, metadata, norms = inputs.heads, inputs.metadata, inputs.norms
    head_dim = heads.head_dim
    assert heads.interleaved_rope or heads.rotary_dim % ROTARY_DIM_MULTIPLE == 0
    first_value_head = heads.num_heads + heads.num_kv_heads
    is_query = head < heads.num_heads
    is_value = head >= first_value_head
    features = [threads.lane() * 2 + first for first in range(0, head_dim, 2 * WARP_SIZE)]

    def load_two(ref: Ref, row: Any, feature: Word) -> list[jax.Array]:
        return as_floats(threads.load(ref, row * head_dim + jnp.minimum(feature, head_dim - 2), 2))

    def load_input(feature: Word) -> list[jax.Array]:
        return load_two(inputs.qkv, token * inputs.num_qkv_heads + head, feature)

    if norms:
        squares: Any = 0
        for feature in features:
            low, high = load_input(feature)
            squares += jnp.where(feature < head_dim, low * low + high * high, 0)
        mean_square = threads.reduce_lanes(squares, jnp.add, WARP_SIZE) / head_dim
        inverse_rms = lax.rsqrt(mean_square + norms[0].epsilon)

    def load_normed(feature: Word) -> list[jax.Array]:
        if not norms:
            return load_input(feature)
        query_weights, key_weights = (load_two(norm.weight, 0, feature) for norm in norms)
        value_factor = inverse_rms if heads.normed_values else 1
        normed = []
        for i, x in enumerate(load_input(feature)):
            weight = jnp.where(is_query, query_weights[i], key_weights[i])
            normed.append(x * jnp.where(is_value, value_factor, inverse_rms * weight))
        return normed

    def load_rotated(feature: Word) -> list[jax.Array]:
        """RoPE is x * cos + partner * sin. Past `rotary_dim`, the tables hold 1 and 0."""
        normed = load_normed(feature)
        half = heads.rotary_dim // 2
        in_other_half = jnp.where(feature < half, feature + half, feature - half)
        partners = normed[::-1] if heads.interleaved_rope else load_normed(in_other_half)
        cosines = load_two(metadata.cos, token, feature)
        sines = load_two(metadata.sin, token, feature)
        return [
            jnp.where(is_value, x, x * cos + partner * sin)
            for x, cos, partner, sin in zip(normed, cosines, partners, sines, strict=True)
        ]

    def nan_if_too_large(x: jax.Array) -> jax.Array:
        """An infinite query or key could score minus infinity unnoticed. NaN fails the request."""
        return jnp.where(jnp.abs(x) <= _FLOAT16_MAX, x, jnp.nan)

    (slot,) = threads.load(metadata.slot_mapping, token)
    kv_head = head - jnp.where(is_value, first_value_head, heads.num_heads)
    key_plane = (lax.div(slot, PAGE_SIZE) * heads.num_kv_heads + kv_head) * heads.planes
    cache_row = CacheRow(
        threads,
        inputs.cache,
        heads,
        plane=key_plane + jnp.where(is_value, 1, 0),
        page_offset=slot & (PAGE_SIZE - 1),
    )
    scale = jnp.where(is_query, heads.scale * math.log2(math.e), 1)
    rotated = [load_rotated(feature) for feature in features]  # all loads go before any store
    for feature, values in zip(features, rotated, strict=True):
        low, high = (nan_if_too_large(value * scale) for value in values)
        is_valid = where & (feature < head_dim)
        pair = threads.pack_half2(low, high)
        threads.store(queries, query_start + (feature >> 1), [pair], where=is_valid & is_query)
        if not metadata.read_only:
            cache_row.write(feature, low, high, where=is_valid & ~is_query)
