"""One layer's weights by their GGUF names, and the operations that blocks apply them with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from llmdeploy.ops.interface import Ops
from pallas_kernels.activation import GatedActivation
from pallas_kernels.composed import ComposedOps
from pallas_kernels.operands import Linear, RMSNorm

Weights = Mapping[str, Any]
AXIS = "gpus"  # of the mesh on which a divided model runs


@dataclass(frozen=True)
class Tools:
    """The kernels of one layer, which may be spread over several sites."""

    ops: Ops
    apart: tuple[tuple[str, Ops], ...] = ()  # matrices at other sites than the mixer's


@dataclass(frozen=True)
class Scope:
    tools: Tools
    weights: Weights
    epsilon: float
    live: jax.Array

    @property
    def ops(self) -> Ops:
        return self.tools.ops

    def ops_for(self, name: str) -> Ops:
        return dict(self.tools.apart).get(f"{name}.weight", self.ops)

    def ops_across(self, *names: str) -> ComposedOps:
        if len(set(map(self.ops_for, names))) > 1:
            return _AcrossSites(self, names)
        return self.ops_for(names[0])

    def has(self, name: str) -> bool:
        return f"{name}.weight" in self.weights

    def vector(self, name: str) -> Any:
        """None if the model lacks it."""
        return self.weights.get(name)

    def norm(self, name: str) -> RMSNorm:
        return RMSNorm(self.vector(f"{name}.weight"), self.epsilon)

    def linear(self, name: str) -> Linear:
        w = self.weights
        return Linear(w[f"{name}.weight"], w.get(f"{name}.bias"), w.get(f"{name}.scale"))

    def project(
        self, x: jax.Array, *names: str, norm: str | None = None, **options: Any
    ) -> jax.Array:
        linears, normed = list(map(self.linear, names)), self.norm(norm) if norm else None
        return self.ops_across(*names).project(x, linears, self.live, norm=normed, **options)


class _AcrossSites(ComposedOps):
    """For matrices at different sites, which no kernel can fuse."""

    def __init__(self, scope: Scope, names: Sequence[str]) -> None:
        self._ops = {id(scope.linear(name).matrix): scope.ops_for(name) for name in names}

    def project(
        self, x: jax.Array, linears: Sequence[Linear], live: jax.Array, **options: Any
    ) -> jax.Array:
        each = [self._ops[id(linear.matrix)] for linear in linears]
        if len(set(each)) == 1:
            return each[0].project(x, linears, live, **options)
        gate: GatedActivation | None = options.pop("gate", None)
        ys = [self.project(x, [linear], live, **options) for linear in linears]
        if gate:
            return gate(ys[0], ys[1], jnp.exp, jnp.maximum, jnp.minimum)
        return jnp.concatenate(ys, -1)


def within(named: Weights, prefix: str) -> Weights:
    return {name.removeprefix(prefix): x for name, x in named.items() if name.startswith(prefix)}


def summed(x: jax.Array, divided: bool) -> jax.Array:
    """The whole of what each device has computed a share of."""
    return lax.psum(x, AXIS) if divided else x


def once(x: jax.Array, divided: bool) -> jax.Array:
    """What every device holds whole, as a share that `summed` will count once."""
    return jnp.where(lax.axis_index(AXIS) == 0, x, 0) if divided else x
