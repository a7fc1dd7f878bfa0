"""The operations that a model calls, each mapped to GPU kernels and their tile settings.

`pallas_kernels.reference` defines what each operation computes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from pallas_kernels.activation import GatedActivation
from pallas_kernels.compiler_options import GPU_COMPILER_OPTIONS
from pallas_kernels.composed import ComposedOps, Mlp
from pallas_kernels.conv_form import ConvForm
from pallas_kernels.fragments import K_STEP
from pallas_kernels.gpu_sizes import (
    DECODE_TOKENS,
    MATVEC_TOKENS,
    MAX_DEQUANTIZED_BYTES,
    dequantized_weight_bytes,
    is_hopper_or_later,
)
from pallas_kernels.heads import DeltaHeads, Heads, MambaHeads
from pallas_kernels.matrix import Matrix
from pallas_kernels.mosaic import embedding, indexer, matvec
from pallas_kernels.mosaic.activations import HEADROOM, Activations
from pallas_kernels.mosaic.attention import attention
from pallas_kernels.mosaic.attention_layout import AttentionLayout
from pallas_kernels.mosaic.convolution import convolve
from pallas_kernels.mosaic.delta_rule import delta_rule
from pallas_kernels.mosaic.gemm_route import dequantize_and_gemm
from pallas_kernels.mosaic.launch import KernelConfig
from pallas_kernels.mosaic.matmul import matmul
from pallas_kernels.mosaic.matvec import ExpertChoices
from pallas_kernels.mosaic.projection import Projection
from pallas_kernels.mosaic.rope import AttentionInputs
from pallas_kernels.mosaic.routing import route, supports_router
from pallas_kernels.mosaic.selective_scan import selective_scan
from pallas_kernels.mosaic.threads import Threads
from pallas_kernels.mosaic.token_tiles import DenseTiling, ExpertTiling
from pallas_kernels.operands import (
    AttentionMetadata,
    HeadNorms,
    KVCache,
    Linear,
    RMSNorm,
    SequenceTable,
    group_by_expert,
)
from pallas_kernels.routing import Routing, weighted_sum
from pallas_kernels.tiles import BATCHES, DELTA_NET, Tile, look_up, supports_int8, tile_key

_MIN_MATMUL_BATCH = 2 * MATVEC_TOKENS  # the tiles of smaller batches are settings for `matvec`
_ROUTING_IMBALANCE = 4  # a popular expert gets this many times the average number of tokens
# Up to this size, as in a router, reading the matrix again for each four tokens costs less than the
# extra launch that `matmul` needs.
_SMALL_MATRIX_ROWS = 512


@dataclass(frozen=True)
class MosaicOps(ComposedOps):
    architecture: str
    processors: int  # the GPU's SMs
    tuned: tuple[tuple[str, Tile], ...] = ()  # tiles by key, which override the defaults
    threads: Threads = Threads()  # `Emulated()` runs the kernels on the CPU
    dequantized_bytes: int = MAX_DEQUANTIZED_BYTES  # the scratch that the cuBLAS route may take

    compiler_options: ClassVar[dict[str, Any]] = GPU_COMPILER_OPTIONS | {
        # Sampling should be a CUDA graph too, however few its kernels are.
        "xla_gpu_graph_min_graph_size": 1,
        # Kernels must not run side by side, since they share their split-K counters.
        "xla_gpu_command_buffer_scheduling_mode": "SERIALIZE",
    }
    allocate = staticmethod(jnp.zeros_like)
    take_rows = staticmethod(embedding.take_rows)

    def tile(self, key: str) -> Tile:
        """Every setting that a kernel uses is read here, so a subclass can watch or change it."""
        return look_up(key, dict(self.tuned))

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
        projection = Projection(
            Activations.padded(x, norm), linears, live, residual=residual, gate=gate
        )
        if routes is None:
            return self._project_dense(projection)
        num_tokens, top_k = routes.shape
        if num_tokens <= MATVEC_TOKENS:
            config = self._matmul_config(linears, num_tokens=1)
            return matvec.matvec(config, projection, ExpertChoices(top_k, routes))
        config = self._expert_config(linears, num_tokens, top_k)
        num_local_experts = linears[0].matrix.shape[0]
        experts, counts, pairs = group_by_expert(
            routes, num_local_experts, live[0], config.tile.tokens
        )
        y = matmul(config, projection, ExpertTiling(routes.size, experts, counts, pairs))
        return y.reshape(num_tokens, top_k, -1)

    def feed_forward(
        self, x: jax.Array, mlp: Mlp, live: jax.Array, residual: jax.Array | None = None
    ) -> jax.Array:
        intermediate = self._project_dense(_gate_up_projection(x, mlp, live))
        return self._project_dense(_down_projection(intermediate, mlp, live, residual))

    def fused_moe(
        self,
        x: jax.Array,
        experts: Mlp,
        routing: Routing,
        live: jax.Array,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        if not supports_router(routing.router):
            return super().fused_moe(x, experts, routing, live, residual)
        num_tokens, top_k = len(x), routing.router.top_k
        num_local_experts = experts.down.matrix.shape[0]
        gate_up = _gate_up_projection(x, experts, live)

        if num_tokens <= MATVEC_TOKENS:
            config = self._matmul_config(gate_up.linears, num_tokens=1)
            routes, weights, _ = route(config.threads, routing, live, num_local_experts)
            intermediate = matvec.matvec(config, gate_up, ExpertChoices(top_k, routes))
            return matvec.matvec(
                self._matmul_config([experts.down], num_tokens=1),
                _down_projection(intermediate, experts, live, residual),
                ExpertChoices(top_k, routes, weights),
            )

        # Both matmuls use the same tiles of tokens, so they need the same settings.
        config = self._expert_config([*gate_up.linears, experts.down], num_tokens, top_k)
        routes, weights, tiling = route(
            config.threads, routing, live, num_local_experts, tile_tokens=config.tile.tokens
        )
        assert tiling
        intermediate = matmul(config, gate_up, replace(tiling, y_is_sorted=True))
        down = _down_projection(intermediate, experts, live, residual=None)
        outputs = matmul(config, down, replace(tiling, x_is_sorted=True))
        outputs = outputs.reshape(num_tokens, top_k, -1)
        return weighted_sum(outputs, routes, weights, num_local_experts, residual)

    def project_heads(self, x: jax.Array, linear: Linear, live: jax.Array) -> jax.Array:
        num_tokens, num_heads, columns = x.shape
        if num_tokens <= MATVEC_TOKENS:
            projection = Projection(Activations.padded(x), [linear], live)
            config = self._matmul_config([linear], num_tokens=1)
            return matvec.matvec(config, projection, ExpertChoices(num_heads))
        padded_heads = jnp.pad(x, ((0, 0), (0, 0), (0, -columns % K_STEP)))
        side_by_side = Activations.padded(padded_heads.reshape(num_tokens, -1))
        projection = Projection(side_by_side, [linear], live)
        config = self._matmul_config([linear], num_tokens)
        y = matmul(config, projection, DenseTiling(num_tokens, num_heads))
        return y.reshape(num_tokens, num_heads, -1)

    def attend(
        self,
        qkv: jax.Array,
        cache: KVCache,
        heads: Heads,
        metadata: AttentionMetadata,
        sinks: jax.Array | None,
        norms: HeadNorms | None,
    ) -> tuple[jax.Array, KVCache]:
        config = self._attention_config(heads, len(qkv))
        if metadata.read_only:
            inputs = AttentionInputs(qkv, cache, metadata=metadata, norms=norms, heads=heads)
            return attention(config, inputs, sinks), cache
        mutable_cache = jax.tree.map(jax.new_ref, cache)
        inputs = AttentionInputs(qkv, mutable_cache, metadata=metadata, norms=norms, heads=heads)
        return attention(config, inputs, sinks), jax.tree.map(jax.freeze, mutable_cache)

    def select_keys(
        self,
        qkv: jax.Array,
        cache: KVCache,
        heads: Heads,
        metadata: AttentionMetadata,
        head_weights: jax.Array,
        top_k: int,
    ) -> tuple[jax.Array, KVCache]:
        return indexer.select_keys(
            self.threads, self.processors, qkv, cache, heads, metadata, head_weights, top_k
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
        threads = self._recurrent_threads(len(x))
        return convolve(
            threads, x, states, weight=weight, bias=bias, form=form, sequences=sequences
        )

    def delta_rule(
        self,
        qkv: jax.Array,
        log_decay: jax.Array,
        beta: jax.Array,
        states: jax.Array,
        heads: DeltaHeads,
        sequences: SequenceTable,
    ) -> tuple[jax.Array, jax.Array]:
        return delta_rule(
            self._recurrent_threads(len(qkv)),
            qkv,
            states,
            log_decay=log_decay,
            beta=beta,
            heads=heads,
            sequences=sequences,
        )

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
        threads = self._recurrent_threads(len(x))
        return selective_scan(
            threads, x, states, dt=dt, a=a, d=d, z=z, heads=heads, sequences=sequences
        )

    def tile_tokens(self, heads: Heads, tokens: int, sequences: int) -> int:
        """The tokens of one sequence whose queries fill an attention block."""
        layout = AttentionLayout.choose(self._attention_config(heads, tokens), heads, tokens)
        return max(1, layout.block_queries // heads.queries_per_kv)

    def _project_dense(self, projection: Projection) -> jax.Array:
        num_tokens, linears = len(projection.x.values), projection.linears
        is_small = projection.output_size <= _SMALL_MATRIX_ROWS and not linears[0].matrix.pinned
        if num_tokens <= (DECODE_TOKENS if is_small else MATVEC_TOKENS):
            block_tokens = min(num_tokens, MATVEC_TOKENS)
            config = self._matmul_config(linears, block_tokens)
            if matvec.fits_shared_memory(config, projection, block_tokens):
                return matvec.matvec(config, projection)
        config = self._matmul_config(linears, max(num_tokens, _MIN_MATMUL_BATCH))
        num_weights = sum(linear.matrix.rows for linear in linears) * projection.x.columns
        if config.tile.gemm and dequantized_weight_bytes(
            num_tokens, num_weights, self.dequantized_bytes
        ):
            return dequantize_and_gemm(config, projection)
        return matmul(config, projection, DenseTiling(num_tokens))

    def _expert_config(
        self, linears: Sequence[Linear], num_tokens: int, top_k: int
    ) -> KernelConfig:
        """Tiles are sized for the tokens that one expert gets."""
        matrix = linears[0].matrix
        tokens_per_expert = num_tokens * top_k / matrix.shape[0]
        if matrix.pinned:
            # Each tile reads its weights from host memory, so even a popular expert should fit one.
            tokens_per_expert *= _ROUTING_IMBALANCE
        batch = max(_MIN_MATMUL_BATCH, min(num_tokens, tokens_per_expert))
        return self._matmul_config(linears, batch)

    def _matmul_config(self, linears: Sequence[Linear], num_tokens: float) -> KernelConfig:
        """Among several weight types, the one that needs the most registers selects the tile."""

        def register_pressure(matrix: Matrix) -> tuple[int, float]:
            # A type that is costly to dequantize has fewer tokens in its largest default tile.
            fmt = matrix.format
            largest_tile = look_up(tile_key(self.architecture, fmt.name, BATCHES[-1]), {})
            return -largest_tile.tokens, fmt.nbytes / fmt.block

        matrices = [linear.matrix for linear in linears]
        weight_type = max(matrices, key=register_pressure).format.name
        tile = self.tile(tile_key(self.architecture, weight_type, num_tokens))
        if not all(supports_int8(matrix.format) for matrix in matrices):
            tile = replace(tile, int8=False)
        if any(matrix.pinned for matrix in matrices):  # L2 does not cache host memory
            tile = replace(tile, prefetch=0)
        return self._config(tile)

    def _attention_config(self, heads: Heads, num_tokens: int) -> KernelConfig:
        key = tile_key(self.architecture, f"attention-{heads.head_dim}", num_tokens)
        return self._config(self.tile(key))

    def _recurrent_threads(self, num_tokens: int) -> Threads:
        """All convolutions and recurrences share the delta net's tile settings."""
        return self._config(self.tile(tile_key(self.architecture, DELTA_NET, num_tokens))).threads

    def _config(self, tile: Tile) -> KernelConfig:
        if not is_hopper_or_later(self.architecture):
            tile = replace(tile, dependent_launch=False, prefetch=0)
        threads = replace(self.threads, dependent_launch=tile.dependent_launch)
        return KernelConfig(threads, self.architecture, num_sms=self.processors, tile=tile)


def _gate_up_projection(x: jax.Array, mlp: Mlp, live: jax.Array) -> Projection:
    normed = Activations.padded(x, mlp.norm)
    return Projection(normed, mlp.input_linears, live, gate=mlp.activation, is_intermediate=True)


def _down_projection(
    intermediate: jax.Array, mlp: Mlp, live: jax.Array, residual: jax.Array | None
) -> Projection:
    x = Activations.padded(intermediate, scale=HEADROOM)
    return Projection(x, [mlp.down], live, residual=residual)
