"""The main loop of the `matvec` kernel, in which a block's warps share out the columns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.fragments import K_STEP
from pallas_kernels.gpu_sizes import WARPS
from pallas_kernels.mosaic.activations import FLOAT16_K_STEP_WORDS, SharedActivations
from pallas_kernels.mosaic.launch import KernelConfig
from pallas_kernels.mosaic.projection import Projection
from pallas_kernels.mosaic.threads import Word
from pallas_kernels.mosaic.weight_loader import KStep, Records, WeightLoader

# Consecutive `mma`s alternate between two accumulators, so that neither waits for the other.
_NUM_ACCUMULATORS = 2

_Accumulators = list[list[jax.Array]]  # [accumulator][register], for one matrix


@dataclass(frozen=True)
class ColumnPartition:
    """How the columns are divided among blocks, loop iterations and warps.

    Each of `num_splits` blocks takes a contiguous range. In each iteration, the block's warps take
    turns at its next chunks, until each warp has `chunks_per_warp`.
    """

    chunk_columns: int  # whole records of every matrix
    chunks_per_warp: int
    iterations: int
    num_splits: int

    @classmethod
    def choose(
        cls, config: KernelConfig, projection: Projection, max_splits: int
    ) -> ColumnPartition:
        chunk_columns = projection.record_columns
        num_chunks = ceil_div(projection.x.columns, chunk_columns)
        total_per_warp = ceil_div(num_chunks, WARPS * max_splits)
        num_matrices = 2 if projection.gate else 1
        max_per_warp = max(1, config.tile.columns // num_matrices // chunk_columns)
        iterations = ceil_div(total_per_warp, max_per_warp)
        chunks_per_warp = ceil_div(total_per_warp, iterations)
        return cls(
            chunk_columns=chunk_columns,
            chunks_per_warp=chunks_per_warp,
            iterations=iterations,
            num_splits=ceil_div(num_chunks, WARPS * chunks_per_warp * iterations),
        )

    @property
    def iteration_columns(self) -> int:
        return WARPS * self.chunks_per_warp * self.chunk_columns

    @property
    def block_columns(self) -> int:
        """x is padded with zeros to whole iterations, so that the loop needs no remainder."""
        return self.iterations * self.iteration_columns

    def shared_words(self, num_tokens: int) -> int:
        """The shared memory for a block's columns of x, as float16."""
        return num_tokens * SharedActivations.row_stride(self.block_columns // 2)


class MatvecMainloop:
    """Multiplies one tile of 16 rows, of one matrix or of gate and up, by the staged tokens."""

    def __init__(
        self,
        config: KernelConfig,
        loaders: list[WeightLoader],
        partition: ColumnPartition,
        *,
        row_tile: jax.Array,
        first_column: jax.Array,
    ) -> None:
        """Starts loading the first iteration's weights, which depend on no earlier kernel."""
        self.row_tile = row_tile
        self.first_column = first_column
        self._threads = config.threads
        self._loaders = loaders
        self._partition = partition
        self._few_registers = config.tile.few_registers
        self._prefetch_distance = min(config.tile.prefetch, partition.iterations - 1)

        thread = self._threads.index()
        # The first column of each of the warp's chunks, within an iteration.
        self._chunk_starts = [
            ((thread >> 5) + WARPS * i) * partition.chunk_columns
            for i in range(partition.chunks_per_warp)
        ]
        self._first_weights = [
            [
                loader.load(row_tile, first_column + chunk_start, partition.chunk_columns)
                for loader in loaders
            ]
            for chunk_start in self._chunk_starts
        ]
        self._threads.pin_loads(jax.tree.leaves(self._first_weights))
        if self._prefetch_distance:  # thread i prefetches iteration i + 1
            self._prefetch(thread + 1, where=thread < self._prefetch_distance)

    def run(self, x: SharedActivations, iterations: Any) -> list[list[jax.Array]]:
        """Returns, for each matrix, the `mma` result [16 rows, 8 tokens] of this warp's columns."""
        threads, partition = self._threads, self._partition

        def iterate(
            iteration: jax.Array, carry: tuple[list[_Accumulators], list[list[Records]]]
        ) -> Any:
            accs, weights = carry
            if 0 < self._prefetch_distance < partition.iterations - 1:
                ahead = threads.per_thread(iteration + self._prefetch_distance + 1)
                self._prefetch(ahead, where=(threads.index() == 0) & (ahead < partition.iterations))
            for chunk_start, chunk_weights in zip(self._chunk_starts, weights, strict=True):
                column = chunk_start + iteration * partition.iteration_columns
                # The last iteration reloads its own weights, which are still in a cache.
                next_iteration = jnp.minimum(iteration + 1, partition.iterations - 1)
                next_column = chunk_start + next_iteration * partition.iteration_columns
                for acc, loader, records in zip(accs, self._loaders, chunk_weights, strict=True):
                    k_steps = loader.consume_and_reload(
                        records, self.row_tile, self.first_column + next_column
                    )
                    for i, k_step in enumerate(k_steps):
                        self._accumulate(acc, k_step, x, column, offset=i * FLOAT16_K_STEP_WORDS)
            return accs, weights

        zero = threads.per_thread(0, jnp.float32)
        zeros = [[[zero] * 4] * _NUM_ACCUMULATORS] * len(self._loaders)
        accs, _ = lax.fori_loop(0, iterations, iterate, (zeros, self._first_weights))
        return [[even + odd for even, odd in zip(*acc, strict=True)] for acc in accs]

    def _accumulate(
        self, acc: _Accumulators, k_step: KStep, x: SharedActivations, column: Word, *, offset: int
    ) -> None:
        """Adds one k-step to `acc` in place. Its activations lie `offset` words after `column`."""
        if self._few_registers:
            self._threads.scheduling_barrier()
        b = x.b_fragments(first_token=0, word=column >> 1, offsets=[offset, offset + 16])
        a = k_step.float16_fragments()
        for k in range(K_STEP // 16):
            turn = k % _NUM_ACCUMULATORS
            acc[turn] = self._threads.mma(acc[turn], a[4 * k : 4 * k + 4], b[2 * k : 2 * k + 2])

    def _prefetch(self, iteration: Word, *, where: Any) -> None:
        num_columns = self._partition.iteration_columns
        for loader in self._loaders:
            first_column = self.first_column + iteration * num_columns
            loader.prefetch_l2(self.row_tile, first_column, num_columns, where)
