"""Matmul for more than a few tokens, and the grouped matmul of experts.

A block takes 64 or 128 rows and a tile of tokens. Its warps share the activations, and each loads
its own weights straight into registers, a round ahead. Where that leaves processors idle, the
columns are split too, and the partial sums are added in a fixed order, so results repeat.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.fragments import STEP, fragments
from pallas_kernels.gate import Gate
from pallas_kernels.mosaic.decoding import Record
from pallas_kernels.mosaic.feeds import MmaFeed, WgmmaFeed, Window
from pallas_kernels.mosaic.projection import (
    Segment,
    block_counts,
    for_own_segment,
    output_type,
    run_with,
)
from pallas_kernels.mosaic.threads import WARPS, Ref, Threads
from pallas_kernels.operands import Linear, Norm, group_by_expert
from pallas_kernels.tiles import MOST_SPLITS, Tile

_F16_MAX = 65504
_LEAST_WGMMA_TOKENS = 32  # below this the weights' bandwidth is the limit, and `mma` keeps up


def feed_for(architecture: str, tile: Tile) -> type[MmaFeed | WgmmaFeed]:
    return WgmmaFeed if architecture == "sm_90" and tile.tokens >= _LEAST_WGMMA_TOKENS else MmaFeed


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
    x, groups = _in_tiles(
        x.astype(jnp.float16).reshape(-1, columns), tile.tokens, linears, live, routes
    )
    block_rows = 64 if gate else tile.rows
    operands, feed_type = 2 if gate else block_rows // 64, feed_for(architecture, tile)
    grid = sum(block_counts(linears, gate, block_rows)), len(x) // tile.tokens
    unit = max(fragments(linear.matrix.format).unit for linear in linears)
    span = unit * _divisor(columns // unit, tile.columns // operands // unit)
    wanted = (
        1 if gate or groups else min(MOST_SPLITS, -(-tile.waves * processors // math.prod(grid)))
    )
    splits = _divisor(columns // span, wanted)

    def body(refs: Any, y: Ref, *scratch: Ref) -> None:
        x, linears, live, residual, groups = refs
        token_tile, split, rounds = (
            lax.axis_index("tokens"),
            lax.axis_index("split"),
            columns // span // splits,
        )
        first_token = token_tile * tile.tokens
        count = groups[1][token_tile] if groups else live[0] - first_token

        def compute(segment: Segment, first_tile: jax.Array) -> None:
            window = Window(x, first_token, split * (rounds * span), rounds, span)
            tiles = [first_tile + (t.index() >> 5) + WARPS * i for i in range(block_rows // 64)]
            sums = _multiply(
                t, feed_type(t, tile, window, operands, scratch), window, segment, tiles
            )
            places = []
            for token in (
                8 * (i // 2) + i % 2 + (t.index() & 3) * 2 for i in range(tile.tokens // 4)
            ):
                y_row = t.load(groups[2], first_token + token)[0] if groups else first_token + token
                places.append((y_row + split * math.prod(lead), token < count))
            for i, row_tile in enumerate(tiles):
                for half in range(2):
                    row = row_tile * 16 + half * 8 + (t.index() >> 2 & 7)
                    biases = [source.bias(row) * (split == 0) for source in segment.sources]
                    for n, (y_row, valid) in enumerate(places):
                        own = [
                            each[n // 2 * 4 + half * 2 + n % 2] for each in sums[i :: len(tiles)]
                        ]
                        totals = [value + bias for value, bias in zip(own, biases, strict=True)]
                        segment.finish(totals, y, residual, y_row, row, valid)

        @pl.when(count > 0)
        def _() -> None:
            expert = groups[0][token_tile] if groups else 0
            for_own_segment(t, linears, gate, expert, lax.axis_index("rows"), block_rows, compute)

    y = run_with(
        t,
        body,
        "wgmma" if feed_type is WgmmaFeed else "mma",
        (x, list(linears), live, residual if splits == 1 else None, groups),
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
    """x in whole tiles of tokens. With routes, also each tile's expert, count and pairs."""
    if routes is None:
        return jnp.pad(x, ((0, -len(x) % size), (0, 0))), None
    groups = group_by_expert(routes, linears[0].matrix.shape[0], live[0], size)
    return x.at[groups[2].reshape(-1) // (routes.size // len(x))].get(mode="clip"), groups


def _multiply(
    t: Threads, feed: MmaFeed | WgmmaFeed, window: Window, segment: Segment, tiles: list[jax.Array]
) -> list[list[jax.Array]]:
    """The sums of each of the segment's matrices with each of the warp's row tiles."""
    operands = [(source, tile) for source in segment.sources for tile in tiles]

    def load(round: Any) -> list[list[Any]]:
        column = window.first_column + round * window.span
        return [
            [
                source.load(tile, lax.div(column, source.layout.unit) + i)
                for i in range(window.span // source.layout.unit)
            ]
            for source, tile in operands
        ]

    def advance(round: jax.Array, carried: Any) -> Any:
        (state, loaded), following = carried, load(round + 1)
        layouts = [source.layout for source, _ in operands]
        records = [
            [Record(t, x, words) for words in each] for x, each in zip(layouts, loaded, strict=True)
        ]
        for column in range(0, window.span, STEP):
            decoded = [
                each[column // x.unit].operands(column % x.unit // STEP)
                for x, each in zip(layouts, records, strict=True)
            ]
            state = feed.multiply(state, round, column, decoded)
        return state, following

    return feed.accumulate(lambda state: lax.fori_loop(0, window.rounds, advance, (state, load(0)))[0])
