"""Matmul for more than a few tokens, and the grouped matmul of experts.

A block takes 64 or 128 rows and a tile of tokens. Its warps share the activations, and each loads
its own weights straight into registers, a round ahead. Where that leaves processors idle, the
columns are split over blocks too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.fragments import STEP, TILE_ROWS, fragments
from pallas_kernels.gpu_sizes import MOST_SPLITS, WARPS
from pallas_kernels.mosaic.feeds import MmaFeed, WgmmaFeed, Window
from pallas_kernels.mosaic.launch import SplitSum, Target, divisor, launch
from pallas_kernels.mosaic.projection import Projection, Segment, for_own_segment
from pallas_kernels.mosaic.threads import Ref, Word
from pallas_kernels.mosaic.token_tiles import ByExpert, InOrder, TokenTile
from pallas_kernels.operands import Linear
from pallas_kernels.tiles import uses_wgmma

_STORED_AT_ONCE = 16  # tokens; with more, their addresses and residuals spill registers


def matmul(target: Target, call: Projection, order: InOrder | ByExpert) -> jax.Array:
    """[the order's result rows, outputs]."""
    t, tile = target.threads, target.tile
    call = replace(call, x=order.rounded(target, call.x, call.live))
    columns = call.x.columns // (order.heads if isinstance(order, InOrder) else 1)
    block_rows = 64 if call.gate else tile.rows
    operands = 2 if call.gate else block_rows // 64
    row_blocks, token_tiles = call.blocks(block_rows), order.count(tile.tokens)
    wanted = -(-tile.waves * target.processors // (row_blocks * token_tiles))
    splits = divisor(columns // call.unit, min(wanted, MOST_SPLITS))
    share = columns // splits
    total = SplitSum(row_blocks * token_tiles, splits, operands * tile.tokens // 2)
    feed = WgmmaFeed if uses_wgmma(target.architecture, tile) else MmaFeed

    def span_for(linears: Sequence[Linear]) -> int:
        """A type with shorter records takes shorter rounds, and so fewer registers."""
        unit = max(fragments(linear.matrix.format).unit for linear in linears)
        span = unit * divisor(share // unit, tile.columns // unit)
        if feed is WgmmaFeed and span == STEP < tile.columns:  # it overlaps only within a round
            return STEP * next((steps for steps in (2, 3) if share // STEP % steps == 0), 1)
        return span

    def body(refs: Any, y: Ref, partial_sums: Ref, *scratch: Ref) -> None:
        call, grids, order, counters = refs
        number, split, block = map(lax.axis_index, ("tokens", "split", "rows"))
        tokens = order.tile(t, number, tile.tokens, call.live)

        def compute(segment: Segment, first_tile: jax.Array) -> None:
            tiles = [first_tile + (t.index() >> 5) + WARPS * i for i in range(block_rows // 64)]
            span = span_for([source.linear for source in segment.sources])
            window = Window(
                x=call.x,
                x_row=tokens.x_row,
                x_column=tokens.x_segment * columns + split * share,
                operands=list(product(segment.sources, tiles)),
                first_column=split * share,
                rounds=share // span,
                span=span,
            )
            sums = feed(target, window, scratch).multiply(window.first_weights())
            total.add(
                t,
                [value for each in sums for value in each],
                partial(_store, target, y, segment, tokens, tiles),
                group=number * row_blocks + block,
                part=split,
                scratch=partial_sums,
                counters=counters,
            )

        @pl.when(tokens.first < tokens.end)
        def _() -> None:
            matrix = tokens.matrix
            for_own_segment(t, call, grids, compute, expert=matrix, block=block, rows=block_rows)

    # Blocks that run together should share the larger operand, so that it leaves memory once.
    grid = {"split": splits, "rows": row_blocks, "tokens": token_tiles}
    if len(call.linears[0].matrix.shape) > 2:
        grid = {"tokens": token_tiles, "split": splits, "rows": row_blocks}
    spans = [span_for(call.linears), *(span_for([linear]) for linear in call.linears)]
    return launch(
        t,
        body,
        "wgmma" if feed is WgmmaFeed else "mma_int8" if tile.int8 else "mma",
        (call, call.grids(), order, total.counters()),
        out_type=[call.result_type(order.result_rows(tile.tokens)), total.scratch_type()],
        scratch_types=feed.scratch(target, call.x, spans),
        grid=grid,
    )[0]


def _store(
    target: Target,
    y: Ref,
    segment: Segment,
    tokens: TokenTile,
    tiles: list[Word],
    sums: Sequence[jax.Array],
) -> None:
    """`sums` run through the matrices, the tiles of rows, each eight tokens, and four registers."""
    t, size = target.threads, target.tile.tokens
    each_matrix = len(tiles) * size // 2
    rows = {
        (i, half): tile * TILE_ROWS + half * 8 + (t.index() >> 2 & 7)
        for (i, tile), half in product(enumerate(tiles), range(2))
    }
    finishers = {
        key: [source.finisher(row, segment.call.x.factor) for source in segment.sources]
        for key, row in rows.items()
    }

    def store(first: int) -> None:
        outputs = []
        for eight, odd in product(range(first, min(first + _STORED_AT_ONCE, size), 8), range(2)):
            token = tokens.x_row + eight + (t.index() & 3) * 2 + odd
            y_row, valid = tokens.y_row(token), (token >= tokens.first) & (token < tokens.end)
            for (i, half), row in rows.items():
                own = sums[(i * size + eight) // 2 + half * 2 + odd :: each_matrix]
                products = [finish(x) for finish, x in zip(finishers[i, half], own, strict=True)]
                outputs.append((segment.locate(y_row, row, valid), products))
        for output, products in outputs:
            segment.store(y, output, products)

    for first in range(0, size, _STORED_AT_ONCE):
        pl.when(tokens.x_row + first < tokens.end)(partial(store, first))
