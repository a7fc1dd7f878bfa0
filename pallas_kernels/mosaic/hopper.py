"""Hopper's asynchronous instructions: TMA copies into a ring of stages, and `wgmma`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from pallas_kernels.fragments import STEP
from pallas_kernels.gpu_sizes import THREADS
from pallas_kernels.mosaic.inline import EACH, WORD, integer, objects, one_each

Ring = Sequence[Any]  # the refs that `ring_scratch` asks for


class Hopper:
    def ring_scratch(self, stages: int, tokens: int) -> list[Any]:
        swizzled = (plgpu.TilingTransform((8, STEP)), plgpu.SwizzleTransform(128))
        return [
            plgpu.SMEM((stages, tokens, STEP), jnp.float16, transforms=swizzled),
            plgpu.Barrier(num_barriers=stages),
        ]

    def fill_stage(self, ring: Ring, stage: Any, x: Any, row: Any, column: Any) -> None:
        """Starts the copy. Pallas first syncs the block, so no warp still reads that stage."""
        tiles, barriers = ring
        rows = pl.ds(pl.multiple_of(row, 8), tiles.shape[1])
        columns = pl.ds(pl.multiple_of(column, STEP), STEP)
        plgpu.copy_gmem_to_smem(x.at[rows, columns], tiles.at[stage], barriers.at[stage])

    def wait_for_stage(self, ring: Ring, stage: Any) -> None:
        plgpu.barrier_wait(ring[1].at[stage])

    def accumulate(
        self, count: int, tokens: int, body: Callable[[Sequence[Any]], None]
    ) -> list[list[jax.Array]]:
        """Calls `body` with zeroed accumulators. Gives each as `mma` results of 8 tokens."""

        def scoped(*accumulators: Any) -> list[list[jax.Array]]:
            body(accumulators)
            return [_registers(each[...]) for each in accumulators]

        return pl.run_scoped(scoped, *[plgpu.ACC((64, tokens), jnp.float32)] * count)

    def wgmma(self, accumulator: Any, pairs: Sequence[jax.Array], ring: Ring, stage: Any) -> None:
        """Starts adding [64, 64] weights, as each warp's four `mma` operands, times a stage."""
        plgpu.wgmma(accumulator, _matrix(pairs), ring[0].at[stage].transpose((1, 0)))

    def wait_for_wgmma(self) -> None:
        plgpu.wgmma_wait(0)


def _matrix(pairs: Sequence[jax.Array]) -> jax.Array:
    shape, layout = (64, 4 * len(pairs)), mgpu.WGMMA_LAYOUT
    result = plgpu.ShapeDtypeStruct(shape, jnp.float16, layout=plgpu.Layout.WGMMA)

    @plgpu.inline_mgpu(arg_types=(EACH,) * len(pairs), return_type=result)
    def gather(_: Any, *arrays: Any) -> Any:
        halves = ir.VectorType.get((2,), ir.F16Type.get())
        registers = objects([vector.bitcast(halves, x.registers.item()) for x in arrays])
        shaped = registers.reshape(layout.registers_shape(shape))
        return mgpu.FragmentedArray(_registers=shaped, _layout=layout, _is_signed=None)

    return gather(*pairs)


def _registers(sums: jax.Array) -> list[jax.Array]:
    @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA,), return_type=[WORD] * (sums.size // THREADS))
    def scatter(_: Any, array: Any) -> Any:
        values = (vector.extract(r, [], [i]) for r in array.registers.flat for i in range(2))
        return [one_each(arith.bitcast(integer(), value)) for value in values]

    return [jax.lax.bitcast_convert_type(word, jnp.float32) for word in scatter(sums)]
