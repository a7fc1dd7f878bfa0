"""Applies RoPE, caches the keys and values, and leaves the queries scaled and in float16."""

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
from pallas_kernels.operands import Cache, Positions


def rotate_and_cache(
    t: Threads, qkv: jax.Array, cache: Cache, heads: Heads, at: Positions
) -> tuple[jax.Array, Cache]:
    """A warp takes one head of one token. Scores of the queries come out in powers of two."""
    count, size, half = heads.queries + heads.planes * heads.keys, heads.size, heads.rotary // 2

    def body(refs: Any, queries: Ref) -> None:
        qkv, cache, at = refs
        token, number = lax.axis_index("token"), lax.axis_index("heads") * WARPS + (t.index() >> 5)
        head = jnp.minimum(number, count - 1)
        is_value = head >= heads.queries + heads.keys
        key_head = head - jnp.where(is_value, heads.queries + heads.keys, heads.queries)

        def two(ref: Ref, row: Any, feature: Word) -> list[jax.Array]:
            return list(map(as_float, t.load(ref, row * size + feature, 2)))

        @pl.when(token < at.live[0])
        def _() -> None:
            page, offset = lax.div(at.slots[token], PAGE), lax.rem(at.slots[token], PAGE)
            plane = (page * heads.keys + key_head) * heads.planes + jnp.where(is_value, 1, 0)
            row = CacheRow(t, cache, heads, plane, t.each(offset))
            for feature in ((t.index() & 31) * 2 + first for first in range(0, size, 64)):
                x = two(qkv, token * count + head, feature)
                partners = x[::-1]
                if not heads.adjacent_pairs:
                    across = jnp.where(feature < half, feature + half, feature - half)
                    partners = two(qkv, token * count + head, across)
                terms = zip(
                    x,
                    two(at.cos, token, feature),
                    partners,
                    two(at.sin, token, feature),
                    strict=True,
                )
                low, high = (jnp.where(is_value, v, v * cos + p * sin) for v, cos, p, sin in terms)
                scale, place = (
                    heads.scale * math.log2(math.e),
                    (token * heads.queries + head) * size + feature,
                )
                t.store(
                    queries,
                    place >> 1,
                    [t.pair(low * scale, high * scale)],
                    where=number < heads.queries,
                )
                row.write(feature, low, high, (number >= heads.queries) & (number < count))

    held = jax.tree.map(jax.new_ref, cache)
    queries = run_with(
        t,
        body,
        "rope",
        (qkv, held, at),
        out_type=jax.ShapeDtypeStruct((len(qkv), heads.queries * size), jnp.float16),
        grid=(len(qkv), -(-count // WARPS)),
        grid_names=("token", "heads"),
    )
    return queries, jax.tree.map(jax.freeze, held)
