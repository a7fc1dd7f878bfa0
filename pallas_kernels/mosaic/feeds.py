"""A matmul block's main loop: by `mma` on float16 or int8, or on Hopper by `wgmma`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.fragments import STEP
from pallas_kernels.gpu_sizes import THREADS
from pallas_kernels.mosaic.activations import INT8_WORDS, Activations, SharedRows
from pallas_kernels.mosaic.dequantize import Record
from pallas_kernels.mosaic.launch import Target, divisor, shared_array
from pallas_kernels.mosaic.projection import Loaded, Source
from pallas_kernels.mosaic.threads import Ref, Word

_STAGED_WORDS = 16 * THREADS  # pass through registers at once
Sums = list[list[jax.Array]]  # for each operand, four registers for each eight tokens
Step = Sequence[tuple[Record, int]]  # 64 columns of each operand


@dataclass(frozen=True)
class Window:
    """What a block multiplies. Its columns come in rounds of `span`."""

    x: Activations  # holding refs
    x_row: jax.Array
    x_column: Any
    operands: Sequence[tuple[Source, Word]]  # each a matrix, and the warp's tile of its rows
    first_column: Any
    rounds: int
    span: int

    def first_weights(self) -> list[Loaded]:
        return [source.load(tile, self.first_column, self.span) for source, tile in self.operands]

    def steps(self, loaded: list[Loaded], round: jax.Array) -> Iterator[Step]:
        """Those of one round. They leave the next round's weights in `loaded`."""
        following = self.first_column + (round + 1) * self.span
        both = zip(self.operands, loaded, strict=True)
        return zip(
            *(source.steps(own, tile, following) for (source, tile), own in both), strict=True
        )


class MmaFeed:
    """Two buffers in shared memory, filled through registers one piece of x ahead."""

    def __init__(self, target: Target, window: Window, scratch: Sequence[Ref]) -> None:
        self._t, self._tokens, self._window = target.threads, target.tile.tokens, window
        (self._shared,) = scratch
        self._few_registers = target.tile.few_registers
        self._piece_steps = self._steps_in_piece(target, window.x, window.span)
        self._piece_words = self._piece_steps * window.x.step_words

    @staticmethod
    def _steps_in_piece(target: Target, x: Activations, span: int) -> int:
        return divisor(span // STEP, _STAGED_WORDS // (target.tile.tokens * x.step_words))

    @classmethod
    def scratch(cls, target: Target, x: Activations, spans: Sequence[int]) -> list[Any]:
        steps = max(cls._steps_in_piece(target, x, span) for span in spans)
        return [shared_array(2 * target.tile.tokens * SharedRows.stride(steps * x.step_words))]

    def multiply(self, loaded: list[Loaded]) -> Sums:
        t, window = self._t, self._window
        add_step = self._add_int8 if window.x.step_words == INT8_WORDS else self._add_float16
        buffer_words = self._tokens * SharedRows.stride(self._piece_words)

        def advance(round: jax.Array, carried: Any) -> Any:
            sums, fetched, loaded = carried
            for i, step in enumerate(window.steps(loaded, round)):
                number, within = divmod(i, self._piece_steps)
                if within == 0:
                    piece = round * (window.span // STEP // self._piece_steps) + number
                    start = (piece & 1) * buffer_words
                    staged = SharedRows(t, self._shared, self._tokens, self._piece_words, start)
                    for (token, vector), words in zip(self._places(), fetched, strict=True):
                        staged.write(token, vector, words, token < self._tokens)
                    # One barrier will do: whoever passes it is done with the other buffer.
                    t.sync()
                    fetched = self._fetch(piece + 1)
                if self._few_registers:
                    t.limit_reordering()
                add_step(sums, step, staged, within * window.x.step_words)
            return sums, fetched, loaded

        zeros = [[t.each(0, jnp.float32)] * (self._tokens // 2)] * len(loaded)
        return lax.fori_loop(0, window.rounds, advance, (zeros, self._fetch(0), loaded))[0]

    def _add_float16(self, sums: Sums, step: Step, staged: SharedRows, word: int) -> None:
        operands = [record.operands(number) for record, number in step]
        for first in range(0, self._tokens, 8):
            b, own = staged.operands(first, 0, [word, word + 16]), slice(first // 2, first // 2 + 4)
            for j in range(4):
                for each, a in zip(sums, operands, strict=True):
                    each[own] = self._t.mma(each[own], a[4 * j : 4 * j + 4], b[2 * j : 2 * j + 2])

    def _add_int8(self, sums: Sums, step: Step, staged: SharedRows, word: int) -> None:
        operands = [record.int8_groups(number) for record, number in step]
        for first in range(0, self._tokens, 8):
            b, own = staged.operands(first, 0, [word]), slice(first // 2, first // 2 + 4)
            token_factors = staged.int8_factors(first, word)
            for each, groups in zip(sums, operands, strict=True):
                size = len(b) // len(groups)
                for i, (a, rows) in enumerate(groups):
                    # The two tokens' scales and, for weights that have minimums, their sums.
                    kinds = range(i * size // 2, len(rows), 2)
                    columns = [factors[kind] for kind in kinds for factors in token_factors]
                    own_b = b[i * size : (i + 1) * size]
                    each[own] = self._t.mma_int8(each[own], a, own_b, rows, columns)

    def _places(self) -> list[tuple[Word, Word]]:
        vectors = self._piece_words // 4
        numbers = (self._t.index() + first for first in range(0, self._tokens * vectors, THREADS))
        return [(lax.div(n, vectors), lax.rem(n, vectors)) for n in numbers]

    def _fetch(self, piece: Any) -> list[list[Word]]:
        window, x = self._window, self._window.x
        row_words, pieces = x.columns // STEP * x.step_words, window.rounds * window.span // STEP
        step = jnp.minimum(piece * self._piece_steps, pieces - self._piece_steps)
        start = window.x_row * row_words + ((window.x_column >> 6) + step) * x.step_words
        places = [
            start + jnp.minimum(token, self._tokens - 1) * row_words + 4 * vector
            for token, vector in self._places()
        ]
        return [self._t.load(x.values, place, 4) for place in places]


class WgmmaFeed:
    """A ring of TMA copies. Each step's weights are decoded while the step before still runs."""

    def __init__(self, target: Target, window: Window, scratch: Sequence[Ref]) -> None:
        self._hopper, self._tile = target.threads.hopper, target.tile
        self._window, self._ring = window, scratch
        self._steps = window.rounds * window.span // STEP

    @staticmethod
    def scratch(target: Target, x: Activations, spans: Sequence[int]) -> list[Any]:
        return target.threads.hopper.ring_scratch(target.tile.stages, target.tile.tokens)

    def multiply(self, loaded: list[Loaded]) -> Sums:
        def run(accumulators: Sequence[Ref]) -> None:
            for step in range(min(self._tile.stages - 1, self._steps)):
                self._fill(step)
            lax.fori_loop(
                0,
                self._window.rounds,
                lambda round, carried: self._advance(accumulators, round, *carried),
                (self._first_operands(loaded), loaded),
            )

        return self._hopper.accumulate(len(loaded), self._tile.tokens, run)

    def _advance(
        self, accumulators: Sequence[Ref], round: jax.Array, operands: Any, loaded: list[Loaded]
    ) -> Any:
        """No `wgmma` outlasts a round: ptxas would let the next round overwrite its operands."""
        hopper, stages, count = self._hopper, self._tile.stages, self._window.span // STEP
        steps = self._window.steps(loaded, round)
        next(steps)  # the round before has decoded it
        for i in range(count):
            number = round * count + i
            stage = lax.rem(number, stages)
            hopper.wait_for_stage(self._ring, stage)
            for accumulator, pairs in zip(accumulators, operands, strict=True):
                hopper.wgmma(accumulator, pairs, self._ring, stage)
            later = number + stages - 1
            pl.when(later < self._steps)(partial(self._fill, later))
            if count == 1:  # there is only one set of operands, so the decoding has to wait
                hopper.wait_for_wgmma()
            if i + 1 < count:
                operands = [record.operands(step) for record, step in next(steps)]
            else:
                operands = self._first_operands(loaded)
            hopper.wait_for_wgmma()
        return operands, loaded

    def _first_operands(self, loaded: list[Loaded]) -> list[list[Word]]:
        both = zip(self._window.operands, loaded, strict=True)
        return [source.record(own[0]).operands(0) for (source, _), own in both]

    def _fill(self, step: Any) -> None:
        window, stage = self._window, lax.rem(step, self._tile.stages)
        column = window.x_column + step * STEP
        self._hopper.fill_stage(self._ring, stage, window.x.values, window.x_row, column)
