"""All that a block's forward pass is given: its weights, kernels, state and metadata."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp

from llmdeploy.layers.lora import LoraOps
from llmdeploy.ops.interface import Ops
from pallas_kernels.activation import GatedActivation
from pallas_kernels.composed import ComposedOps
from pallas_kernels.heads import CacheType
from pallas_kernels.operands import Linear, RMSNorm

Weights = Mapping[str, Any]  # each a Matrix or a float32 array
BlockState = dict[str, Any]  # the arrays that `Block.state` declares, by name


@dataclass(frozen=True)
class LayerOps:
    """The kernels of one layer, whose weights may be placed at several sites."""

    default: Ops  # at the site of the layer's state
    elsewhere: tuple[tuple[str, Ops], ...] = ()  # for each weight at another site


def _static(**options: Any) -> Any:
    return field(metadata={"static": True}, **options)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Scope:
    """Weights go by their GGUF names, without `blk.N.`."""

    layer_ops: LayerOps = _static()
    norm_eps: float = _static()
    cache_type: CacheType = _static()  # of the KV cache
    weights: Weights
    live: jax.Array  # int32 [1]: how many tokens are not padding
    # A forward pass updates its block's state by storing new arrays in this dictionary.
    state: BlockState = field(default_factory=dict)
    metadata: Any = None  # what the block's `metadata` function made of this step's batch
    # Arrays of this step, by name. A block may store some, for later layers' `shared_inputs`.
    shared: dict[str, jax.Array] = field(default_factory=dict)

    @property
    def ops(self) -> Ops:
        return self.layer_ops.default

    def ops_for(self, name: str) -> Ops:
        """The kernels at the site of `name.weight`."""
        return dict(self.layer_ops.elsewhere).get(f"{name}.weight", self.ops)

    def ops_for_all(self, *names: str) -> ComposedOps:
        """Kernels for several matrices, which are fused only if those share a site.

        They also apply the matrices' LoRA adapters.
        """
        adapted = {
            name: [f"{name}.lora_{ab}" for ab in "ab"]
            for name in names
            if self.has(f"{name}.lora_a")
        }
        all_names = [*names, *chain(*adapted.values())]
        ops: ComposedOps = self.ops_for(names[0])
        if len(set(map(self.ops_for, all_names))) > 1:
            ops = _UnfusedOps(self, all_names)
        pairs = {
            id(self.linear(name).matrix): (self.linear(a), self.linear(b))
            for name, (a, b) in adapted.items()
        }
        return LoraOps(ops, pairs) if pairs else ops

    def has(self, name: str) -> bool:
        return f"{name}.weight" in self.weights

    def linear(self, name: str) -> Linear:
        return Linear(
            self.weights[f"{name}.weight"],
            bias=self.weights.get(f"{name}.bias"),
            scale=self.weights.get(f"{name}.scale"),
        )

    def rms_norm(self, name: str) -> RMSNorm:
        return RMSNorm(self.weights[f"{name}.weight"], self.norm_eps)

    def layer_norm(self, name: str, x: jax.Array) -> jax.Array:
        centered = x - x.mean(-1, keepdims=True)
        return self.rms_norm(name)(centered) + self.weights[f"{name}.bias"]

    def project(
        self,
        x: jax.Array,
        *names: str,
        norm: str | None = None,
        gate: GatedActivation | None = None,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        """x times each named matrix, with the results side by side, in one kernel.

        The kernel can also apply an RMS `norm` to x, combine two results by a `gate`, and add a
        `residual`.
        """
        return self.ops_for_all(*names).project(
            x,
            [self.linear(name) for name in names],
            self.live,
            norm=self.rms_norm(norm) if norm else None,
            gate=gate,
            residual=residual,
        )


class _UnfusedOps(ComposedOps):
    """Multiplies each matrix at its own site."""

    def __init__(self, scope: Scope, names: Sequence[str]) -> None:
        self._ops_by_matrix = {id(scope.linear(name).matrix): scope.ops_for(name) for name in names}

    def project(
        self, x: jax.Array, linears: Sequence[Linear], live: jax.Array, **options: Any
    ) -> jax.Array:
        ops = [self._ops_by_matrix[id(linear.matrix)] for linear in linears]
        if len(set(ops)) == 1:
            return ops[0].project(x, linears, live, **options)
        gate: GatedActivation | None = options.pop("gate", None)
        results = [self.project(x, [linear], live, **options) for linear in linears]
        if gate:
            return activate(gate, *results)
        return jnp.concatenate(results, -1)


def activate(activation: GatedActivation, gate: jax.Array, up: Any = 1) -> jax.Array:
    return activation(gate, up, jnp.exp, jnp.maximum, jnp.minimum)


def without_prefix(named: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The entries whose names begin with `prefix`, by the rest of their names."""
    return {name.removeprefix(prefix): x for name, x in named.items() if name.startswith(prefix)}
