"""The matmul `project`, and the operations that are made of several calls of it.

A family of kernels implements `project` and inherits the rest, which it may replace with fused
versions. In all of them, `live` is int32 [2], and only the first live[0] tokens need a result.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import jax
import jax.numpy as jnp

from pallas_kernels.activation import GatedActivation
from pallas_kernels.operands import Linear, RMSNorm
from pallas_kernels.routing import Routing, route, weighted_sum


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mlp:
    """A feed-forward network: down(activation(gate(norm(x)), up(norm(x)))).

    In a mixture of experts, each matrix has a leading axis of experts.
    """

    norm: RMSNorm | None
    gate: Linear | None  # [intermediate_size, hidden_size]; without it, up is activated
    up: Linear  # [intermediate_size, hidden_size]
    down: Linear  # [hidden_size, intermediate_size]
    activation: GatedActivation = field(metadata={"static": True})

    @property
    def input_linears(self) -> list[Linear]:
        return [self.gate, self.up] if self.gate else [self.up]


class ComposedOps(Protocol):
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
        """Multiplies x by quantized matrices, with the steps around that fused in.

        Args:
            x: float32 [tokens, columns]. With `routes`, it may be [tokens, top_k, columns].
            linears: Up to three layers, each [rows, columns], of any weight types. Their matrices
                may be in pinned host memory.
            live: int32 [2]. Only the first live[0] tokens need a result.
            norm: Is applied to x first.
            gate: Combines the outputs of two layers of equal size, or activates that of one.
                Without it, the layers' outputs are concatenated.
            residual: Is added last, and has the shape of the result.
            routes: int32 [tokens, top_k]: each token's experts. The matrices are then
                [experts, rows, columns]. A route past the last expert needs no result.

        Returns:
            float32 [tokens, features], or with `routes` [tokens, top_k, features].
        """

    def feed_forward(
        self, x: jax.Array, mlp: Mlp, live: jax.Array, residual: jax.Array | None = None
    ) -> jax.Array:
        """Returns mlp(x) + residual. All three are float32 [tokens, hidden_size]."""
        intermediate = self.project(x, mlp.input_linears, live, norm=mlp.norm, gate=mlp.activation)
        return self.project(intermediate, [mlp.down], live, residual=residual)

    def fused_moe(
        self,
        x: jax.Array,
        experts: Mlp,
        routing: Routing,
        live: jax.Array,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        """Routes each token to its experts, and returns their weighted sum plus `residual`.

        x, `residual` and the result are float32 [tokens, hidden_size]. If this device holds only
        some of the experts, the sum is over those.
        """
        num_local_experts = experts.down.matrix.shape[0]
        routes, weights = route(routing, num_local_experts)
        intermediate = self.project(
            x,
            experts.input_linears,
            live,
            norm=experts.norm,
            gate=experts.activation,
            routes=routes,
        )
        outputs = self.project(intermediate, [experts.down], live, routes=routes)
        return weighted_sum(outputs, routes, weights, num_local_experts, residual)

    def project_heads(self, x: jax.Array, linear: Linear, live: jax.Array) -> jax.Array:
        """Multiplies each head by a matrix of its own, as latent attention needs.

        x is float32 [tokens, heads, columns], the matrix is [heads, rows, columns], and the result
        is [tokens, heads, rows].
        """
        every_head = jnp.broadcast_to(jnp.arange(x.shape[1]), x.shape[:2])
        return self.project(x, [linear], live, routes=every_head)
