"""Matmul for more than a few tokens, and the grouped matmul of experts.

A block takes 64 or 128 rows and a tile of tokens. Its warps share the activations, and each loads
its own weights straight into registers, a round ahead. Where that leaves processors idle, the
columns are split too, and the partial sums are added in a fixed order, so results repeat.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.fragments import STEP, TILE_ROWS
from pallas_kernels.gate import Gate
from pallas_kernels.mosaic.feeds import MmaFeed, Sums, WgmmaFeed, Window
from pallas_kernels.mosaic.projection import (
    Segment,
    block_counts,
    for_own_segment,
    largest_unit,
    output_type,
    run_with,
    with_grids,
)
from pallas_kernels.mosaic.threads import WARPS, Ref, Threads, Word
from pallas_kernels.operands import Linear, Norm, group_by_expert
from pallas_kernels.tiles import MOST_SPLITS, Tile, uses_wgmma

_F16_MAX = 65504
_STORED_AT_ONCE = 32  # tokens; with more, the residuals that ptxas loads early spill registers


def feed_for(architecture: str, tile: Tile) -> type[MmaFeed | WgmmaFeed]:
    return WgmmaFeed if uses_wgmma(architecture, tile) else MmaFeed


def matmul(
    t: Threads,
    tile: Tile,
    architecture: str,
    processors: int,
    x: jax.Array,
    linears: Sequence[Linear],
    live: jax.Array,
    norm: Norm | None,
    gate: Gate | None,
    residual: jax.Array | None,
    routes: jax.Array | None,
) -> jax.Array:
    columns, (width, dtype) = x.shape[-1], output_type(linears, gate)
    lead = x.shape[:1] if routes is None else routes.shape
    x = jnp.clip(norm(x), -_F16_MAX, _F16_MAX) if norm else x
    x = x.astype(jnp.float16).reshape(-1, columns)
    x, groups = _in_tiles(x, tile.tokens, linears, live, routes)
    block_rows, feed_type = 64 if gate else tile.rows, feed_for(architecture, tile)
    operands, unit = 2 if gate else block_rows // 64, largest_unit(linears)
    grid = sum(block_counts(linears, gate, block_rows)), -(-len(x) // tile.tokens)
    span = unit * _divisor(columns // unit, tile.columns // operands // unit)
    wanted = min(MOST_SPLITS, -(-tile.waves * processors // math.prod(grid)))
    splits = 1 if gate or groups else _divisor(columns // span, wanted)
    share = columns // splits

    def body(refs: Any, y: Ref, *scratch: Ref) -> None:
        x, weights, live, residual, groups = refs
        token_tile, split = lax.axis_index("tokens"), lax.axis_index("split")
        own_first = token_tile * tile.tokens
        end = own_first + groups[1][token_tile] if groups else live[0]
        # The last tile moves back to end where x does, and leaves the overlap to its neighbour.
        first_row = jnp.minimum(own_first, len(x) - tile.tokens)

        def store(segment: Segment, tiles: list[Word], sums: Sums, tokens: range) -> None:
            for (i, row_tile), half in product(enumerate(tiles), range(2)):
                row = row_tile * TILE_ROWS + half * 8 + (t.index() >> 2 & 7)
                finishers = [source.finisher(row, split == 0) for source in segment.sources]
                for eight, odd in product(tokens, range(2)):
                    token = first_row + eight + (t.index() & 3) * 2 + odd
                    y_row = t.load(groups[2], token)[0] if groups else token + split * lead[0]
                    own = [each[eight // 2 + half * 2 + odd] for each in sums[i :: len(tiles)]]
                    totals = [finish(x) for finish, x in zip(finishers, own, strict=True)]
                    valid = (token >= own_first) & (token < end)
                    segment.finish(totals, y, residual, y_row, row, valid)

        def compute(segment: Segment, first_tile: jax.Array) -> None:
            # A type with shorter records takes shorter rounds, and so fewer registers.
            own_unit = largest_unit([source.linear for source in segment.sources])
            own_span = own_unit * _divisor(span // own_unit, tile.columns // operands // own_unit)
            window = Window(x, first_row, split * share, share // own_span, own_span)
            tiles = [first_tile + (t.index() >> 5) + WARPS * i for i in range(block_rows // 64)]
            sums = _multiply(feed_type(t, tile, window, operands, scratch), window, segment, tiles)
            for first in range(0, tile.tokens, _STORED_AT_ONCE):
                tokens = range(first, min(first + _STORED_AT_ONCE, tile.tokens), 8)
                pl.when(first_row + first < end)(partial(store, segment, tiles, sums, tokens))

        @pl.when(own_first < end)
        def _() -> None:
            expert = groups[0][token_tile] if groups else 0
            for_own_segment(t, weights, gate, expert, lax.axis_index("rows"), block_rows, compute)

    y = run_with(
        t,
        body,
        "wgmma" if feed_type is WgmmaFeed else "mma",
        (x, with_grids(linears), live, residual if splits == 1 else None, groups),
        out_type=jax.ShapeDtypeStruct((splits, *lead, width), dtype),
        scratch_types=feed_type.scratch(tile, span),
        # Neighbouring blocks share their weights, so those come from memory once.
        grid=(splits, *grid),
        grid_names=("split", "rows", "tokens"),
    )
    return y[0] if splits == 1 else sum(y[1:], y[0] if residual is None else y[0] + residual)


def _divisor(number: int, most: int) -> int:
    return max(n for n in range(1, max(most, 1) + 1) if number % n == 0)


def _in_tiles(
    x: jax.Array, size: int, linears: Sequence[Linear], live: jax.Array, routes: jax.Array | None
) -> tuple[jax.Array, tuple[jax.Array, ...] | None]:
    """Pads x to a tile or, with routes, sorts it into the tiles of `group_by_expert`."""
    if routes is None:
        return jnp.pad(x, ((0, max(size - len(x), -len(x) % 8)), (0, 0))), None
    groups = group_by_expert(routes, linears[0].matrix.shape[0], live[0], size)
    return x.at[groups[2].reshape(-1) // (routes.size // len(x))].get(mode="clip"), groups


def _multiply(
    feed: MmaFeed | WgmmaFeed, window: Window, segment: Segment, tiles: list[jax.Array]
) -> Sums:
    """The sums of each of the segment's matrices with each of the warp's row tiles."""
    operands = [(source, tile) for source in segment.sources for tile in tiles]

    def advance(round: jax.Array, carried: Any) -> Any:
        (state, loaded), following = carried, window.first_column + (round + 1) * window.span
        streams = [
            s.decode(own, tile, following) for (s, tile), own in zip(operands, loaded, strict=True)
        ]
        for step, decoded in enumerate(zip(*streams, strict=True)):
            state = feed.multiply(state, round, step * STEP, decoded)
        return state, loaded

    first = [source.load(tile, window.first_column, window.span) for source, tile in operands]
    return feed.accumulate(
        lambda state: lax.fori_loop(0, window.rounds, advance, (state, first))[0]
    )
