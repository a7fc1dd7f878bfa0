"""Adds LoRA adapters to the matrix multiplications of any kernel family."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.activation import GatedActivation
from pallas_kernels.composed import ComposedOps
from pallas_kernels.operands import Linear, RMSNorm


class LoraOps(ComposedOps):
    """Computes x @ W.T + (x @ A.T) @ B.T, all on the kernels of `ops`."""

    def __init__(self, ops: ComposedOps, pairs: Mapping[int, tuple[Linear, Linear]]) -> None:
        """`pairs` has A and B by the `id` of each adapted matrix."""
        self._ops = ops
        self._pairs = pairs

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
        def project(x: jax.Array, linears: Sequence[Linear], **options: Any) -> jax.Array:
            return self._ops.project(x, linears, live, routes=routes, **options)

        pairs = [self._pair_of(linear) for linear in linears]
        all_a = [pair[0] for pair in pairs if pair]
        if not all_a:
            return project(x, linears, norm=norm, gate=gate, residual=residual)
        low_rank = project(x, all_a, norm=norm)
        parts = iter(jnp.split(low_rank, list(accumulate(a.matrix.rows for a in all_a[:-1])), -1))
        if len(linears) == 1 and pairs[0] and not gate:
            added = project(low_rank, [pairs[0][1]], residual=residual)
            return project(x, linears, norm=norm, residual=added)

        changes = [
            project(next(parts), [pair[1]])
            if pair
            else jnp.zeros((*low_rank.shape[:-1], linear.matrix.rows))
            for linear, pair in zip(linears, pairs, strict=True)
        ]
        y = project(x, linears, norm=norm) + jnp.concatenate(changes, -1)
        if gate:
            y = gate.combine(jnp.split(y, len(linears), -1), jnp.exp, jnp.maximum, jnp.minimum)
        return y if residual is None else y + residual

    def _pair_of(self, linear: Linear) -> tuple[Linear, Linear] | None:
        """NVFP4's scale is part of its weights. Any other, such as Gemma's, is of the result."""
        pair = self._pairs.get(id(linear.matrix))
        if pair is None or linear.matrix.format.name == "NVFP4":
            return pair
        return pair[0], replace(pair[1], scale=linear.scale)
