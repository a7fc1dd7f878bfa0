"""One layer's weights by their GGUF names, and the operations that blocks apply them with."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax

from llmdeploy.ops.interface import Ops
from pallas_kernels.operands import Linear, Norm

Weights = Mapping[str, Any]


@dataclass(frozen=True)
class Scope:
    ops: Ops
    weights: Weights
    epsilon: float
    live: jax.Array

    def has(self, name: str) -> bool:
        return f"{name}.weight" in self.weights

    def norm(self, name: str) -> Norm:
        return Norm(self.weights[f"{name}.weight"], self.epsilon)

    def linear(self, name: str) -> Linear:
        w = self.weights
        return Linear(w[f"{name}.weight"], w.get(f"{name}.bias"), w.get(f"{name}.scale"))

    def project(
        self, x: jax.Array, *names: str, norm: str | None = None, **options: Any
    ) -> jax.Array:
        linears, normed = list(map(self.linear, names)), self.norm(norm) if norm else None
        return self.ops.project(x, linears, self.live, norm=normed, **options)
