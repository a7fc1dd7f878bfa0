"""Norms and turns the heads, caches keys and values, and leaves the queries scaled, in float16."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu_sizes import WARPS
from pallas_kernels.heads import CACHE_TYPES, PAGE_SIZE, Heads
from pallas_kernels.mosaic.cache_rows import CacheRow
from pallas_kernels.mosaic.launch import launch
from pallas_kernels.mosaic.threads import Ref, Threads, Word, as_float
from pallas_kernels.operands import AttentionMetadata, HeadNorms, KVCache

_LARGEST = CACHE_TYPES["f16"].largest  # attention reads every type of cache as float16


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NewTokens:
    """A step's projections, and the KV cache that they join. The cache holds `jax.Ref`s."""

    qkv: jax.Array
    cache: KVCache
    at: AttentionMetadata
    norms: HeadNorms | None
    heads: Heads = field(metadata={"static": True})

    @property
    def head_count(self) -> int:
        return self.heads.num_heads + self.heads.planes * self.heads.num_kv_heads

    def rotate(
        self, t: Threads, token: Word, head: Word, *, where: Any, queries: Ref, query_start: Word
    ) -> None:
        """Inside a kernel, each warp takes one head of one token.

        A key or a value goes to the cache. A query goes to word `query_start` of `queries`, scaled
        so that its scores come out in powers of two.
        """
        heads, size = self.heads, self.heads.head_dim
        is_query, is_value = head < heads.num_heads, head >= heads.num_heads + heads.num_kv_heads
        features = [(t.index() & 31) * 2 + first for first in range(0, size, 64)]

        def two(ref: Ref, row: Any, feature: Word) -> list[jax.Array]:
            return list(map(as_float, t.load(ref, row * size + jnp.minimum(feature, size - 2), 2)))

        def raw(feature: Word) -> list[jax.Array]:
            return two(self.qkv, token * self.head_count + head, feature)

        if self.norms:
            both = zip(features, map(raw, features), strict=True)
            squares = sum(jnp.where(feature < size, a * a + b * b, 0) for feature, (a, b) in both)
            scale = lax.rsqrt(t.over_lanes(squares, jnp.add, 32) / size + self.norms[0].epsilon)

        def normed(feature: Word) -> list[jax.Array]:
            if not self.norms:
                return raw(feature)
            weights = zip(*(two(norm.weight, 0, feature) for norm in self.norms), strict=True)
            for_values = scale if heads.normed_values else 1
            own = (jnp.where(is_query, for_queries, for_keys) for for_queries, for_keys in weights)
            factors = (jnp.where(is_value, for_values, scale * weight) for weight in own)
            return [value * factor for value, factor in zip(raw(feature), factors, strict=True)]

        def turned(feature: Word) -> list[jax.Array]:
            x, half = normed(feature), heads.rotary_dim // 2
            across = jnp.where(feature < half, feature + half, feature - half)
            partners = x[::-1] if heads.interleaved_rope else normed(across)
            cosines, sines = two(self.at.cos, token, feature), two(self.at.sin, token, feature)
            terms = zip(x, cosines, partners, sines, strict=True)
            return [jnp.where(is_value, v, v * cos + p * sin) for v, cos, p, sin in terms]

        (slot,) = t.load(self.at.slots, token)
        key_head = head - jnp.where(is_value, heads.num_heads + heads.num_kv_heads, heads.num_heads)
        plane = (lax.div(slot, PAGE_SIZE) * heads.num_kv_heads + key_head) * heads.planes
        row = CacheRow(
            t, self.cache, heads, plane + jnp.where(is_value, 1, 0), slot & PAGE_SIZE - 1
        )
        gain = jnp.where(is_query, heads.scale * math.log2(math.e), 1)
        for feature, values in zip(features, list(map(turned, features)), strict=True):
            # An infinite query or key could score minus infinity unnoticed. NaN fails the request.
            scaled = (value * gain for value in values)
            low, high = (jnp.where(jnp.abs(x) <= _LARGEST, x, jnp.nan) for x in scaled)
            real, pair = where & (feature < size), t.pair(low, high)
            t.store(queries, query_start + (feature >> 1), [pair], where=real & is_query)
            row.write(feature, low, high, real & ~is_query)


def rotate_and_cache(t: Threads, new: NewTokens) -> jax.Array:
    """The queries, as float16 [tokens, features]."""
    heads, count = new.heads, new.head_count

    def body(new: NewTokens, queries: Ref) -> None:
        token, number = lax.axis_index("token"), lax.axis_index("heads") * WARPS + (t.index() >> 5)

        @pl.when(token < new.at.live[0])
        def _() -> None:
            head = jnp.minimum(number, count - 1)
            start = (token * heads.num_heads + head) * (heads.head_dim // 2)
            new.rotate(
                t, t.each(token), head, where=number < count, queries=queries, query_start=start
            )

    return launch(
        t,
        body,
        "rope",
        new,
        out_type=jax.ShapeDtypeStruct(
            (len(new.qkv), heads.num_heads * heads.head_dim), jnp.float16
        ),
        grid={"token": len(new.qkv), "heads": -(-count // WARPS)},
    )
