"""Flash attention over the paged cache.

Warps work alone. In prefill a block's warps take different queries. In decode they take different
keys, as do further blocks, and `merge` joins the parts.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.heads import PAGE, Heads
from pallas_kernels.mosaic.attention_warp import Shape, Warp
from pallas_kernels.mosaic.merge import KeyBlocks, merge
from pallas_kernels.mosaic.projection import run_with
from pallas_kernels.mosaic.threads import WARPS, Ref, Threads
from pallas_kernels.operands import Cache, Positions
from pallas_kernels.tiles import DECODE_TOKENS, MOST_KEY_SPLITS, Tile

_MOST_VALUE_COLUMNS = 128  # wider values are shared out over blocks, to fit the registers


def tile_tokens(heads: Heads, tile: Tile, tokens: int) -> int:
    return max(1, (16 if tokens <= DECODE_TOKENS else tile.rows) // heads.group)


def attention(
    t: Threads,
    tile: Tile,
    processors: int,
    queries: jax.Array,
    cache: Cache,
    heads: Heads,
    at: Positions,
    sinks: jax.Array | None,
) -> jax.Array:
    tokens, decode, keys = len(queries), len(queries) <= DECODE_TOKENS, min(tile.columns, PAGE)
    columns = max(n for n in range(64, _MOST_VALUE_COLUMNS + 1, 64) if heads.value_size % n == 0)
    block_queries = 16 if decode else tile.rows
    parts = heads.value_size // columns
    query_blocks = -(-at.tile_tokens * heads.group // block_queries)
    if decode:
        blocks = len(at.tiles) * heads.keys * query_blocks * parts
        most = min(MOST_KEY_SPLITS, at.pages.shape[1] * PAGE // keys) // WARPS
        split_blocks = max(1, min(-(-tile.waves * processors // blocks), most))
        shape = Shape(heads, keys, 1, WARPS * split_blocks, columns)
        lead = (tokens, heads.queries, shape.splits)
        out_type = [jax.ShapeDtypeStruct((*lead, n), jnp.float32) for n in (heads.value_size, 2)]
    else:
        split_blocks, shape = 1, Shape(heads, keys, tile.rows // 64, 1, columns)
        out_type = [jax.ShapeDtypeStruct((tokens, heads.queries * heads.value_size), jnp.float16)]

    def body(refs: Any, *outputs: Ref) -> None:
        queries, cache, at, sinks = refs
        number, work, warp = lax.axis_index("tile"), lax.axis_index("work"), t.index() >> 5
        work, split_block = lax.div(work, split_blocks), lax.rem(work, split_blocks)
        first_query, split = lax.div(work, parts) * block_queries, t.each(0)
        if decode:
            split = split_block * WARPS + warp
        else:
            first_query += warp * 16 * shape.stacked
        span = KeyBlocks.of(at, number, heads, keys)
        steps = lax.div(span.count - split_block * WARPS + shape.splits - 1, shape.splits)

        @pl.when((at.tiles[number, 1] > 0) & (steps > 0))
        def _() -> None:
            own = Warp(t, shape, queries, cache, at, first_query, lax.rem(work, parts) * columns)

            def absorb(i: jax.Array, state: Any) -> Any:
                return own.absorb(span.first + split + i * shape.splits, state)

            own.store(lax.fori_loop(0, steps, absorb, own.start()), split, outputs, sinks)

    outputs = run_with(
        t,
        body,
        "attention",
        (queries, cache, at, sinks),
        out_type=out_type,
        grid=(len(at.tiles), heads.keys, query_blocks * parts * split_blocks),
        grid_names=("tile", "head", "work"),
    )
    return merge(t, outputs[0], outputs[1], heads, at, keys, sinks) if decode else outputs[0]
