"""Matmul for up to four tokens, which is bound by memory.

A block takes only 16 rows, so that small matrices still fill the chip, and its four warps split
the columns. Each keeps several records in flight. The norm, the biases, a gate and the residual
are all inside, and with routes a block reads only its own token's expert.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.fragments import STEP, TILE_ROWS
from pallas_kernels.gate import Gate
from pallas_kernels.mosaic.decoding import float_pairs
from pallas_kernels.mosaic.projection import (
    Loaded,
    Segment,
    Source,
    block_counts,
    for_own_segment,
    largest_unit,
    output_type,
    run_with,
    with_grids,
)
from pallas_kernels.mosaic.staging import Staged
from pallas_kernels.mosaic.threads import THREADS, WARPS, Ref, Threads, Word, as_float, as_word
from pallas_kernels.operands import Linear, Norm
from pallas_kernels.tiles import Tile

_SUMS = 2 * WARPS * TILE_ROWS * 8  # words: each warp's result for each matrix of a gate


def shared_bytes(tile: Tile, tokens: int, columns: int) -> int:
    """An upper bound."""
    return 4 * (Staged.words(tokens, columns + WARPS * max(tile.columns, 256)) + _SUMS) + 1024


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

    unit = largest_unit(linears)
    depth = max(1, min(tile.columns // (2 if gate else 1) // unit, -(-columns // unit // WARPS)))
    # Zeros pad x to whole rounds, so that the loop has no ragged end.
    padded = columns + -columns % (depth * WARPS * unit)

    def body(refs: Any, y: Ref, shared: Ref, sums: Ref) -> None:
        x, weights, live, norm, residual, routes = refs
        pair, staged = lax.axis_index("pair"), Staged(t, shared, tokens, padded)

        def compute(segment: Segment, row_tile: jax.Array) -> None:
            starts = [((t.index() >> 5) + WARPS * i) * unit for i in range(depth)]
            loaded = [[s.load(row_tile, start, unit) for s in segment.sources] for start in starts]
            _stage(staged, x, lax.div(pair, pairs_for_each_x), norm, sums)
            parts = _multiply(segment.sources, staged, row_tile, starts, loaded)
            totals = _sum_over_warps(t, parts, sums)
            token, row = t.index() >> 4, row_tile * TILE_ROWS + (t.index() & 15)
            totals = [
                s.finisher(row)(total) for total, s in zip(totals, segment.sources, strict=True)
            ]
            segment.finish(totals, y, residual, pair + token, row, token < tokens)

        expert, experts = (0, 1) if routes is None else (routes[pair], linears[0].matrix.shape[0])

        @pl.when((pair < live[0] * used) & (expert < experts))
        def _() -> None:
            for_own_segment(t, weights, gate, expert, lax.axis_index("rows"), TILE_ROWS, compute)

    x = x if norm else x.astype(jnp.float16)
    return run_with(
        t,
        body,
        "matvec",
        (
            x,
            with_grids(linears),
            live,
            norm,
            residual,
            None if routes is None else routes.reshape(-1),
        ),
        out_type=jax.ShapeDtypeStruct((*lead, width), dtype),
        scratch_types=[
            plgpu.SMEM((Staged.words(tokens, padded),), jnp.int32),
            plgpu.SMEM((_SUMS,), jnp.int32),
        ],
        grid=(1 if routes is None else routes.size, sum(block_counts(linears, gate, TILE_ROWS))),
        grid_names=("pair", "rows"),
    )


def _stage(staged: Staged, x: Ref, first_row: jax.Array, norm: Norm | None, sums: Ref) -> None:
    """Copies the block's rows of x to shared memory as float16, normed if there is a norm."""
    t, columns = staged.t, x.shape[-1]
    vectors = [t.index() + first for first in range(0, staged.columns // 8, THREADS)]

    def eight(ref: Ref, row: Any, vector: Word) -> list[Word]:
        """The words of eight values, which are zeros past the row's end."""
        size = 2 * ref.dtype.itemsize
        at = (row * (columns // 8) + jnp.minimum(vector, columns // 8 - 1)) * size
        words = [word for offset in range(0, size, 4) for word in t.load(ref, at, 4, offset=offset)]
        return [jnp.where(vector < columns // 8, word, 0) for word in words]

    @pl.loop(0, staged.tokens)
    def _(token: jax.Array) -> None:
        loaded = [eight(x, first_row + token, vector) for vector in vectors]
        if norm:
            squares = sum(as_float(word) * as_float(word) for words in loaded for word in words)
            scale = lax.rsqrt(_sum_over_threads(t, squares, sums, token) / columns + norm.epsilon)
        for vector, words in zip(vectors, loaded, strict=True):
            if norm:
                both = zip(words, eight(norm.weight, 0, vector), strict=True)
                normed = [as_word(as_float(v) * scale * as_float(w)) for v, w in both]
                words = float_pairs(t, normed, "float32")
            staged.write(token, vector, words, vector < staged.columns // 8)

    t.sync()


def _sum_over_threads(t: Threads, value: Any, sums: Ref, token: jax.Array) -> Any:
    value = t.over_lanes(value, jnp.add, 32)
    t.store(sums, WARPS * token + (t.index() >> 5), [as_word(value)], where=t.index() & 31 == 0)
    t.sync()
    return sum(map(as_float, t.load(sums, WARPS * token, WARPS)))


def _multiply(
    sources: list[Source],
    staged: Staged,
    row_tile: jax.Array,
    starts: list[Word],
    first: list[list[Loaded]],
) -> list[list[jax.Array]]:
    """In each round, a warp takes a unit of each matrix at each of its `starts`."""
    t, stride = staged.t, len(starts) * WARPS * len(first[0][0]) * sources[0].layout.unit

    def advance(round: jax.Array, carried: Any) -> Any:
        sums, loaded = carried
        for start, slot in zip(starts, loaded, strict=True):
            column = start + round * stride
            streams = [
                s.decode(own, row_tile, column + stride)
                for s, own in zip(sources, slot, strict=True)
            ]
            for step, operands in enumerate(zip(*streams, strict=True)):
                b = staged.operands(0, column, step * STEP)
                for (chains, a), j in product(zip(sums, operands, strict=True), range(4)):
                    chains[j % 2] = t.mma(chains[j % 2], a[4 * j : 4 * j + 4], b[2 * j : 2 * j + 2])
        return sums, loaded

    # Two chains of sums for each matrix hide the latency of `mma`.
    zeros = [[[t.each(0, jnp.float32)] * 4] * 2] * len(sources)
    sums, _ = lax.fori_loop(0, staged.columns // stride, advance, (zeros, first))
    return [[p + q for p, q in zip(*chains, strict=True)] for chains in sums]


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
