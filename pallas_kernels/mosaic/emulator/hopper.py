"""Emulates TMA copies and `wgmma`. Each takes effect as late as the hardware may: at its wait."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
import numpy as np

from pallas_kernels.fragments import K_STEP
from pallas_kernels.gpu_sizes import THREADS
from pallas_kernels.mosaic.emulator.block import NO_THREAD, Block, KernelFault, Memory
from pallas_kernels.mosaic.emulator.evaluator import numpy_call
from pallas_kernels.mosaic.emulator.mma_layouts import thread_elements, unpack_registers
from pallas_kernels.mosaic.hopper import TMA_ROW_MULTIPLE, WGMMA_ROWS, Hopper, Pipeline


def _locate_stage(block: Block, pipeline: Pipeline, stage: Any) -> tuple[Memory, np.ndarray]:
    """The pipeline's shared memory, and the addresses of one stage in it."""
    (stages,) = pipeline
    memory = block.memories[stages.memory_index]
    stage_size = stages.shape[1] * K_STEP
    return memory, memory.addresses(np.array([stage * stage_size]), stage_size, bits=16)


class EmulatedHopper(Hopper):
    def pipeline_scratch(self, stages: int, tokens: int) -> list[Any]:
        """`Block.tma_copies` takes the place of the mbarriers."""
        shared, _barriers = super().pipeline_scratch(stages, tokens)
        return [shared]

    def tma_load(self, pipeline: Pipeline, stage: Any, x: Any, *, row: Any, column: Any) -> None:
        def start(block: Block, stage: Any, row: Any, column: Any) -> None:
            if row % TMA_ROW_MULTIPLE or column % K_STEP or int(stage) in block.tma_copies:
                raise KernelFault("a TMA copy is misaligned, or its stage is being filled")
            source = block.memories[x.memory_index]
            row_starts = (row + np.arange(pipeline[0].shape[1])) * x.shape[1] + column
            source_addresses = source.addresses(row_starts, K_STEP, bits=16).reshape(1, -1)
            block.barrier()
            shared, addresses = _locate_stage(block, pipeline, stage)
            block.tma_copies[int(stage)] = block.start_copy(
                shared,
                addresses,
                NO_THREAD,
                read_source=lambda: block.read(source, source_addresses, NO_THREAD),
            )

        numpy_call(start, stage, row, column)

    def tma_wait(self, pipeline: Pipeline, stage: Any) -> None:
        def wait(block: Block, stage: Any) -> None:
            if int(stage) not in block.tma_copies:
                raise KernelFault("a wait for a stage that nothing fills would never end")
            complete = block.tma_copies.pop(int(stage))
            complete()

        numpy_call(wait, stage)

    def with_accumulators(
        self, count: int, tokens: int, body: Callable[[Sequence[Any]], None]
    ) -> list[list[jax.Array]]:
        """An emulated accumulator is an index into `Block.accumulators`."""
        shape = (WGMMA_ROWS, tokens)
        elements = thread_elements(mgpu.WGMMA_LAYOUT, shape).T
        register_types = [jax.ShapeDtypeStruct((THREADS,), jnp.float32)] * len(elements)

        def zero(block: Block) -> None:
            block.accumulators = {index: np.zeros(shape) for index in range(count)}

        def read_registers(index: int) -> list[jax.Array]:
            def read(block: Block) -> list[np.ndarray]:
                return list(block.accumulators[index].ravel()[elements].astype(np.float32))

            return numpy_call(read, results=register_types)

        numpy_call(zero)
        body(range(count))
        return [read_registers(index) for index in range(count)]

    def wgmma(
        self, accumulator: Any, weights: Sequence[jax.Array], pipeline: Pipeline, stage: Any
    ) -> None:
        def start(block: Block, stage: Any, *registers: Any) -> None:
            shared, addresses = _locate_stage(block, pipeline, stage)
            a = np.empty((WGMMA_ROWS, K_STEP))
            elements = thread_elements(mgpu.WGMMA_LAYOUT, a.shape)
            a.reshape(-1)[elements] = unpack_registers(registers, np.float16)

            def read_stage() -> np.ndarray:
                return block.read(shared, addresses, NO_THREAD).view(np.float16).reshape(-1, K_STEP)

            def complete() -> None:
                block.accumulators[accumulator] += a @ read_stage().T

            read_stage()  # the stage must be valid all the way from here to the wait
            block.running_wgmmas.append(complete)

        numpy_call(start, stage, *weights)

    def wgmma_wait(self) -> None:
        def wait(block: Block) -> None:
            for complete in block.running_wgmmas:
                complete()
            block.running_wgmmas.clear()

        numpy_call(wait)
