"""The operations that blocks are written in, and the choice of their kernels by the Plan."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp

from llmdeploy.errors import MachineError
from llmdeploy.planner.plan import Kernels
from pallas_kernels import reference, reference_delta
from pallas_kernels.composed import ComposedOps
from pallas_kernels.heads import DeltaHeads, Heads
from pallas_kernels.matrix import Matrix
from pallas_kernels.operands import Cache, HeadNorms, Positions, Runs
from pallas_kernels.reference_sizes import TILE_TOKENS

OLDEST_JAX_FOR_GPUS = (0, 11, 2)


class Ops(ComposedOps, Protocol):
    """The reference kernels of `pallas_kernels` define what each operation means."""

    compiler_options: ClassVar[dict[str, Any]]

    def allocate(self, spec: jax.ShapeDtypeStruct) -> jax.Array:
        """Memory for a cache, as these kernels need it before the first step."""

    def take_rows(self, matrix: Matrix, rows: jax.Array) -> jax.Array: ...

    def attend(
        self,
        qkv: jax.Array,
        cache: Cache,
        heads: Heads,
        at: Positions,
        sinks: jax.Array | None,
        norms: HeadNorms | None,
    ) -> tuple[jax.Array, Cache]: ...

    def convolve(
        self,
        x: jax.Array,
        taps: jax.Array,
        recent: jax.Array,
        heads: DeltaHeads,
        runs: Runs,
        epsilon: float,
    ) -> jax.Array: ...

    def delta_rule(
        self,
        qkv: jax.Array,
        log_decay: jax.Array,
        beta: jax.Array,
        states: jax.Array,
        heads: DeltaHeads,
        runs: Runs,
    ) -> tuple[jax.Array, jax.Array]: ...

    def tile_tokens(self, heads: Heads, tokens: int, sequences: int) -> int:
        """How many tokens of one sequence `attend` wants in a tile."""


@dataclass(frozen=True)
class XlaOps(ComposedOps):
    # By default, the CPU starts a step with whatever any layer can already compute, and keeps it.
    compiler_options: ClassVar[dict[str, Any]] = {
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    }
    allocate = staticmethod(jnp.zeros_like)
    take_rows = staticmethod(reference.take_rows)
    project = staticmethod(reference.project)
    attend = staticmethod(reference.attend)
    convolve = staticmethod(reference_delta.convolve)
    delta_rule = staticmethod(reference_delta.delta_rule)

    def tile_tokens(self, heads: Heads, tokens: int, sequences: int) -> int:
        return min(TILE_TOKENS, -(-tokens // sequences))


def select(kernels: Kernels) -> Ops:
    if kernels.family == "cpu":
        from llmdeploy.ops.cpu.ops import CpuOps

        return CpuOps(kernels.target, kernels.threads, kernels.decode_threads)
    if kernels.family == "pallas":
        if not kernels.on_gpu and jax.__version_info__ < OLDEST_JAX_FOR_GPUS:
            raise MachineError("emulating the pallas kernels needs Python 3.12 and a newer JAX")
        from pallas_kernels.mosaic.ops import MosaicOps

        ops = MosaicOps(
            architecture=kernels.target,
            processors=kernels.processors,
            tuned=tuple(kernels.tiles.items()),
            dequantized_bytes=kernels.dequantized_bytes,
        )
        if kernels.on_gpu:
            return ops
        from pallas_kernels.mosaic.emulator import Emulated

        return replace(ops, threads=Emulated())
    if kernels.family == "gemm":
        from llmdeploy.ops.gemm import GemmOps
        from pallas_kernels.gemm.sizes import operand_type

        return GemmOps(operand_type(kernels.target))
    return XlaOps()
