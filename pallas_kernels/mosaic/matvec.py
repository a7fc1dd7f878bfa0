"""Matmul for up to four tokens, which is bound by memory.

A block takes only 16 rows, so that small matrices still fill the chip, and its four warps split
the columns. Each keeps several records in flight. The norm, the biases, a gate and the residual
are all inside, and with routes a block reads only its own token's expert.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.fragments import STEP, TILE_ROWS
from pallas_kernels.gate import Gate
from pallas_kernels.mosaic.decoding import Record
from pallas_kernels.mosaic.projection import (
    Segment,
    Source,
    block_counts,
    for_own_segment,
    output_type,
    run_with,
)
from pallas_kernels.mosaic.staging import Staged
from pallas_kernels.mosaic.threads import THREADS, WARPS, Ref, Threads, Word, as_float, as_word
from pallas_kernels.operands import Linear, Norm
from pallas_kernels.tiles import Tile

_SUMS = 2 * WARPS * TILE_ROWS * 8  # words: each warp's result for each matrix of a gate


def shared_bytes(tokens: int, columns: int) -> int:
    return 4 * (Staged.words(tokens, columns) + _SUMS) + 1024


def matvec(
    t: Threads,
    tile: Tile,
    x: jax.Array,
    linears: Sequence[Linear],
    live: jax.Array,
    norm: Norm | None,
    gate: Gate | None,
    residual: jax.Array | None,
    routes: jax.Array | None,
) -> jax.Array:
    columns, (width, dtype) = x.shape[-1], output_type(linears, gate)
    lead, tokens = (x.shape[:1], len(x)) if routes is None else (routes.shape, 1)
    used, pairs_for_each_x = (
        (1, 1) if routes is None else (lead[1], routes.size * columns // x.size)
    )

    def body(refs: Any, y: Ref, shared: Ref, sums: Ref) -> None:
        x, linears, live, norm, residual, routes = refs
        pair, staged = lax.axis_index("pair"), Staged(t, shared, tokens, columns)

        def compute(segment: Segment, row_tile: jax.Array) -> None:
            depth = max(1, tile.columns // len(segment.sources))
            ahead = [_first_records(source, row_tile, depth) for source in segment.sources]
            _stage(staged, x, pair // pairs_for_each_x, norm, sums)
            totals = [
                _multiply(s, staged, row_tile, a)
                for s, a in zip(segment.sources, ahead, strict=True)
            ]
            totals = _sum_over_warps(t, totals, sums)
            token, row = t.index() >> 4, row_tile * TILE_ROWS + (t.index() & 15)
            totals = [total + s.bias(row) for total, s in zip(totals, segment.sources, strict=True)]
            segment.finish(totals, y, residual, pair + token, row, token < tokens)

        @pl.when(pair < live[0] * used)
        def _() -> None:
            expert = 0 if routes is None else routes[pair]
            for_own_segment(t, linears, gate, expert, lax.axis_index("rows"), TILE_ROWS, compute)

    x = x if norm else x.astype(jnp.float16)
    return run_with(
        t,
        body,
        "matvec",
        (x, list(linears), live, norm, residual, None if routes is None else routes.reshape(-1)),
        out_type=jax.ShapeDtypeStruct((*lead, width), dtype),
        scratch_types=[
            plgpu.SMEM((Staged.words(tokens, columns),), jnp.int32),
            plgpu.SMEM((_SUMS,), jnp.int32),
        ],
        grid=(1 if routes is None else routes.size, sum(block_counts(linears, gate, TILE_ROWS))),
        grid_names=("pair", "rows"),
    )


def _first_records(source: Source, row_tile: jax.Array, columns: int) -> list[list[Word]]:
    depth = max(1, min(columns // source.layout.unit, -(-source.units // WARPS)))
    return [source.load(row_tile, (source.t.index() >> 5) + WARPS * i) for i in range(depth)]


def _stage(staged: Staged, x: Ref, first_row: jax.Array, norm: Norm | None, sums: Ref) -> None:
    """Copies the block's rows of x to shared memory as float16, normed if there is a norm."""
    t, vectors = staged.t, staged.columns // 8
    places = [t.index() + first for first in range(0, vectors, THREADS)]

    def eight(ref: Ref, row: Any, place: Word) -> list[jax.Array]:
        at = row * staged.columns + 8 * jnp.minimum(place, vectors - 1)
        return [as_float(word) for offset in (0, 4) for word in t.load(ref, at, 4, offset=offset)]

    @pl.loop(0, staged.tokens)
    def _(token: jax.Array) -> None:
        row = first_row + token
        if norm:
            values = [eight(x, row, place) for place in places]
            each = (
                jnp.where(p < vectors, sum(v * v for v in vs), 0)
                for p, vs in zip(places, values, strict=True)
            )
            squares = _sum_over_threads(t, sum(each), sums, token)
            scale = lax.rsqrt(squares * (1 / staged.columns) + norm.epsilon)
        for i, place in enumerate(places):
            if norm:
                normed = [
                    v * scale * w
                    for v, w in zip(values[i], eight(norm.weight, 0, place), strict=True)
                ]
                pairs = [t.pair(*normed[j : j + 2]) for j in range(0, 8, 2)]
            else:
                pairs = t.load(x, 4 * (row * vectors + jnp.minimum(place, vectors - 1)), 4)
            staged.write(token, place, pairs, place < vectors)

    t.sync()


def _sum_over_threads(t: Threads, value: Any, sums: Ref, token: jax.Array) -> Any:
    for distance in (16, 8, 4, 2, 1):
        value += t.exchange(value, distance)
    t.store(sums, WARPS * token + (t.index() >> 5), [as_word(value)], where=t.index() & 31 == 0)
    t.sync()
    return sum(map(as_float, t.load(sums, WARPS * token, WARPS)))


def _multiply(
    source: Source, staged: Staged, row_tile: jax.Array, ahead: list[list[Word]]
) -> list[jax.Array]:
    t, layout, stride = source.t, source.layout, WARPS * len(ahead)
    zeros = [t.each(0, jnp.float32)] * 4

    def advance(i: jax.Array, carried: Any) -> Any:
        totals, records, following = *carried, []
        for slot, words in enumerate(records):
            unit = (t.index() >> 5) + i * stride + slot * WARPS
            record, first = (
                Record(t, layout, words),
                jnp.minimum(unit, source.units - 1) * layout.unit,
            )
            chains = [zeros, zeros]  # two, to hide the latency of `mma`
            for step in range(layout.unit // STEP):
                a, b = record.operands(step), staged.operands(0, first, step * STEP)
                for j in range(4):
                    chains[j % 2] = t.mma(chains[j % 2], a[4 * j : 4 * j + 4], b[2 * j : 2 * j + 2])
            inside = unit < source.units
            totals = [
                total + jnp.where(inside, p + q, 0)
                for total, p, q in zip(totals, *chains, strict=True)
            ]
            following.append(source.load(row_tile, unit + stride))
        return totals, following

    return lax.fori_loop(0, -(-source.units // stride), advance, (zeros, ahead))[0]


def _sum_over_warps(t: Threads, totals: list[list[jax.Array]], sums: Ref) -> list[Any]:
    """Leaves thread 16 * token + row with that sum of each matrix."""
    thread = t.index()
    own = ((thread & 3) * 2 * TILE_ROWS + (thread >> 2 & 7)) * WARPS + (thread >> 5)
    for m, registers in enumerate(totals):
        for i, value in enumerate(registers):
            half, token = divmod(i, 2)
            t.store(
                sums, own + (m * THREADS + token * TILE_ROWS + half * 8) * WARPS, [as_word(value)]
            )
    t.sync()
    return [
        sum(map(as_float, t.load(sums, (m * THREADS + thread) * WARPS, WARPS)))
        for m in range(len(totals))
    ]
