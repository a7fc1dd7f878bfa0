"""Merges attention results over different keys: first a block's warps, then a sequence's splits.

A partial result is a query's unnormalized output, followed by the maximum and the sum of its online
softmax. To merge, each part is rescaled to the common maximum.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu_sizes import THREADS
from pallas_kernels.mosaic.attention_layout import AttentionLayout
from pallas_kernels.mosaic.loops import unsigned_ceil_div
from pallas_kernels.mosaic.threads import Ref, Threads, Word, as_floats, as_words

# Both are finite, since infinity minus infinity is NaN. A masked score lies so far below even the
# initial maximum that its weight is always zero.
INITIAL_MAX = -1e30
MASKED_SCORE = 2 * INITIAL_MAX

_PARTS_IN_FLIGHT = 8  # that a thread loads before it uses the first


class _Partial(NamedTuple):
    row_max: jax.Array
    sums: list[jax.Array]  # the softmax's sum, then four outputs; all are relative to `row_max`


@dataclass(frozen=True)
class MergedResult:
    """Four neighbouring features of one query in each thread, not yet divided by `row_sum`."""

    row: Word  # the query, within the block
    feature: Word
    is_valid: jax.Array
    row_max: jax.Array
    row_sum: jax.Array
    outputs: list[jax.Array]

    def store_partial(
        self, threads: Threads, layout: AttentionLayout, memory: Ref, part: Any
    ) -> None:
        """Writes it as one part of a further merge."""
        start = (part * layout.block_queries + self.row) * layout.partial_words
        threads.store(memory, start + self.feature, as_words(self.outputs), where=self.is_valid)
        statistics = as_words([self.row_max, self.row_sum])
        writes_statistics = self.is_valid & (self.feature == 0)
        threads.store(memory, start + layout.heads.v_head_dim, statistics, where=writes_statistics)


def merge_partials(
    threads: Threads,
    layout: AttentionLayout,
    memory: Ref,
    consume: Callable[[MergedResult], None],
    *,
    first_part: Any,
    num_parts: Any,
    num_queries: jax.Array,
) -> None:
    """Merges parts of `memory`, [parts, block_queries, partial_words], and passes on the results.

    The block's threads stride over the queries' features, four to a thread.
    """
    v_head_dim = layout.heads.v_head_dim
    vectors_per_query = v_head_dim // 4
    is_static = isinstance(num_parts, int)
    batch_size = num_parts if is_static else _PARTS_IN_FLIGHT

    @pl.loop(0, unsigned_ceil_div(num_queries * vectors_per_query, THREADS))
    def _(iteration: jax.Array) -> None:
        item = iteration * THREADS + threads.index()
        row = jnp.minimum(lax.div(item, vectors_per_query), num_queries - 1)
        feature = lax.rem(item, vectors_per_query) * 4

        def load_part(part: Any) -> _Partial:
            """Past the last part it reads that one again, and gives it a weight of zero."""
            clamped_part = first_part + jnp.minimum(part, num_parts - 1)
            start = (clamped_part * layout.block_queries + row) * layout.partial_words
            statistics = threads.load(memory, start + v_head_dim, 2)
            outputs = threads.load(memory, start + feature, 4)
            row_max, *sums = as_floats(statistics + outputs)
            exists = threads.per_thread(part) < num_parts
            return _Partial(jnp.where(exists, row_max, MASKED_SCORE), sums)

        def load_batch(batch: Any) -> list[_Partial]:
            return [load_part(batch * batch_size + i) for i in range(batch_size)]

        def add_batch(batch: jax.Array, merged: _Partial) -> _Partial:
            return _combine([merged, *load_batch(batch)])

        merged = _combine(load_batch(0))
        if not is_static:
            merged = lax.fori_loop(1, unsigned_ceil_div(num_parts, batch_size), add_batch, merged)
        row_sum, *outputs = merged.sums
        consume(
            MergedResult(
                row=row,
                feature=feature,
                is_valid=item < num_queries * vectors_per_query,
                row_max=merged.row_max,
                row_sum=row_sum,
                outputs=outputs,
            )
        )


def _combine(parts: list[_Partial]) -> _Partial:
    if len(parts) == 1:
        return parts[0]
    row_max = reduce(jnp.maximum, [part.row_max for part in parts])
    rescales = [jnp.exp2(part.row_max - row_max) for part in parts]
    rescaled = [
        [value * rescale for value in part.sums]
        for part, rescale in zip(parts, rescales, strict=True)
    ]
    return _Partial(row_max, [reduce(jnp.add, terms) for terms in zip(*rescaled, strict=True)])
