"""How a matmul block gets its activations and multiplies: by `mma`, or on Hopper by `wgmma`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.fragments import STEP
from pallas_kernels.mosaic.staging import Staged
from pallas_kernels.mosaic.threads import THREADS, Ref, Threads, Word
from pallas_kernels.tiles import Tile

_STAGED_VALUES = 4096  # pass through registers at once, 16 words for each thread
Sums = list[list[jax.Array]]  # for each operand, four registers for each eight tokens
Loop = Callable[[Any], Any]  # threads a feed's state through all its `multiply` calls


@dataclass(frozen=True)
class Window:
    """The part of x that a block multiplies. Its columns come in rounds of `span`."""

    x: Ref
    first_row: jax.Array
    first_column: jax.Array
    rounds: int
    span: int


class MmaFeed:
    """Two buffers in shared memory, filled through registers one piece ahead."""

    def __init__(
        self, t: Threads, tile: Tile, window: Window, operands: int, scratch: Sequence[Ref]
    ) -> None:
        self._t, self._tokens, self._window, (self._shared,) = t, tile.tokens, window, scratch
        self._piece, self._operands = self._piece_columns(tile, window.span), operands

    @staticmethod
    def _piece_columns(tile: Tile, span: int) -> int:
        most = max(STEP, _STAGED_VALUES // tile.tokens)
        return max(n for n in range(STEP, most + 1, STEP) if span % n == 0)

    @classmethod
    def scratch(cls, tile: Tile, span: int) -> list[Any]:
        return [
            plgpu.SMEM((2 * Staged.words(tile.tokens, cls._piece_columns(tile, span)),), jnp.int32)
        ]

    def accumulate(self, loop: Loop) -> Sums:
        zeros = [[self._t.each(0, jnp.float32)] * (self._tokens // 2)] * self._operands
        return loop((zeros, self._fetch(0)))[0]

    def multiply(
        self, state: Any, round: jax.Array, column: int, operands: Sequence[list[Word]]
    ) -> Any:
        t, (sums, fetched) = self._t, state
        piece = round * (self._window.span // self._piece) + column // self._piece
        start = (piece & 1) * Staged.words(self._tokens, self._piece)
        staged = Staged(t, self._shared, self._tokens, self._piece, start)
        if column % self._piece == 0:
            for (token, vector), pairs in zip(self._places(), fetched, strict=True):
                staged.write(token, vector, pairs, token < self._tokens)
            # One barrier will do: whoever passes it is done with the other buffer.
            t.sync()
            fetched = self._fetch(piece + 1)
        sums = [list(each) for each in sums]
        for first in range(0, self._tokens, 8):
            b = staged.operands(first, 0, column % self._piece)
            own = slice(first // 2, first // 2 + 4)
            for j in range(4):
                for each, a in zip(sums, operands, strict=True):
                    each[own] = t.mma(each[own], a[4 * j : 4 * j + 4], b[2 * j : 2 * j + 2])
        return sums, fetched

    def _places(self) -> list[tuple[Word, Word]]:
        vectors = self._piece // 8
        numbers = (self._t.index() + first for first in range(0, self._tokens * vectors, THREADS))
        return [(jax.lax.div(n, vectors), jax.lax.rem(n, vectors)) for n in numbers]

    def _fetch(self, piece: Any) -> list[list[Word]]:
        window, columns = self._window, self._window.x.shape[-1]
        column = jnp.minimum(window.first_column + piece * self._piece, columns - self._piece)
        start = window.first_row * (columns // 2) + (column >> 1)
        return [
            self._t.load(
                window.x,
                start + jnp.minimum(token, self._tokens - 1) * (columns // 2) + 4 * vector,
                4,
            )
            for token, vector in self._places()
        ]


class WgmmaFeed:
    """A ring of TMA copies. Weights are decoded while the product before them still runs."""

    def __init__(
        self, t: Threads, tile: Tile, window: Window, operands: int, scratch: Sequence[Ref]
    ) -> None:
        self._t, self._tile, self._window = t, tile, window
        self._ring, self._arrived = scratch
        self._operands = operands
        self._sums: Sequence[Ref] = ()
        self._steps = window.rounds * window.span // STEP

    @staticmethod
    def scratch(tile: Tile, span: int) -> list[Any]:
        swizzled = (plgpu.TilingTransform((8, STEP)), plgpu.SwizzleTransform(128))
        return [
            plgpu.SMEM((tile.stages, tile.tokens, STEP), jnp.float16, transforms=swizzled),
            plgpu.Barrier(num_barriers=tile.stages),
        ]

    def accumulate(self, loop: Loop) -> Sums:
        def scoped(*sums: Ref) -> Sums:
            self._sums = sums
            for step in range(min(self._tile.stages - 1, self._steps)):
                self._fetch(step)
            loop(())
            return [self._t.from_matrix(each[...]) for each in sums]

        shape = (64, self._tile.tokens)
        return pl.run_scoped(scoped, *[plgpu.ACC(shape, jnp.float32)] * self._operands)

    def multiply(
        self, state: Any, round: jax.Array, column: int, operands: Sequence[list[Word]]
    ) -> Any:
        step, stages = round * (self._window.span // STEP) + column // STEP, self._tile.stages
        matrices = [self._t.to_matrix(pairs) for pairs in operands]
        plgpu.wgmma_wait(0)  # frees the stage of the step before
        pl.when(step + stages - 1 < self._steps)(lambda: self._fetch(step + stages - 1))
        stage = jax.lax.rem(step, stages)
        plgpu.barrier_wait(self._arrived.at[stage])
        for sums, matrix in zip(self._sums, matrices, strict=True):
            self._t.wgmma(sums, matrix, self._ring.at[stage])
        return state

    def _fetch(self, step: Any) -> None:
        window, stage = self._window, jax.lax.rem(step, self._tile.stages)
        rows = pl.ds(pl.multiple_of(window.first_row, 8), self._tile.tokens)
        columns = pl.ds(pl.multiple_of(window.first_column + step * STEP, STEP), STEP)
        plgpu.copy_gmem_to_smem(
            window.x.at[rows, columns], self._ring.at[stage], self._arrived.at[stage]
        )
