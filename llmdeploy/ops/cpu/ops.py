"""The CPU kernels as JAX operations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from llmdeploy.ops.cpu.attention import TILE_QUERIES, Attention
from llmdeploy.ops.cpu.convolution import Convolution
from llmdeploy.ops.cpu.delta_rule import DeltaRule
from llmdeploy.ops.cpu.handler import scratch
from llmdeploy.ops.cpu.isa import INSTRUCTION_SETS, InstructionSet
from llmdeploy.ops.cpu.project import Project
from llmdeploy.ops.cpu.unpacking import is_worth_unpacking
from llmdeploy.ops.cpu.untouched import Untouched
from llmdeploy.ops.interface import XlaOps
from pallas_kernels import reference
from pallas_kernels.activation import GatedActivation
from pallas_kernels.composed import ComposedOps
from pallas_kernels.heads import DeltaHeads, Heads
from pallas_kernels.lanes import TILE_ROWS
from pallas_kernels.matrix import Matrix
from pallas_kernels.operands import (
    AttentionMetadata,
    HeadNorms,
    KVCache,
    Linear,
    RMSNorm,
    SequenceTable,
)

_DECODE_TOKENS = 4


@dataclass(frozen=True)
class CpuOps(ComposedOps):
    instruction_set: str
    threads: int
    decode_threads: int = 0  # where memory is the limit, more threads only add waiting

    def _threads_for(self, tokens: int) -> int:
        return (
            self.decode_threads
            if self.decode_threads and tokens <= _DECODE_TOKENS
            else self.threads
        )

    @property
    def _isa(self) -> InstructionSet:
        return INSTRUCTION_SETS[self.instruction_set]

    take_rows = staticmethod(reference.take_rows)
    # The few XLA operations stay on the calling thread: XLA's pool would fight ours for the cores.
    compiler_options: ClassVar[dict[str, Any]] = XlaOps.compiler_options | {
        "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
        "xla_cpu_experimental_ynn_fusion_type": "",
        "xla_cpu_prefer_vector_width": 512,
    }

    def allocate(self, spec: jax.ShapeDtypeStruct) -> jax.Array:
        return Untouched(self._isa, 1, (), spec.size * spec.dtype.itemsize)({}, array=spec)["array"]

    def project(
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
        if residual is not None and residual.shape[-1] % TILE_ROWS:
            return residual + self.project(x, linears, live, norm=norm, gate=gate, routes=routes)
        matrices: list[Matrix] = [linear.matrix for linear in linears]
        arrays = _present(
            live=live, x=x, norm=norm.weight if norm else None, residual=residual, routes=routes
        )
        for i, linear in enumerate(linears):
            bias = linear.bias
            if bias is not None and (missing := -linear.matrix.rows % TILE_ROWS):
                bias = jnp.pad(bias, [(0, 0)] * (bias.ndim - 1) + [(0, missing)])
            own = _present(matrix=linear.matrix.words, scale=linear.scale, bias=bias)
            arrays |= {f"{name}{i}": array for name, array in own.items()}
        each = len(x) if routes is None else routes.size / matrices[0].shape[0]
        handler = Project(
            self._isa,
            self._threads_for(len(x)),
            tuple(arrays),
            columns=x.shape[-1],
            formats=tuple(matrix.format for matrix in matrices),
            tiles=tuple(-(-matrix.rows // TILE_ROWS) for matrix in matrices),
            unpacked=tuple(is_worth_unpacking(m.format, self._isa, each) for m in matrices),
            epsilon=norm.epsilon if norm else 0.0,
            gate=gate,
        )
        if routes is not None:
            experts, used = matrices[0].shape[0], routes.shape[1]
            handler = replace(handler, experts=experts, used=used, x_per_pair=x.ndim == 3)
        lead = (len(x),) if routes is None else routes.shape
        y = handler(
            arrays,
            y=jax.ShapeDtypeStruct((*lead, handler.out_tiles * TILE_ROWS), jnp.float32),
            rounded=scratch(x.size // x.shape[-1] * handler.rounded_row_bytes),
            lists=scratch(handler.list_bytes(len(x) * handler.used)),
        )["y"]
        rows = [matrix.rows for matrix in matrices[: 1 if gate else None]]
        if sum(rows) == y.shape[-1]:
            return y
        starts = accumulate((TILE_ROWS * tiles for tiles in handler.tiles), initial=0)
        return jnp.concatenate([y[..., s : s + n] for s, n in zip(starts, rows, strict=False)], -1)

    def attend(
        self,
        qkv: jax.Array,
        cache: KVCache,
        heads: Heads,
        at: AttentionMetadata,
        sinks: jax.Array | None,
        norms: HeadNorms | None,
    ) -> tuple[jax.Array, KVCache]:
        arrays = _present(
            qkv=qkv, old_data=cache.data, old_scales=cache.scales, sinks=sinks, horizons=at.horizons
        )
        arrays |= _present(
            live=at.live, tiles=at.tiles, pages=at.pages, slots=at.slots, cos=at.cos, sin=at.sin
        )
        if norms:
            arrays |= {"query_norm": norms[0].weight, "key_norm": norms[1].weight}
        shape = (heads, cache.kind, at.pages.shape[1], norms[0].epsilon if norms else 0.0)
        handler = Attention(self._isa, self._threads_for(len(qkv)), tuple(arrays), *shape)
        out = handler(
            arrays,
            parts=scratch(handler.parts_bytes),
            y=jax.ShapeDtypeStruct((len(qkv), heads.num_heads * heads.v_head_dim), jnp.float32),
            data="old_data",
            scales="old_scales",
        )
        return out["y"], KVCache(cache.kind, out["data"], out.get("scales"))

    def convolve(
        self,
        x: jax.Array,
        taps: jax.Array,
        recent: jax.Array,
        heads: DeltaHeads,
        runs: SequenceTable,
        epsilon: float,
    ) -> jax.Array:
        arrays = _present(
            x=x, taps=taps, recent=recent, live=runs.live, runs=runs.table, owner=runs.owner
        )
        threads, y = self._threads_for(len(x)), jax.ShapeDtypeStruct(x.shape, jnp.float32)
        handler = Convolution(self._isa, threads, tuple(arrays), heads, taps.shape[1], epsilon)
        return handler(arrays, y=y)["y"].reshape(len(x), -1, heads.head_dim)

    def delta_rule(
        self,
        qkv: jax.Array,
        log_decay: jax.Array,
        beta: jax.Array,
        states: jax.Array,
        heads: DeltaHeads,
        runs: SequenceTable,
    ) -> tuple[jax.Array, jax.Array]:
        arrays = _present(
            qkv=qkv,
            log_decay=log_decay,
            beta=beta,
            old_states=states,
            live=runs.live,
            runs=runs.table,
            kept=runs.kept,
        )
        y = jax.ShapeDtypeStruct((len(qkv), heads.num_v_heads, heads.head_dim), jnp.float32)
        out = DeltaRule(self._isa, self._threads_for(len(qkv)), tuple(arrays), heads)(
            arrays, y=y, states="old_states"
        )
        return out["y"], out["states"]

    def tile_tokens(self, heads: Heads, tokens: int, sequences: int) -> int:
        return max(1, TILE_QUERIES // heads.queries_per_kv)


def _present(**arrays: jax.Array | None) -> dict[str, jax.Array]:
    return {name: array for name, array in arrays.items() if array is not None}
