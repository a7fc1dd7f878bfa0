"""The operations that are made of several `project` calls. A family of kernels may fuse them."""

from __future__ import annotations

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
    """A gated feed-forward network with the norm before it, or a stack of experts."""

    norm: RMSNorm
    gate: Linear
    up: Linear
    down: Linear
    activation: GatedActivation = field(metadata={"static": True})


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
        """See `reference.project`."""

    def feed_forward(
        self, x: jax.Array, mlp: Mlp, live: jax.Array, residual: jax.Array | None = None
    ) -> jax.Array:
        hidden = self.project(x, [mlp.gate, mlp.up], live, norm=mlp.norm, gate=mlp.activation)
        return self.project(hidden, [mlp.down], live, residual=residual)

    def fused_moe(
        self,
        x: jax.Array,
        experts: Mlp,
        routing: Routing,
        live: jax.Array,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        """The weighted sum of each token's experts, plus `residual`."""
        held = experts.down.matrix.shape[0]
        routes, weights = route(routing, held)
        hidden = self.project(
            x,
            [experts.gate, experts.up],
            live,
            norm=experts.norm,
            gate=experts.activation,
            routes=routes,
        )
        outputs = self.project(hidden, [experts.down], live, routes=routes)
        return weighted_sum(outputs, routes, weights, held, residual)

    def project_heads(self, x: jax.Array, linear: Linear, live: jax.Array) -> jax.Array:
        """x [tokens, heads, columns] times a matrix for each head: [tokens, heads, rows]."""
        every_head = jnp.broadcast_to(jnp.arange(x.shape[1]), x.shape[:2])
        return self.project(x, [linear], live, routes=every_head)
