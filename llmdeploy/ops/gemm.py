"""The `gemm` kernels as operations, for ROCm and for NVIDIA cards before sm_80."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax

from llmdeploy.ops.interface import XlaOps
from pallas_kernels import reference_sparse
from pallas_kernels.activation import GatedActivation
from pallas_kernels.compiler_options import GPU_COMPILER_OPTIONS
from pallas_kernels.gemm import attention, project, sizes
from pallas_kernels.heads import Heads
from pallas_kernels.operands import AttentionMetadata, HeadNorms, KVCache, Linear, RMSNorm


@dataclass(frozen=True)
class GemmOps(XlaOps):
    """Has a matmul and attention built on the vendor's GEMM, and the reference for the rest."""

    operand_type: str = "float16"  # the dtype that a GEMM is given; it sums in float32

    compiler_options: ClassVar[dict[str, Any]] = {
        **XlaOps.compiler_options,
        **GPU_COMPILER_OPTIONS,
        "xla_gpu_dot_merger_threshold_mb": 0,  # joining two GEMMs would copy their weights
    }

    def project(  # type: ignore[override]
        self,
        x: jax.Array,
        linears: Sequence[Linear],
        live: jax.Array,
        *,
        norm: RMSNorm | None = None,
        gate: GatedActivation | None = None,
        residual: jax.Array | None = None,
        routes: jax.Array | None = None,
    ) -> jax.Array:
        return project.project(
            self.operand_type,
            x,
            linears,
            live,
            norm=norm,
            gate=gate,
            residual=residual,
            routes=routes,
        )

    def attend(  # type: ignore[override]
        self,
        qkv: jax.Array,
        cache: KVCache,
        heads: Heads,
        metadata: AttentionMetadata,
        sinks: jax.Array | None,
        norms: HeadNorms | None,
    ) -> tuple[jax.Array, KVCache]:
        return attention.attend(self.operand_type, qkv, cache, heads, metadata, sinks, norms)

    def select_keys(  # type: ignore[override]
        self,
        qkv: jax.Array,
        cache: KVCache,
        heads: Heads,
        metadata: AttentionMetadata,
        head_weights: jax.Array,
        top_k: int,
    ) -> tuple[jax.Array, KVCache]:
        return reference_sparse.select_keys(
            qkv, cache, heads, metadata, head_weights, top_k, self.operand_type
        )

    def tile_tokens(self, heads: Heads, tokens: int, sequences: int) -> int:
        return sizes.attention_tile_tokens(heads, tokens)
