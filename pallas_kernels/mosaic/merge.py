"""Joins partial results of attention: first those of a block's warps, then those of its splits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu_sizes import THREADS
from pallas_kernels.mosaic.attention_shape import Shape
from pallas_kernels.mosaic.threads import Ref, Threads, Word, as_float, as_word

NEVER = -1e30
_AT_ONCE = 8  # parts that a thread loads before it needs any


@dataclass(frozen=True)
class Merged:
    """Four features of one query, for each thread. Sums are relative to the top score."""

    row: Word
    feature: Word
    valid: jax.Array
    top: jax.Array
    total: jax.Array
    outputs: list[jax.Array]

    def store_as_part(self, t: Threads, shape: Shape, memory: Ref, part: Any) -> None:
        start = (part * shape.queries + self.row) * shape.result_words
        t.store(memory, start + self.feature, list(map(as_word, self.outputs)), where=self.valid)
        summary, leads = [as_word(self.top), as_word(self.total)], self.valid & (self.feature == 0)
        t.store(memory, start + shape.heads.v_head_dim, summary, where=leads)


def merge(
    t: Threads,
    shape: Shape,
    memory: Ref,
    emit: Callable[[Merged], None],
    *,
    first_part: Any,
    parts: Any,
    rows: jax.Array,
) -> None:
    """`memory` holds [part, a block's queries, `result_words`]."""
    size, vectors = shape.heads.v_head_dim, shape.heads.v_head_dim // 4
    at_once = parts if isinstance(parts, int) else _AT_ONCE

    @pl.loop(0, lax.div(rows * vectors + THREADS - 1, THREADS))
    def _(round: jax.Array) -> None:
        item = round * THREADS + t.index()
        row, feature = jnp.minimum(lax.div(item, vectors), rows - 1), lax.rem(item, vectors) * 4

        def load(part: Any) -> list[jax.Array]:
            own = first_part + jnp.minimum(part, parts - 1)
            start = (own * shape.queries + row) * shape.result_words
            words = t.load(memory, start + size, 2) + t.load(memory, start + feature, 4)
            top, *sums = map(as_float, words)
            return [jnp.where(t.each(part) < parts, top, 2 * NEVER), *sums]

        def add_parts(i: Any, state: list[list[jax.Array]]) -> list[list[jax.Array]]:
            return [_join(state + [load(i * at_once + j) for j in range(at_once)])]

        state = add_parts(0, [])
        if not isinstance(parts, int):
            state = lax.fori_loop(1, lax.div(parts + at_once - 1, at_once), add_parts, state)
        top, total, *outputs = state[0]
        emit(Merged(row, feature, item < rows * vectors, top, total, outputs))


def _join(parts: list[list[jax.Array]]) -> list[jax.Array]:
    """Each is a top score, then sums that are relative to it."""
    if len(parts) == 1:
        return parts[0]
    top = reduce(jnp.maximum, [part[0] for part in parts])
    fades = [jnp.exp2(part[0] - top) for part in parts]
    faded = [[x * fade for x in part[1:]] for part, fade in zip(parts, fades, strict=True)]
    return [top, *(reduce(jnp.add, column) for column in zip(*faded, strict=True))]
