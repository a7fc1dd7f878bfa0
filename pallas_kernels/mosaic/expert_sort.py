"""Sorts a step's (token, choice) pairs into tiles of one expert each, within a single block.

It is a counting sort with atomics in shared memory. The order of the tiles, and of the pairs of one
expert, varies from run to run. No result depends on it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.gpu_sizes import THREADS
from pallas_kernels.mosaic.loops import (
    LOADS_IN_FLIGHT,
    block_strided_loop,
    thread_items,
    unsigned_ceil_div,
)
from pallas_kernels.mosaic.threads import Ref, Threads, Word
from pallas_kernels.mosaic.token_tiles import ExpertTiling


def shared_words(num_local_experts: int) -> int:
    """A counter for each local expert, one for all other pairs, and one for the tiles."""
    return num_local_experts + 2


def sort_by_expert(
    threads: Threads,
    routes: Ref,
    tiling: ExpertTiling,
    counters: Ref,
    *,
    live_pairs: Any,
    num_local_experts: int,
) -> None:
    """Fills the tables of `tiling`, which holds refs. `counters` is shared memory."""
    num_tiles, tile_tokens = tiling.pairs.shape
    discard_counter = num_local_experts  # for padding, and for experts on other devices
    tile_counter = num_local_experts + 1

    def fill_with_zeros(ref: Ref, count: int) -> None:
        def write(index: Word, zero: Word, in_bounds: Any) -> None:
            threads.store(ref, index, [zero], where=in_bounds)

        block_strided_loop(threads, count, lambda _: threads.per_thread(0), write)

    def for_each_pair(visit: Callable[[Word, Word], None]) -> None:
        @pl.loop(0, unsigned_ceil_div(live_pairs, LOADS_IN_FLIGHT * THREADS))
        def _(iteration: jax.Array) -> None:
            pairs = thread_items(threads, iteration, LOADS_IN_FLIGHT)
            experts = [threads.load(routes, jnp.minimum(pair, live_pairs - 1))[0] for pair in pairs]
            for pair, expert in zip(pairs, experts, strict=True):
                visit(pair, jnp.where(pair < live_pairs, expert, discard_counter))

    def count_pair(pair: Word, expert: Word) -> None:
        threads.atomic_add(counters, expert, 1)

    def read_count(expert: Word) -> Word:
        index = jnp.where(expert < num_local_experts, expert, discard_counter)
        return threads.load(counters, index)[0]

    def allocate_tiles(expert: Word, count: Word, is_local: Any) -> None:
        """Reserves an expert's tiles, and turns its counter into the next free row of these."""
        count = jnp.where(is_local, count, 0)
        first_tile = threads.atomic_add(
            counters, tile_counter, unsigned_ceil_div(count, tile_tokens)
        )
        threads.store(counters, expert, [first_tile * tile_tokens], where=is_local)

        # All threads must loop equally often, so this allows for an expert that has every pair.
        @pl.loop(0, unsigned_ceil_div(live_pairs, tile_tokens))
        def _(i: jax.Array) -> None:
            remaining = count - i * tile_tokens
            threads.store(tiling.experts, first_tile + i, [expert], where=remaining > 0)
            threads.store(
                tiling.counts,
                first_tile + i,
                [jnp.minimum(remaining, tile_tokens)],
                where=remaining > 0,
            )

    def place_pair(pair: Word, expert: Word) -> None:
        row = threads.atomic_add(counters, expert, 1)
        threads.store(tiling.pairs, row, [pair], where=expert < num_local_experts)

    fill_with_zeros(counters, shared_words(num_local_experts))
    fill_with_zeros(tiling.counts, num_tiles)
    threads.syncthreads()
    for_each_pair(count_pair)
    threads.syncthreads()
    block_strided_loop(threads, num_local_experts, read_count, allocate_tiles)
    threads.syncthreads()
    for_each_pair(place_pair)
