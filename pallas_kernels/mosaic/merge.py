"""Joins the parts of split attention, reading only those that held keys."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.heads import Heads
from pallas_kernels.mosaic.projection import run_with
from pallas_kernels.mosaic.threads import Ref, Threads, as_float
from pallas_kernels.operands import Positions

NEVER = -1e30
_AT_ONCE = 4  # parts that a thread loads before it needs any


@dataclass(frozen=True)
class KeyBlocks:
    """The blocks of keys that a tile of tokens can see."""

    first: jax.Array
    count: jax.Array

    @classmethod
    def of(cls, at: Positions, number: jax.Array, heads: Heads, keys: int) -> KeyBlocks:
        position = at.tiles[number, 2]
        first = lax.div(jnp.maximum(position - heads.window + 1, 0), keys) * bool(heads.window)
        return cls(first, lax.div(last_seen(at, number), keys) + 1 - first)


def last_seen(at: Positions, tile: jax.Array) -> jax.Array:
    """The last position that any token of a tile attends to."""
    own = at.tiles[tile, 2] + at.tiles[tile, 1] - 1
    return own if at.horizons is None else jnp.maximum(own, at.horizons[at.tiles[tile, 3]])


def with_sink(t: Threads, top: jax.Array, total: jax.Array, sinks: Ref, head: Any) -> jax.Array:
    """The factor that normalizes outputs. A sink is a key that is always seen and has no value."""
    if sinks is not None:
        total += jnp.exp2(as_float(t.load(sinks, head)[0]) * math.log2(math.e) - top)
    return 1 / total


def merge(
    t: Threads,
    outputs: jax.Array,
    weights: jax.Array,
    heads: Heads,
    at: Positions,
    keys: int,
    sinks: jax.Array | None,
) -> jax.Array:
    """A block takes 64 features of one query; eight lanes share the parts of each four."""
    tokens, _, splits, size = outputs.shape

    def body(refs: Any, y: Ref) -> None:
        outputs, weights, at, sinks = refs
        number, head, work = (lax.axis_index(name) for name in ("tile", "head", "work"))
        offset = lax.div(work, size // 64)
        feature = lax.rem(work, size // 64) * 64 + (t.index() >> 5) * 16 + (t.index() & 3) * 4

        @pl.when(offset < at.tiles[number, 1])
        def _() -> None:
            row = (at.tiles[number, 0] + offset) * heads.queries + head
            used = jnp.minimum(KeyBlocks.of(at, number, heads, keys).count, splits)

            def add_parts(i: jax.Array, state: list[jax.Array]) -> list[jax.Array]:
                for j in range(_AT_ONCE):
                    part = (i * _AT_ONCE + j) * 8 + (t.index() >> 2 & 7)
                    place = row * splits + jnp.minimum(part, used - 1)
                    four = t.load(outputs, place * size + feature, 4)
                    top, *sums = map(as_float, t.load(weights, 2 * place, 2) + four)
                    state = _join(state, [jnp.where(part < used, top, 2 * NEVER), *sums])
                return state

            state = [t.each(x, jnp.float32) for x in (NEVER, 0, 0, 0, 0, 0)]
            state = lax.fori_loop(0, lax.div(used - 1, 8 * _AT_ONCE) + 1, add_parts, state)
            for distance in (4, 8, 16):
                state = _join(state, [t.exchange(value, distance) for value in state])
            factor = with_sink(t, state[0], state[1], sinks, head)
            pairs = [t.pair(state[j] * factor, state[j + 1] * factor) for j in (2, 4)]
            t.store(y, (row * size + feature) >> 1, pairs, where=t.index() & 28 == 0)

    return run_with(
        t,
        body,
        "merge",
        (outputs, weights, at, sinks),
        out_type=jax.ShapeDtypeStruct((tokens, heads.queries * size), jnp.float16),
        grid=(len(at.tiles), heads.queries, min(at.tile_tokens, tokens) * size // 64),
        grid_names=("tile", "head", "work"),
    )


def _join(a: list[jax.Array], b: list[jax.Array]) -> list[jax.Array]:
    """Each is a top score, then sums that are relative to it."""
    top = jnp.maximum(a[0], b[0])
    keep_a, keep_b = jnp.exp2(a[0] - top), jnp.exp2(b[0] - top)
    return [top, *(x * keep_a + y * keep_b for x, y in zip(a[1:], b[1:], strict=True))]
