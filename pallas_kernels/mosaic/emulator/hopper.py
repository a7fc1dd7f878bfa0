"""Stand-ins for TMA copies and `wgmma`. Each acts as late as the hardware may: at its wait."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
import numpy as np

from pallas_kernels.fragments import STEP
from pallas_kernels.gpu_sizes import THREADS
from pallas_kernels.mosaic.emulator.block import NO_THREAD, Block, KernelFault
from pallas_kernels.mosaic.emulator.evaluator import stand_in
from pallas_kernels.mosaic.emulator.fragments import holders, values_of
from pallas_kernels.mosaic.hopper import Hopper, Ring


def _stage_places(block: Block, ring: Ring, stage: Any) -> np.ndarray:
    size = ring[0].shape[1] * STEP
    return block.memories[ring[0].number].places(np.array([stage * size]), size, 16)


class EmulatedHopper(Hopper):
    def ring_scratch(self, stages: int, tokens: int) -> list[Any]:
        return super().ring_scratch(stages, tokens)[:1]

    def fill_stage(self, ring: Ring, stage: Any, x: Any, row: Any, column: Any) -> None:
        def start(block: Block, stage: Any, row: Any, column: Any) -> None:
            if row % 8 or column % STEP or int(stage) in block.stage_copies:
                raise KernelFault("a TMA copy is misaligned, or its stage is being filled")
            source, rows = block.memories[x.number], row + np.arange(ring[0].shape[1])
            places = source.places(rows * x.shape[1] + column, STEP, 16).reshape(1, -1)
            block.barriers += 1
            block.stage_copies[int(stage)] = block.start_copy(
                block.memories[ring[0].number],
                _stage_places(block, ring, stage),
                NO_THREAD,
                lambda: block.read(source, places, NO_THREAD),
            )

        stand_in(start, stage, row, column)

    def wait_for_stage(self, ring: Ring, stage: Any) -> None:
        def wait(block: Block, stage: Any) -> None:
            if int(stage) not in block.stage_copies:
                raise KernelFault("a wait for a stage that nothing fills would never end")
            block.stage_copies.pop(int(stage))()

        stand_in(wait, stage)

    def accumulate(
        self, count: int, tokens: int, body: Callable[[Sequence[Any]], None]
    ) -> list[list[jax.Array]]:
        def zero(block: Block) -> None:
            block.accumulators = {number: np.zeros((64, tokens)) for number in range(count)}

        def read(number: int) -> list[jax.Array]:
            places = holders(mgpu.WGMMA_LAYOUT, (64, tokens)).T
            return stand_in(
                lambda block: list(block.accumulators[number].ravel()[places].astype(np.float32)),
                results=[jax.ShapeDtypeStruct((THREADS,), jnp.float32)] * len(places),
            )

        stand_in(zero)
        body(range(count))
        return list(map(read, range(count)))

    def wgmma(self, accumulator: Any, pairs: Sequence[jax.Array], ring: Ring, stage: Any) -> None:
        def start(block: Block, stage: Any, *pairs: Any) -> None:
            tiles, places = block.memories[ring[0].number], _stage_places(block, ring, stage)
            weights = np.empty(64 * STEP)
            weights[holders(mgpu.WGMMA_LAYOUT, (64, STEP))] = values_of(pairs, np.float16)

            def read() -> np.ndarray:
                return block.read(tiles, places, NO_THREAD).view(np.float16).reshape(-1, STEP)

            def finish() -> None:
                block.accumulators[accumulator] += weights.reshape(64, STEP) @ read().T

            read()  # the stage must be whole from the start to the wait
            block.products.append(finish)

        stand_in(start, stage, *pairs)

    def wait_for_wgmma(self) -> None:
        def wait(block: Block) -> None:
            while block.products:
                block.products.pop(0)()

        stand_in(wait)
