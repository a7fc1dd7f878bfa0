"""The CPU kernels as JAX operations. `llmdeploy/ops/interface.py` says what each one computes.

These methods run while a step is traced. Each describes a kernel for the shapes and types that it
is given, and adds a call of that kernel to the step.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from llmdeploy.ops.cpu import indexer
from llmdeploy.ops.cpu.allocate import Allocate
from llmdeploy.ops.cpu.attention import Attention
from llmdeploy.ops.cpu.convolution import Convolution
from llmdeploy.ops.cpu.delta_rule import DeltaRule
from llmdeploy.ops.cpu.expert_groups import ExpertGroups
from llmdeploy.ops.cpu.handler import scratch
from llmdeploy.ops.cpu.isa import INSTRUCTION_SETS, InstructionSet
from llmdeploy.ops.cpu.matmul import Matmul
from llmdeploy.ops.cpu.query_tiles import tiles_over_selection
from llmdeploy.ops.cpu.selective_scan import SelectiveScan
from llmdeploy.ops.cpu.sizes import TILE_QUERIES, is_worth_unpacking
from llmdeploy.ops.interface import XlaOps
from pallas_kernels import reference
from pallas_kernels.activation import GatedActivation
from pallas_kernels.arithmetic import ceil_div, round_up
from pallas_kernels.composed import ComposedOps
from pallas_kernels.conv_form import ConvForm
from pallas_kernels.heads import DeltaHeads, Heads, MambaHeads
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

_MAX_DECODE_TOKENS = 4  # a step of up to so many tokens is limited by memory bandwidth


@dataclass(frozen=True)
class CpuOps(ComposedOps):
    """The `cpu` kernels."""

    instruction_set: str
    threads: int
    # The threads for decode, where more than fill the memory bus only add waiting. 0 means all.
    decode_threads: int = 0

    # The few XLA operations stay on the calling thread: XLA's pool would fight ours for the cores.
    compiler_options: ClassVar[dict[str, Any]] = XlaOps.compiler_options | {
        "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
        "xla_cpu_experimental_ynn_fusion_type": "",
        "xla_cpu_prefer_vector_width": 512,
    }
    take_rows = staticmethod(reference.take_rows)

    def allocate(self, spec: jax.ShapeDtypeStruct) -> jax.Array:
        kernel = Allocate(self._isa, threads=1, inputs=(), nbytes=spec.size * spec.dtype.itemsize)
        return kernel({}, array=spec)["array"]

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
        if residual is not None and residual.shape[-1] % TILE_ROWS:  # the kernel reads whole tiles
            return residual + self.project(x, linears, live, norm=norm, gate=gate, routes=routes)
        num_tokens = len(x)
        matrices = [linear.matrix for linear in linears]
        arrays = _without_none(
            live=live, x=x, norm=norm.weight if norm else None, residual=residual, routes=routes
        )
        for i, linear in enumerate(linears):
            arrays |= {f"{name}{i}": array for name, array in _linear_arrays(linear).items()}
        tokens_per_matrix = num_tokens if routes is None else routes.size / matrices[0].shape[0]
        kernel = Matmul(
            self._isa,
            threads=self._num_threads(num_tokens),
            inputs=tuple(arrays),
            columns=x.shape[-1],
            formats=tuple(matrix.format for matrix in matrices),
            tile_counts=tuple(ceil_div(matrix.rows, TILE_ROWS) for matrix in matrices),
            unpacked=tuple(
                is_worth_unpacking(matrix.format, self.instruction_set, tokens_per_matrix)
                for matrix in matrices
            ),
            epsilon=norm.epsilon if norm else 0.0,
            gate=gate,
        )
        if routes is not None:
            kernel = replace(
                kernel,
                num_experts=matrices[0].shape[0],
                top_k=routes.shape[1],
                x_per_pair=x.ndim == 3,
            )
        leading = (num_tokens,) if routes is None else routes.shape
        num_input_rows = x.size // x.shape[-1]
        num_pairs = num_tokens * kernel.top_k
        outputs = kernel(
            arrays,
            y=jax.ShapeDtypeStruct((*leading, kernel.output_tiles * TILE_ROWS), jnp.float32),
            quantized_x=scratch(num_input_rows * kernel.quantized_row_bytes),
            expert_groups=scratch(ExpertGroups.nbytes(kernel.num_experts, num_pairs)),
        )
        return _remove_tile_padding(outputs["y"], matrices[:1] if gate else matrices)

    def attend(
        self,
        qkv: jax.Array,
        cache: KVCache,
        heads: Heads,
        metadata: AttentionMetadata,
        sinks: jax.Array | None,
        norms: HeadNorms | None,
    ) -> tuple[jax.Array, KVCache]:
        metadata = tiles_over_selection(metadata)
        arrays = _without_none(
            qkv=qkv,
            selection=metadata.selection,
            old_data=cache.data,
            old_scales=cache.scales,
            sinks=sinks,
            horizons=metadata.horizons,
            live=metadata.live,
            tiles=metadata.tiles,
            pages=metadata.page_table,
            slots=metadata.slot_mapping,
            cos=metadata.cos,
            sin=metadata.sin,
        )
        epsilon = 0.0
        if norms:
            query_norm, key_norm = norms
            arrays |= {"query_norm": query_norm.weight, "key_norm": key_norm.weight}
            epsilon = query_norm.epsilon
        kernel = Attention(
            self._isa,
            threads=self._num_threads(len(qkv)),
            inputs=tuple(arrays),
            heads=heads,
            cache_type=cache.cache_type,
            pages_per_sequence=metadata.page_table.shape[1],
            epsilon=epsilon,
            read_only=metadata.read_only,
            top_k=0 if metadata.selection is None else metadata.selection.shape[1],
        )
        outputs = kernel(
            arrays,
            y=jax.ShapeDtypeStruct((len(qkv), heads.num_heads * heads.v_head_dim), jnp.float32),
            split_states=scratch(kernel.split_states_bytes),
            data="old_data",
            scales="old_scales",
        )
        if metadata.read_only:
            return outputs["y"], cache
        return outputs["y"], KVCache(cache.cache_type, outputs["data"], outputs.get("scales"))

    def select_keys(
        self,
        qkv: jax.Array,
        cache: KVCache,
        heads: Heads,
        metadata: AttentionMetadata,
        head_weights: jax.Array,
        top_k: int,
    ) -> tuple[jax.Array, KVCache]:
        threads = self._num_threads(len(qkv))
        return indexer.select_keys(
            self._isa, threads, qkv, cache, heads, metadata, head_weights, top_k
        )

    def convolve(
        self,
        x: jax.Array,
        weight: jax.Array,
        states: jax.Array,
        form: ConvForm,
        sequences: SequenceTable,
        bias: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        channels, kernel_size = weight.shape
        arrays = _without_none(
            x=x,
            weight=weight,
            bias=bias,
            old_states=states,
            live=sequences.live,
            sequences=sequences.table,
            token_sequences=sequences.token_sequences,
            rejected=sequences.num_rejected,
        )
        kernel = Convolution(
            self._isa,
            threads=self._num_threads(len(x)),
            inputs=tuple(arrays),
            form=form,
            columns=x.shape[1],
            channels=channels,
            kernel_size=kernel_size,
            state_length=states.shape[1],
        )
        y = jax.ShapeDtypeStruct((len(x), channels), jnp.float32)
        outputs = kernel(arrays, y=y, states="old_states")
        return outputs["y"], outputs["states"]

    def delta_rule(
        self,
        qkv: jax.Array,
        log_decay: jax.Array,
        beta: jax.Array,
        states: jax.Array,
        heads: DeltaHeads,
        sequences: SequenceTable,
    ) -> tuple[jax.Array, jax.Array]:
        arrays = _recurrence_arrays(states, sequences, qkv=qkv, log_decay=log_decay, beta=beta)
        kernel = DeltaRule(
            self._isa, threads=self._num_threads(len(qkv)), inputs=tuple(arrays), heads=heads
        )
        outputs = kernel(
            arrays,
            y=jax.ShapeDtypeStruct((len(qkv), heads.num_v_heads, heads.head_dim), jnp.float32),
            states="old_states",
        )
        return outputs["y"], outputs["states"]

    def selective_scan(
        self,
        x: jax.Array,
        dt: jax.Array,
        states: jax.Array,
        heads: MambaHeads,
        sequences: SequenceTable,
        *,
        a: jax.Array,
        d: jax.Array,
        z: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        arrays = _recurrence_arrays(states, sequences, x=x, dt=dt, a=a, d=d, z=z)
        kernel = SelectiveScan(
            self._isa,
            threads=self._num_threads(len(x)),
            inputs=tuple(arrays),
            heads=heads,
            z_columns=0 if z is None else z.shape[1],
        )
        y = jax.ShapeDtypeStruct((len(x), heads.inner_size), jnp.float32)
        outputs = kernel(arrays, y=y, states="old_states")
        return outputs["y"], outputs["states"]

    def tile_tokens(self, heads: Heads, tokens: int, sequences: int) -> int:
        return max(1, TILE_QUERIES // heads.queries_per_kv)

    @property
    def _isa(self) -> InstructionSet:
        return INSTRUCTION_SETS[self.instruction_set]

    def _num_threads(self, num_tokens: int) -> int:
        if self.decode_threads and num_tokens <= _MAX_DECODE_TOKENS:
            return self.decode_threads
        return self.threads


def _without_none(**arrays: jax.Array | None) -> dict[str, jax.Array]:
    return {name: array for name, array in arrays.items() if array is not None}


def _recurrence_arrays(
    states: jax.Array, sequences: SequenceTable, **inputs: jax.Array | None
) -> dict[str, jax.Array]:
    return _without_none(
        **inputs,
        old_states=states,
        live=sequences.live,
        sequences=sequences.table,
        kept=sequences.num_kept,
    )


def _linear_arrays(linear: Linear) -> dict[str, jax.Array]:
    """A layer's arrays by name, with its bias padded to whole tiles."""
    bias = linear.bias
    missing_rows = -linear.matrix.rows % TILE_ROWS
    if bias is not None and missing_rows:
        bias = jnp.pad(bias, [(0, 0)] * (bias.ndim - 1) + [(0, missing_rows)])
    return _without_none(matrix=linear.matrix.words, scale=linear.scale, bias=bias)


def _remove_tile_padding(y: jax.Array, matrices: Sequence[Matrix]) -> jax.Array:
    """The kernel pads each matrix's output features to whole tiles. This cuts the padding out."""
    if sum(matrix.rows for matrix in matrices) == y.shape[-1]:
        return y
    parts = []
    start = 0
    for matrix in matrices:
        parts.append(y[..., start : start + matrix.rows])
        start += round_up(matrix.rows, TILE_ROWS)
    return jnp.concatenate(parts, -1)
