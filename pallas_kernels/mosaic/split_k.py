"""Split-K without a second kernel: the block that finishes last adds up the partial sums."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu_sizes import THREADS, largest_divisor
from pallas_kernels.mosaic.launch import zeroed_counters
from pallas_kernels.mosaic.threads import Ref, Threads, as_float, as_words

_WORDS_IN_FLIGHT = 32  # of partial sums, which one thread loads before it adds any


@dataclass(frozen=True)
class SplitK:
    """A reduction in which `num_splits` blocks contribute to each tile of the output.

    Each block writes its partial sums to a workspace in global memory. They are added in a fixed
    order, so the result is deterministic, which it would not be with atomic adds.
    """

    num_tiles: int
    num_splits: int
    values_per_thread: int

    def counters(self) -> jax.Array | None:
        return zeroed_counters(self.num_tiles) if self.num_splits > 1 else None

    def workspace_type(self) -> jax.ShapeDtypeStruct:
        """The workspace is a second output of the kernel, with one word if it is not needed."""
        num_words = self.num_tiles * self.num_splits * self.values_per_thread * THREADS
        return jax.ShapeDtypeStruct((num_words if self.num_splits > 1 else 1,), jnp.float32)

    def reduce(
        self,
        threads: Threads,
        partial_sums: Sequence[jax.Array],
        epilogue: Callable[[Sequence[jax.Array]], None],
        *,
        tile: Any,
        split: Any,
        workspace: Ref,
        counters: Ref,
    ) -> None:
        """Contributes this block's sums. One of the tile's blocks then calls epilogue(totals)."""
        if self.num_splits == 1:
            epilogue(partial_sums)
            return
        vector_size = math.gcd(self.values_per_thread, 4)
        vector_starts = range(0, self.values_per_thread, vector_size)

        def workspace_index(split: Any) -> jax.Array:
            block_words = self.values_per_thread * THREADS
            return (tile * self.num_splits + split) * block_words + threads.index() * vector_size

        def add_split(split: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            index = workspace_index(split)
            words = []
            for i in vector_starts:
                words += threads.load(workspace, index, vector_size, offset=i * THREADS)
            return [total + as_float(word) for total, word in zip(totals, words, strict=True)]

        index = workspace_index(split)
        for i in vector_starts:
            vector = partial_sums[i : i + vector_size]
            threads.store(workspace, index + i * THREADS, as_words(vector))

        @pl.when(threads.is_last_block(counters, tile, self.num_splits))
        def _() -> None:
            zeros = [threads.per_thread(0, jnp.float32)] * self.values_per_thread
            unroll = largest_divisor(self.num_splits, _WORDS_IN_FLIGHT // self.values_per_thread)
            epilogue(lax.fori_loop(0, self.num_splits, add_split, zeros, unroll=unroll))
