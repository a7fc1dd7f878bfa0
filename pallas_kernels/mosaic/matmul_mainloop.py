"""The main loops of the `matmul` kernels: `mma` on float16 or int8, and Hopper's `wgmma`.

In both, activations are pipelined through shared memory, and weights through registers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.fragments import K_STEP
from pallas_kernels.gpu_sizes import THREADS, largest_divisor
from pallas_kernels.mosaic.activations import Activations, SharedActivations
from pallas_kernels.mosaic.launch import KernelConfig, shared_array
from pallas_kernels.mosaic.threads import Ref, Word
from pallas_kernels.mosaic.weight_loader import KStep, Records, WeightLoader

_MAX_STAGE_WORDS = 16 * THREADS  # a stage passes through registers, 16 in each thread

Accumulators = list[list[jax.Array]]  # for each weight tile, four registers for each eight tokens


class WeightTile(NamedTuple):
    """16 rows of a matrix. Each warp has one or two such tiles, and its own `row_tile` in each."""

    loader: WeightLoader
    row_tile: Word


@dataclass(frozen=True)
class BlockWork:
    """The part of x and of the weights that one block multiplies."""

    x: Activations  # holds refs
    x_row: jax.Array
    x_column: Any
    weight_tiles: Sequence[WeightTile]
    weight_column: Any
    iterations: int
    iteration_columns: int

    @property
    def k_steps_per_iteration(self) -> int:
        return self.iteration_columns // K_STEP

    @property
    def num_k_steps(self) -> int:
        return self.iterations * self.k_steps_per_iteration

    def load_first_weights(self) -> list[Records]:
        return [
            loader.load(row_tile, self.weight_column, self.iteration_columns)
            for loader, row_tile in self.weight_tiles
        ]

    def k_steps(self, weights: list[Records], iteration: jax.Array) -> Iterator[Sequence[KStep]]:
        """Yields an iteration's k-steps for all tiles, and refills `weights` for the next one."""
        next_column = self.weight_column + (iteration + 1) * self.iteration_columns
        streams = [
            loader.consume_and_reload(records, row_tile, next_column)
            for (loader, row_tile), records in zip(self.weight_tiles, weights, strict=True)
        ]
        return zip(*streams, strict=True)


class MmaMainloop:
    """Double-buffers x in shared memory. Each stage is loaded into registers one stage ahead."""

    def __init__(self, config: KernelConfig, work: BlockWork, scratch: Sequence[Ref]) -> None:
        self._threads = config.threads
        self._tile_tokens = config.tile.tokens
        self._few_registers = config.tile.few_registers
        self._work = work
        (self._shared,) = scratch
        self._stage_k_steps = self._k_steps_per_stage(config, work.x, work.iteration_columns)
        self._stage_row_words = self._stage_k_steps * work.x.k_step_words

    @staticmethod
    def _k_steps_per_stage(config: KernelConfig, x: Activations, iteration_columns: int) -> int:
        limit = _MAX_STAGE_WORDS // (config.tile.tokens * x.k_step_words)
        return largest_divisor(iteration_columns // K_STEP, limit)

    @classmethod
    def scratch_types(
        cls, config: KernelConfig, x: Activations, iteration_columns: Sequence[int]
    ) -> list[Any]:
        """Shared memory that is enough for a loop with any of these `iteration_columns`."""
        k_steps = max(cls._k_steps_per_stage(config, x, columns) for columns in iteration_columns)
        row_stride = SharedActivations.row_stride(k_steps * x.k_step_words)
        return [shared_array(2 * config.tile.tokens * row_stride)]

    def run(self) -> Accumulators:
        threads, work = self._threads, self._work
        accumulate = self._accumulate_int8 if work.x.is_int8 else self._accumulate_float16
        stages_per_iteration = work.k_steps_per_iteration // self._stage_k_steps

        def iterate(iteration: jax.Array, carry: Any) -> Any:
            accs, next_x, weights = carry
            for i, k_steps in enumerate(work.k_steps(weights, iteration)):
                stage_in_iteration, k_step_in_stage = divmod(i, self._stage_k_steps)
                if k_step_in_stage == 0:
                    stage = iteration * stages_per_iteration + stage_in_iteration
                    x = self._write_stage(stage, next_x)
                    # One barrier is enough: a warp that reaches it is done with the other buffer.
                    threads.syncthreads()
                    next_x = self._load_stage(stage + 1)
                if self._few_registers:
                    threads.scheduling_barrier()
                accumulate(accs, k_steps, x, word=k_step_in_stage * work.x.k_step_words)
            return accs, next_x, weights

        weights = work.load_first_weights()
        zeros = [[threads.per_thread(0, jnp.float32)] * (self._tile_tokens // 2)] * len(weights)
        initial = (zeros, self._load_stage(0), weights)
        accs, _, _ = lax.fori_loop(0, work.iterations, iterate, initial)
        return accs

    def _accumulate_float16(
        self, accs: Accumulators, k_steps: Sequence[KStep], x: SharedActivations, *, word: int
    ) -> None:
        a_fragments = [k_step.float16_fragments() for k_step in k_steps]
        for token in range(0, self._tile_tokens, 8):
            b = x.b_fragments(first_token=token, word=0, offsets=[word, word + 16])
            registers = slice(token // 2, token // 2 + 4)
            for k in range(K_STEP // 16):
                for acc, a in zip(accs, a_fragments, strict=True):
                    acc[registers] = self._threads.mma(
                        acc[registers], a[4 * k : 4 * k + 4], b[2 * k : 2 * k + 2]
                    )

    def _accumulate_int8(
        self, accs: Accumulators, k_steps: Sequence[KStep], x: SharedActivations, *, word: int
    ) -> None:
        a_fragments = [k_step.int8_fragments() for k_step in k_steps]
        for token in range(0, self._tile_tokens, 8):
            b = x.b_fragments(first_token=token, word=0, offsets=[word])
            registers = slice(token // 2, token // 2 + 4)
            both_tokens = x.int8_factors(first_token=token, word=word)
            for acc, fragments in zip(accs, a_fragments, strict=True):
                b_registers = len(b) // len(fragments)  # one for each 16 columns
                for k, (a, row_factors) in enumerate(fragments):
                    x_block = k * b_registers // 2  # which of the k-step's two blocks of 32
                    token_factors = [factors[x_block] for factors in both_tokens]
                    if len(row_factors) > 2:  # the weights' minimums need the sums too
                        token_factors += [factors[2 + x_block] for factors in both_tokens]
                    acc[registers] = self._threads.mma_int8(
                        acc[registers],
                        a,
                        b[k * b_registers : (k + 1) * b_registers],
                        row_factors=row_factors,
                        token_factors=token_factors,
                    )

    def _thread_vectors(self) -> list[tuple[Word, Word]]:
        """The (token, vector) positions of a stage that this thread copies."""
        row_vectors = self._stage_row_words // 4
        positions = []
        for first in range(0, self._tile_tokens * row_vectors, THREADS):
            item = self._threads.index() + first
            positions.append((lax.div(item, row_vectors), lax.rem(item, row_vectors)))
        return positions

    def _load_stage(self, stage: Any) -> list[list[Word]]:
        """Loads this thread's part of a stage into registers. Past the end it repeats the last."""
        work, x = self._work, self._work.x
        row_words = x.columns // K_STEP * x.k_step_words
        k_step = jnp.minimum(stage * self._stage_k_steps, work.num_k_steps - self._stage_k_steps)
        row_start = work.x_row * row_words
        k_step_in_row = (work.x_column >> (K_STEP.bit_length() - 1)) + k_step
        start = row_start + k_step_in_row * x.k_step_words
        indices = [
            start + jnp.minimum(token, self._tile_tokens - 1) * row_words + 4 * vector
            for token, vector in self._thread_vectors()
        ]
        return [self._threads.load(x.values, index, 4) for index in indices]

    def _write_stage(self, stage: Any, vectors: list[list[Word]]) -> SharedActivations:
        buffer_words = self._tile_tokens * SharedActivations.row_stride(self._stage_row_words)
        buffer = SharedActivations(
            self._threads,
            self._shared,
            num_tokens=self._tile_tokens,
            row_words=self._stage_row_words,
            start=(stage & 1) * buffer_words,
        )
        for (token, vector), words in zip(self._thread_vectors(), vectors, strict=True):
            buffer.write(token, vector, words, where=token < self._tile_tokens)
        return buffer


class WgmmaMainloop:
    """Pipelines x by TMA, and dequantizes each k-step while the previous one's `wgmma` runs."""

    def __init__(self, config: KernelConfig, work: BlockWork, scratch: Sequence[Ref]) -> None:
        self._hopper = config.threads.hopper
        self._num_stages = config.tile.stages
        self._tile_tokens = config.tile.tokens
        self._work = work
        self._pipeline = scratch

    @staticmethod
    def scratch_types(
        config: KernelConfig, x: Activations, iteration_columns: Sequence[int]
    ) -> list[Any]:
        return config.threads.hopper.pipeline_scratch(config.tile.stages, config.tile.tokens)

    def run(self) -> Accumulators:
        weights = self._work.load_first_weights()

        def loop(accumulators: Sequence[Ref]) -> None:
            for k_step in range(min(self._num_stages - 1, self._work.num_k_steps)):
                self._load_stage(k_step)
            initial = (self._dequantize_first_k_step(weights), weights)
            lax.fori_loop(0, self._work.iterations, partial(self._iterate, accumulators), initial)

        return self._hopper.with_accumulators(len(weights), self._tile_tokens, loop)

    def _iterate(self, accumulators: Sequence[Ref], iteration: jax.Array, carry: Any) -> Any:
        """No `wgmma` may outlast an iteration: ptxas would let the next overwrite its operands."""
        hopper, work = self._hopper, self._work
        a_fragments, weights = carry
        k_steps = work.k_steps(weights, iteration)
        next(k_steps)  # the previous iteration has dequantized this one into `a_fragments`
        for i in range(work.k_steps_per_iteration):
            k_step = iteration * work.k_steps_per_iteration + i
            stage = lax.rem(k_step, self._num_stages)
            hopper.tma_wait(self._pipeline, stage)
            for accumulator, a in zip(accumulators, a_fragments, strict=True):
                hopper.wgmma(accumulator, a, self._pipeline, stage)
            ahead = k_step + self._num_stages - 1
            pl.when(ahead < work.num_k_steps)(partial(self._load_stage, ahead))
            if work.k_steps_per_iteration == 1:
                # There is only one set of operand registers, so dequantizing cannot overlap.
                hopper.wgmma_wait()
            if i + 1 < work.k_steps_per_iteration:
                a_fragments = [tile.float16_fragments() for tile in next(k_steps)]
            else:
                a_fragments = self._dequantize_first_k_step(weights)
            hopper.wgmma_wait()
        return a_fragments, weights

    def _dequantize_first_k_step(self, weights: list[Records]) -> list[list[Word]]:
        return [
            tile.loader.dequantizer(records[0]).float16_fragments(0)
            for tile, records in zip(self._work.weight_tiles, weights, strict=True)
        ]

    def _load_stage(self, k_step: Any) -> None:
        work = self._work
        stage = lax.rem(k_step, self._num_stages)
        column = work.x_column + k_step * K_STEP
        self._hopper.tma_load(self._pipeline, stage, work.x.values, row=work.x_row, column=column)
