"""Matmul for large steps: weights are dequantized to float16 once, for XLA's own GEMM."""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.fragments import STEP, TILE_ROWS
from pallas_kernels.gpu_sizes import WARPS
from pallas_kernels.mosaic.activations import HEADROOM
from pallas_kernels.mosaic.dequantize import MINUS_ZERO, constant_pair
from pallas_kernels.mosaic.launch import Target, divisor, launch
from pallas_kernels.mosaic.projection import Projection, Segment, for_own_segment
from pallas_kernels.mosaic.threads import Ref, Threads, Word
from pallas_kernels.mosaic.token_tiles import InOrder
from pallas_kernels.reference import join_products

_WARP_COLUMNS = 256


def gemm(target: Target, call: Projection) -> jax.Array:
    tokens, as_float16 = len(call.x.values), replace(target.tile, int8=False, tokens=8)
    x = InOrder(tokens).rounded(replace(target, tile=as_float16), call.x, call.live)
    # A matrix with a scale of its own has large weights, which need float32's range.
    plain = all(linear.scale is None for linear in call.linears)
    # The sums are float32 either way. Those that XLA must read again are stored in half the bytes.
    halved = plain and call.as_hidden and x.factor == HEADROOM
    # Otherwise x's factor goes into the weights, which saves a pass over the result.
    gain = x.factor if plain and not halved else 1.0
    weights = dequantize(target.threads, replace(call, x=x, gate=None, residual=None), gain)
    stored = jnp.float16 if halved else jnp.float32
    y = lax.dot_general(x.values, weights, (((1,), (1,)), ((), ())), preferred_element_type=stored)
    y = y[:tokens].astype(jnp.float32) * (x.factor / gain)
    ends = list(accumulate(linear.matrix.rows for linear in call.linears))
    y = join_products(jnp.split(y, ends[:-1], 1), call.linears, call.gate, routes=None)
    if call.residual is not None:
        y += call.residual
    return (y * (1 / HEADROOM)).astype(jnp.float16) if call.as_hidden else y


def dequantize(t: Threads, call: Projection, gain: float) -> jax.Array:
    """float16 [the rows of all matrices, columns], times `gain`.

    It never reads x. Taking it as an operand keeps XLA from dequantizing every layer at the start.
    """
    columns = call.x.columns
    span = call.unit * divisor(columns // call.unit, _WARP_COLUMNS // call.unit)

    def body(refs: Any, y: Ref) -> None:
        call, grids = refs
        thread = t.index()
        column = (lax.axis_index("columns") * WARPS + (thread >> 5)) * span

        def compute(segment: Segment, tile: jax.Array) -> None:
            (source,) = segment.sources
            records = list(map(source.record, source.load(tile, column, span)))
            steps = [(record, i) for record in records for i in range(source.layout.unit // STEP)]
            for number, (record, step) in enumerate(steps):
                pairs = record.operands(step)
                if gain != 1:
                    pairs = [t.pair_fma(pair, constant_pair(gain), MINUS_ZERO) for pair in pairs]
                for half in range(2):
                    row = tile * TILE_ROWS + half * 8 + (thread >> 2 & 7)
                    valid = (row < source.linear.matrix.rows) & (column < columns)
                    start = (segment.first_column + row) * (columns // 2) + (column >> 1)
                    for first in (0, 4):
                        place = start + number * (STEP // 2) + 4 * (first + (thread & 3))
                        words = _transposed(t, pairs[half::2][first : first + 4])
                        t.store(y, place, words, where=valid)

        block = lax.axis_index("rows")
        for_own_segment(t, call, grids, compute, expert=0, block=block, rows=TILE_ROWS)

    return launch(
        t,
        body,
        "dequantize",
        (call, call.grids()),
        out_type=jax.ShapeDtypeStruct((sum(call.outputs), columns), jnp.float16),
        grid={"rows": call.blocks(TILE_ROWS), "columns": -(-columns // (span * WARPS))},
    )


def _transposed(t: Threads, words: list[Word]) -> list[Word]:
    """Among each four lanes, lane q gets word q of every lane: eight neighbouring weights."""
    words = list(words)
    for bit in (1, 2):
        upper = t.index() & bit != 0
        for low in (i for i in range(4) if not i & bit):
            got = t.exchange(jnp.where(upper, words[low], words[low | bit]), bit)
            words[low] = jnp.where(upper, got, words[low])
            words[low | bit] = jnp.where(upper, words[low | bit], got)
    return words
