"""The main loop of the `matvec` kernel, in which a block's warps share out the columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.fragments import K_STEP
from pallas_kernels.gpu_sizes import WARPS, largest_divisor
from pallas_kernels.mosaic import group_sums
from pallas_kernels.mosaic.activations import FLOAT16_K_STEP_WORDS, SharedActivations
from pallas_kernels.mosaic.launch import KernelConfig
from pallas_kernels.mosaic.projection import Projection, common_record_columns
from pallas_kernels.mosaic.threads import Word
from pallas_kernels.mosaic.weight_loader import KStep, Records, WeightLoader
from pallas_kernels.operands import Linear

# Consecutive `mma`s alternate between two accumulators, so that neither waits for the other.
_NUM_ACCUMULATORS = 2

_Sums = list[Any]  # what a thread has added up so far for one matrix


@dataclass(frozen=True)
class ColumnPartition:
    """How the columns are divided among blocks, loop iterations and warps.

    Each of `num_splits` blocks takes a contiguous range. In each iteration, the block's warps take
    turns at its next chunks, until each warp has `chunks_per_warp`.
    """

    num_tokens: int  # in a block
    chunk_columns: int  # whole records of every matrix, and whole spans with `group_sums`
    chunks_per_warp: int
    iterations: int
    num_splits: int

    @classmethod
    def choose(
        cls, config: KernelConfig, projection: Projection, num_tokens: int, max_splits: int
    ) -> ColumnPartition:
        chunk_columns = _chunk_columns(projection.linears, num_tokens)
        num_chunks = ceil_div(projection.x.columns, chunk_columns)
        total_per_warp = ceil_div(num_chunks, WARPS * max_splits)
        num_matrices = projection.matrices_per_segment
        max_per_warp = max(1, config.tile.columns // num_matrices // chunk_columns)
        iterations = ceil_div(total_per_warp, max_per_warp)
        chunks_per_warp = ceil_div(total_per_warp, iterations)
        return cls(
            num_tokens=num_tokens,
            chunk_columns=chunk_columns,
            chunks_per_warp=chunks_per_warp,
            iterations=iterations,
            num_splits=ceil_div(num_chunks, WARPS * chunks_per_warp * iterations),
        )

    def for_segment(self, config: KernelConfig, linears: Sequence[Linear]) -> ColumnPartition:
        """The same columns for each block. Floats among quantized matrices get shorter chunks."""
        chunk_columns = _chunk_columns(linears, self.num_tokens)
        if chunk_columns == self.chunk_columns:
            return self
        total_per_warp = self.block_columns // WARPS // chunk_columns
        chunks_per_warp = largest_divisor(total_per_warp, config.tile.columns // chunk_columns)
        return replace(
            self,
            chunk_columns=chunk_columns,
            chunks_per_warp=chunks_per_warp,
            iterations=total_per_warp // chunks_per_warp,
        )

    @property
    def iteration_columns(self) -> int:
        return WARPS * self.chunks_per_warp * self.chunk_columns

    @property
    def block_columns(self) -> int:
        """x is padded with zeros to whole iterations, so that the loop needs no remainder."""
        return self.iterations * self.iteration_columns

    @property
    def shared_words(self) -> int:
        """The shared memory for a block's columns of x, as float16."""
        return self.num_tokens * SharedActivations.row_stride(self.block_columns // 2)


def _uses_group_sums(linears: Sequence[Linear], num_tokens: int) -> bool:
    formats = [linear.matrix.format for linear in linears]
    return num_tokens == 1 and all(map(group_sums.supports_group_sums, formats))


def _chunk_columns(linears: Sequence[Linear], num_tokens: int) -> int:
    spans = [
        group_sums.span_columns(linear.matrix.format)
        for linear in linears
        if _uses_group_sums([linear], num_tokens)
    ]
    return max([common_record_columns(linears), *spans])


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
        linears = [loader.linear for loader in loaders]
        partition = partition.for_segment(config, linears)
        self.row_tile = row_tile
        self.first_column = first_column
        self._threads = config.threads
        self._loaders = loaders
        self._partition = partition
        self._uses_group_sums = _uses_group_sums(linears, partition.num_tokens)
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

    def run(self, x: SharedActivations, *, is_needed: Any) -> list[list[jax.Array]]:
        """Returns, for each matrix, the `mma` result [16 rows, 8 tokens] of this warp's columns."""
        threads, partition = self._threads, self._partition
        add_chunk = self._add_group_sums if self._uses_group_sums else self._add_dequantized

        def iterate(iteration: jax.Array, carry: tuple[list[_Sums], list[list[Records]]]) -> Any:
            all_sums, weights = carry
            if 0 < self._prefetch_distance < partition.iterations - 1:
                ahead = threads.per_thread(iteration + self._prefetch_distance + 1)
                self._prefetch(ahead, where=(threads.index() == 0) & (ahead < partition.iterations))
            for chunk_start, chunk_weights in zip(self._chunk_starts, weights, strict=True):
                column = chunk_start + iteration * partition.iteration_columns
                # The last iteration reloads its own weights, which are still in a cache.
                next_iteration = jnp.minimum(iteration + 1, partition.iterations - 1)
                next_column = chunk_start + next_iteration * partition.iteration_columns
                for sums, loader, records in zip(
                    all_sums, self._loaders, chunk_weights, strict=True
                ):
                    k_steps = loader.consume_and_reload(
                        records, self.row_tile, self.first_column + next_column
                    )
                    add_chunk(sums, loader, self._scheduled(k_steps), x, word=column >> 1)
            return all_sums, weights

        zero = threads.per_thread(0, jnp.float32)
        zeros: _Sums = [zero] * 2 if self._uses_group_sums else [[zero] * 4] * _NUM_ACCUMULATORS
        initial = ([zeros] * len(self._loaders), self._first_weights)
        iterations: Any = partition.iterations
        if is_needed is not True:
            iterations = jnp.where(is_needed, iterations, 0)
        all_sums, _ = lax.fori_loop(0, iterations, iterate, initial)
        return [self._as_mma_result(sums) for sums in all_sums]

    def _scheduled(self, k_steps: Iterator[KStep]) -> Iterator[KStep]:
        for k_step in k_steps:
            if self._few_registers:
                self._threads.scheduling_barrier()
            yield k_step

    def _add_group_sums(
        self,
        sums: _Sums,
        loader: WeightLoader,
        k_steps: Iterator[KStep],
        x: SharedActivations,
        *,
        word: Word,
    ) -> None:
        """`sums` has a total for each of the thread's two rows."""
        span_columns = group_sums.span_columns(loader.layout.format)
        for column in range(0, self._partition.chunk_columns, span_columns):
            group_sums.add_span(sums, loader, k_steps, x, word=word + column // 2)

    def _add_dequantized(
        self,
        sums: _Sums,
        loader: WeightLoader,
        k_steps: Iterator[KStep],
        x: SharedActivations,
        *,
        word: Word,
    ) -> None:
        """`sums` has the registers of each `mma` accumulator."""
        for i, k_step in enumerate(k_steps):
            offset = i * FLOAT16_K_STEP_WORDS
            b = x.b_fragments(first_token=0, word=word, offsets=[offset, offset + 16])
            a = k_step.float16_fragments()
            for k in range(K_STEP // 16):
                turn = k % _NUM_ACCUMULATORS
                sums[turn] = self._threads.mma(
                    sums[turn], a[4 * k : 4 * k + 4], b[2 * k : 2 * k + 2]
                )

    def _as_mma_result(self, sums: _Sums) -> list[jax.Array]:
        if not self._uses_group_sums:
            return [even + odd for even, odd in zip(*sums, strict=True)]
        upper, lower = (self._threads.reduce_lanes(total, jnp.add, 4) for total in sums)
        return [upper, upper, lower, lower]

    def _prefetch(self, iteration: Word, *, where: Any) -> None:
        num_columns = self._partition.iteration_columns
        for loader in self._loaders:
            first_column = self.first_column + iteration * num_columns
            loader.prefetch_l2(self.row_tile, first_column, num_columns, where)
