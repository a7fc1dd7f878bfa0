"""The GPU kernels as JAX operations, with the meanings that `pallas_kernels.reference` gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from pallas_kernels import reference_delta
from pallas_kernels.activation import GatedActivation
from pallas_kernels.compiler_options import GPU_COMPILER_OPTIONS
from pallas_kernels.composed import ComposedOps, Mlp
from pallas_kernels.fragments import STEP
from pallas_kernels.gpu_sizes import (
    DECODE_TOKENS,
    MATVEC_TOKENS,
    MOST_DEQUANTIZED_BYTES,
    gemm_bytes,
    is_hopper_or_later,
)
from pallas_kernels.heads import DeltaHeads, Heads
from pallas_kernels.matrix import Matrix
from pallas_kernels.mosaic import embedding, gemm_route, matvec
from pallas_kernels.mosaic.activations import HEADROOM, Activations
from pallas_kernels.mosaic.attention import attention
from pallas_kernels.mosaic.attention_shape import Shape
from pallas_kernels.mosaic.delta_rule import delta_rule
from pallas_kernels.mosaic.launch import Target
from pallas_kernels.mosaic.matmul import matmul
from pallas_kernels.mosaic.projection import Projection
from pallas_kernels.mosaic.rope import NewTokens
from pallas_kernels.mosaic.routing import route, supports
from pallas_kernels.mosaic.threads import Threads
from pallas_kernels.mosaic.token_tiles import ByExpert, InOrder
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
from pallas_kernels.tiles import BATCHES, Tile, has_int8_route, key_for, look_up

_UNEVEN_ROUTING = 4  # a popular expert gets so many times its share of the tokens
_SMALL_MATRIX_ROWS = 512  # such as a router's: reading it again costs less than another launch


@dataclass(frozen=True)
class MosaicOps(ComposedOps):
    architecture: str
    processors: int
    tuned: tuple[tuple[str, Tile], ...] = ()
    threads: Threads = Threads()
    dequantized_bytes: int = MOST_DEQUANTIZED_BYTES  # that the GEMM route may take

    compiler_options: ClassVar[dict[str, Any]] = GPU_COMPILER_OPTIONS | {
        "xla_gpu_graph_min_graph_size": 1,  # sampling is a graph too, however few its kernels
        "xla_gpu_command_buffer_scheduling_mode": "SERIALIZE",  # the kernels share their counters
    }
    allocate = staticmethod(jnp.zeros_like)
    convolve = staticmethod(reference_delta.convolve)
    take_rows = staticmethod(embedding.take_rows)

    def tile(self, key: str) -> Tile:
        """Every setting that a kernel uses is read here."""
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
        call = Projection(Activations.of(x, norm), linears, live, residual, gate)
        if routes is None:
            return self._dense(call)
        tokens, used = routes.shape
        if tokens <= MATVEC_TOKENS:
            return matvec.matvec(self._for_weights(linears, 1), call, matvec.Choices(used, routes))
        target = self._for_experts(linears, tokens, used)
        held = linears[0].matrix.shape[0]
        experts, counts, pairs = group_by_expert(routes, held, live[0], target.tile.tokens)
        order = ByExpert(routes.size, experts, counts, pairs)
        return matmul(target, call, order).reshape(tokens, used, -1)

    def feed_forward(
        self, x: jax.Array, mlp: Mlp, live: jax.Array, residual: jax.Array | None = None
    ) -> jax.Array:
        hidden = self._dense(_first_half(x, mlp, live))
        return self._dense(_second_half(hidden, mlp, live, residual))

    def fused_moe(
        self,
        x: jax.Array,
        experts: Mlp,
        routing: Routing,
        live: jax.Array,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        if not supports(routing.router):
            return super().fused_moe(x, experts, routing, live, residual)
        tokens, used, held = len(x), routing.router.top_k, experts.down.matrix.shape[0]
        first = _first_half(x, experts, live)
        if tokens <= MATVEC_TOKENS:
            target = self._for_weights(first.linears, 1)
            routes, weights, _ = route(target.threads, routing, live, held)
            hidden = matvec.matvec(target, first, matvec.Choices(used, routes))
            return matvec.matvec(
                self._for_weights([experts.down], 1),
                _second_half(hidden, experts, live, residual),
                matvec.Choices(used, routes, weights),
            )
        # Both matmuls use the same tiles of tokens, and so one setting.
        target = self._for_experts([*first.linears, experts.down], tokens, used)
        routes, weights, order = route(target.threads, routing, live, held, target.tile.tokens)
        assert order
        hidden = matmul(target, first, replace(order, keep_sorted=True))
        second = _second_half(hidden, experts, live, None)
        outputs = matmul(target, second, replace(order, x_is_sorted=True))
        return weighted_sum(outputs.reshape(tokens, used, -1), routes, weights, held, residual)

    def project_heads(self, x: jax.Array, linear: Linear, live: jax.Array) -> jax.Array:
        tokens, heads, columns = x.shape
        if tokens <= MATVEC_TOKENS:
            call = Projection(Activations.of(x), [linear], live)
            return matvec.matvec(self._for_weights([linear], 1), call, matvec.Choices(heads))
        side_by_side = jnp.pad(x, ((0, 0), (0, 0), (0, -columns % STEP))).reshape(tokens, -1)
        call = Projection(Activations.of(side_by_side), [linear], live)
        y = matmul(self._for_weights([linear], tokens), call, InOrder(tokens, heads))
        return y.reshape(tokens, heads, -1)

    def attend(
        self,
        qkv: jax.Array,
        cache: KVCache,
        heads: Heads,
        at: AttentionMetadata,
        sinks: jax.Array | None,
        norms: HeadNorms | None,
    ) -> tuple[jax.Array, KVCache]:
        held, target = jax.tree.map(jax.new_ref, cache), self._for_attention(heads, len(qkv))
        mixed = attention(target, NewTokens(qkv, held, at, norms, heads), sinks)
        return mixed, jax.tree.map(jax.freeze, held)

    def delta_rule(
        self,
        qkv: jax.Array,
        log_decay: jax.Array,
        beta: jax.Array,
        states: jax.Array,
        heads: DeltaHeads,
        runs: SequenceTable,
    ) -> tuple[jax.Array, jax.Array]:
        return delta_rule(self.threads, qkv, log_decay, beta, states, heads, runs)

    def tile_tokens(self, heads: Heads, tokens: int, sequences: int) -> int:
        target = self._for_attention(heads, tokens)
        shape = Shape.choose(heads, target.tile, tokens, target.shared_words)
        return max(1, shape.queries // heads.queries_per_kv)

    def _dense(self, call: Projection) -> jax.Array:
        tokens = len(call.x.values)
        is_small = sum(call.outputs) <= _SMALL_MATRIX_ROWS and not call.linears[0].matrix.pinned
        if tokens <= (DECODE_TOKENS if is_small else MATVEC_TOKENS):
            target = self._for_weights(call.linears, min(tokens, MATVEC_TOKENS))
            if matvec.fits(target, call, min(tokens, MATVEC_TOKENS)):
                return matvec.matvec(target, call)
        target = self._for_weights(call.linears, max(tokens, 2 * MATVEC_TOKENS))
        weights = sum(linear.matrix.rows for linear in call.linears) * call.x.columns
        if target.tile.gemm and gemm_bytes(tokens, weights, self.dequantized_bytes):
            return gemm_route.gemm(target, call)
        return matmul(target, call, InOrder(tokens))

    def _for_experts(self, linears: Sequence[Linear], tokens: int, used: int) -> Target:
        matrix = linears[0].matrix
        each = tokens * used / matrix.shape[0]
        if matrix.pinned:  # each tile reads its weights over the link, so an expert should fill one
            each *= _UNEVEN_ROUTING
        return self._for_weights(linears, max(2 * MATVEC_TOKENS, min(tokens, each)))

    def _for_weights(self, linears: Sequence[Linear], tokens: float) -> Target:
        """Of several types, the one that needs the most registers decides."""

        def appetite(matrix: Matrix) -> tuple[int, float]:
            fmt = matrix.format
            widest = look_up(key_for(self.architecture, fmt.name, BATCHES[-1]), {})
            return -widest.tokens, fmt.nbytes / fmt.block

        matrices = [linear.matrix for linear in linears]
        kind = max(matrices, key=appetite).format.name
        tile = self.tile(key_for(self.architecture, kind, tokens))
        if not all(has_int8_route(matrix.format) for matrix in matrices):
            tile = replace(tile, int8=False)
        if any(matrix.pinned for matrix in matrices):  # L2 does not keep host memory
            tile = replace(tile, prefetch=0)
        return self._target(tile)

    def _for_attention(self, heads: Heads, tokens: int) -> Target:
        kind = f"attention-{heads.head_dim}"
        return self._target(self.tile(key_for(self.architecture, kind, tokens)))

    def _target(self, tile: Tile) -> Target:
        if not is_hopper_or_later(self.architecture):
            tile = replace(tile, dependent_launch=False, prefetch=0)
        threads = replace(self.threads, dependent_launch=tile.dependent_launch)
        return Target(threads, self.architecture, self.processors, tile)


def _first_half(x: jax.Array, mlp: Mlp, live: jax.Array) -> Projection:
    normed = Activations.of(x, mlp.norm)
    return Projection(normed, [mlp.gate, mlp.up], live, gate=mlp.activation, as_hidden=True)


def _second_half(
    hidden: jax.Array, mlp: Mlp, live: jax.Array, residual: jax.Array | None
) -> Projection:
    return Projection(Activations.of(hidden, factor=HEADROOM), [mlp.down], live, residual)
