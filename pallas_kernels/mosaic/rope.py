"""Norms and turns the heads, caches keys and values, and leaves the queries scaled, in float16."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.heads import PAGE, Heads
from pallas_kernels.mosaic.cache_rows import CacheRow
from pallas_kernels.mosaic.projection import run_with
from pallas_kernels.mosaic.threads import WARPS, Ref, Threads, Word, as_float
from pallas_kernels.operands import Cache, HeadNorms, Positions


def rotate_and_cache(
    t: Threads, qkv: jax.Array, cache: Cache, heads: Heads, at: Positions, norms: HeadNorms | None
) -> tuple[jax.Array, Cache]:
    """A warp takes one head of one token. Scores of the queries come out in powers of two."""
    count, size, half = heads.queries + heads.planes * heads.keys, heads.size, heads.rotary // 2

    gain = heads.scale * math.log2(math.e)

    def body(refs: Any, queries: Ref) -> None:
        qkv, cache, at, norms = refs
        token, number = lax.axis_index("token"), lax.axis_index("heads") * WARPS + (t.index() >> 5)
        head = jnp.minimum(number, count - 1)
        is_query, is_value = head < heads.queries, head >= heads.queries + heads.keys
        key_head = head - jnp.where(is_value, heads.queries + heads.keys, heads.queries)
        features = [(t.index() & 31) * 2 + first for first in range(0, size, 64)]

        def two(ref: Ref, row: Any, feature: Word) -> list[jax.Array]:
            return list(map(as_float, t.load(ref, row * size + jnp.minimum(feature, size - 2), 2)))

        def inverse_rms() -> jax.Array:
            pairs = (two(qkv, token * count + head, feature) for feature in features)
            squares = sum(
                jnp.where(f < size, a * a + b * b, 0)
                for f, (a, b) in zip(features, pairs, strict=True)
            )
            return lax.rsqrt(t.over_lanes(squares, jnp.add, 32) / size + norms[0].epsilon)

        def normed(feature: Word, scale: Any) -> list[jax.Array]:
            x = two(qkv, token * count + head, feature)
            if not norms:
                return x
            weights = zip(*(two(norm.weight, 0, feature) for norm in norms), strict=True)
            for_values = scale if heads.normed_values else 1
            factors = (
                jnp.where(is_value, for_values, scale * jnp.where(is_query, *w)) for w in weights
            )
            return [value * factor for value, factor in zip(x, factors, strict=True)]

        @pl.when(token < at.live[0])
        def _() -> None:
            page, offset = lax.div(at.slots[token], PAGE), lax.rem(at.slots[token], PAGE)
            plane = (page * heads.keys + key_head) * heads.planes + jnp.where(is_value, 1, 0)
            row, scale = CacheRow(t, cache, heads, plane, t.each(offset)), norms and inverse_rms()
            for feature in features:
                x = normed(feature, scale)
                across = jnp.where(feature < half, feature + half, feature - half)
                partners = x[::-1] if heads.adjacent_pairs else normed(across, scale)
                cosines, sines = two(at.cos, token, feature), two(at.sin, token, feature)
                terms = zip(x, cosines, partners, sines, strict=True)
                low, high = (jnp.where(is_value, v, v * cos + p * sin) for v, cos, p, sin in terms)
                place = (token * heads.queries + head) * size + feature
                real = (number < count) & (feature < size)
                t.store(
                    queries, place >> 1, [t.pair(low * gain, high * gain)], where=real & is_query
                )
                row.write(feature, low, high, real & ~is_query)

    held = jax.tree.map(jax.new_ref, cache)
    queries = run_with(
        t,
        body,
        "rope",
        (qkv, held, at, norms),
        out_type=jax.ShapeDtypeStruct((len(qkv), heads.queries * size), jnp.float16),
        grid=(len(qkv), -(-count // WARPS)),
        grid_names=("token", "heads"),
    )
    return queries, jax.tree.map(jax.freeze, held)
