"""The operations that blocks are written in."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp

from pallas_kernels import reference, reference_delta
from pallas_kernels.composed import ComposedOps
from pallas_kernels.heads import DeltaHeads, Heads
from pallas_kernels.matrix import Matrix
from pallas_kernels.operands import AttentionMetadata, HeadNorms, KVCache, SequenceTable
from pallas_kernels.reference_sizes import TILE_TOKENS


class Ops(ComposedOps, Protocol):
    """The reference kernels of `pallas_kernels` define what each operation means."""

    compiler_options: ClassVar[dict[str, Any]]

    def allocate(self, spec: jax.ShapeDtypeStruct) -> jax.Array:
        """Memory for a cache, as these kernels need it before the first step."""

    def take_rows(self, matrix: Matrix, rows: jax.Array) -> jax.Array: ...

    def attend(
        self,
        qkv: jax.Array,
        cache: KVCache,
        heads: Heads,
        at: AttentionMetadata,
        sinks: jax.Array | None,
        norms: HeadNorms | None,
    ) -> tuple[jax.Array, KVCache]: ...

    def convolve(
        self,
        x: jax.Array,
        taps: jax.Array,
        recent: jax.Array,
        heads: DeltaHeads,
        runs: SequenceTable,
        epsilon: float,
    ) -> jax.Array: ...

    def delta_rule(
        self,
        qkv: jax.Array,
        log_decay: jax.Array,
        beta: jax.Array,
        states: jax.Array,
        heads: DeltaHeads,
        runs: SequenceTable,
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
