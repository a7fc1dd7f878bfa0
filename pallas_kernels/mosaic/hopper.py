"""Hopper's asynchronous instructions: TMA copies into a pipeline's stages, and `wgmma`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.fragments import K_STEP
from pallas_kernels.mosaic.inline_ptx import accumulator_words, wgmma_operand

WGMMA_ROWS = 64
TMA_ROW_MULTIPLE = 8

Pipeline = Sequence[Any]  # the refs of `pipeline_scratch`: the stages, and an mbarrier for each


class Hopper:
    def pipeline_scratch(self, stages: int, tokens: int) -> list[Any]:
        """Shared memory for a pipeline. A stage holds one k-step of each token's activations."""
        # JAX leaves a method of these classes empty, so mypy takes them for abstract.
        tiling = plgpu.TilingTransform((TMA_ROW_MULTIPLE, K_STEP))  # type: ignore[abstract]
        swizzled = (tiling, plgpu.SwizzleTransform(128))  # type: ignore[abstract]
        return [
            plgpu.SMEM((stages, tokens, K_STEP), jnp.float16, transforms=swizzled),
            plgpu.Barrier(num_barriers=stages),
        ]

    def tma_load(self, pipeline: Pipeline, stage: Any, x: Any, *, row: Any, column: Any) -> None:
        """Starts filling a stage from x. Pallas first syncs the block, so no warp still uses it."""
        stages, barriers = pipeline
        rows = pl.ds(pl.multiple_of(row, TMA_ROW_MULTIPLE), stages.shape[1])
        columns = pl.ds(pl.multiple_of(column, K_STEP), K_STEP)
        plgpu.copy_gmem_to_smem(x.at[rows, columns], stages.at[stage], barriers.at[stage])

    def tma_wait(self, pipeline: Pipeline, stage: Any) -> None:
        _, barriers = pipeline
        plgpu.barrier_wait(barriers.at[stage])

    def with_accumulators(
        self, count: int, tokens: int, body: Callable[[Sequence[Any]], None]
    ) -> list[list[jax.Array]]:
        """Calls `body` with `count` zeroed accumulators [64, tokens], and returns their registers.

        The registers are ordered like `mma` results: four for each eight tokens.
        """

        def read_registers(accumulator: Any) -> list[jax.Array]:
            words = accumulator_words(accumulator[...])
            return [lax.bitcast_convert_type(word, jnp.float32) for word in words]

        def scoped(*accumulators: Any) -> list[list[jax.Array]]:
            body(accumulators)
            return [read_registers(accumulator) for accumulator in accumulators]

        return pl.run_scoped(scoped, *[plgpu.ACC((WGMMA_ROWS, tokens), jnp.float32)] * count)

    def wgmma(
        self, accumulator: Any, weights: Sequence[jax.Array], pipeline: Pipeline, stage: Any
    ) -> None:
        """Starts adding [64, 64] weights times a stage. Each warp gives four `mma` A fragments."""
        stages, _ = pipeline
        plgpu.wgmma(accumulator, wgmma_operand(weights), stages.at[stage].transpose((1, 0)))

    def wgmma_wait(self) -> None:
        plgpu.wgmma_wait(0)
