"""The kernel calls that a Plan makes, each ready to be checked and timed on random data."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from llmdeploy.engine import batch
from llmdeploy.engine.inputs import Inputs
from llmdeploy.engine.step import state_specs, step, weight_specs
from llmdeploy.models.description import Layer
from llmdeploy.models.scope import AXIS
from llmdeploy.ops.interface import Ops, XlaOps
from llmdeploy.planner.plan import CPU, Plan, StepShape
from pallas_kernels.composed import ComposedOps
from pallas_kernels.fragments import fragments
from pallas_kernels.gate import Gate
from pallas_kernels.heads import Heads
from pallas_kernels.lanes import lanes
from pallas_kernels.matrix import Matrix
from pallas_kernels.mosaic.ops import MosaicOps
from pallas_kernels.mosaic.projection import output_type
from pallas_kernels.operands import Cache, Linear, Positions
from pallas_kernels.random_blocks import random_blocks

_DEPTH = 4096  # tokens that each sequence holds while attention is timed


@dataclass(frozen=True)
class Trial:
    """call(ops, streamed, *others) returns its result, and `streamed` for the next call."""

    call: Callable[..., tuple[jax.Array, Any]]
    streamed: Any  # the weights or the cache: timing needs more copies than the L2 cache holds
    others: tuple[Any, ...]
    expected: np.ndarray  # of the rows that are not padding


@dataclass(frozen=True)
class ProjectCall:
    gate: Gate | None
    tree: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    def trial(self, plan: Plan, rng: np.random.Generator) -> Trial:
        x, linears, norm, residual, routes = jax.tree.unflatten(self.tree, self.leaves)
        x, norm, residual = jax.tree.map(partial(_random, rng), (x, norm, residual))
        if routes is not None:
            ranking = rng.random((len(x), linears[0].matrix.shape[0])).argsort(1)
            routes = jnp.asarray(ranking[:, : routes.shape[1]], jnp.int32)
        ours, plain = [], []
        for linear in linears:
            fmt, shape = linear.matrix.format, linear.matrix.shape
            raw = random_blocks(fmt, math.prod(shape) // fmt.block, shape[-1] ** -0.5, rng)
            rest = jax.tree.map(partial(_random, rng), (linear.bias, linear.scale))
            ours.append(Linear(Matrix.from_gguf(fragments(fmt), raw, shape), *rest))
            plain.append(Linear(Matrix.from_gguf(lanes(fmt), raw, shape), *rest))

        def call(ops: Ops, weights: Any, x: Any, live: Any, options: Any) -> tuple[jax.Array, Any]:
            return ops.project(x, weights, live, gate=self.gate, **options), weights

        others = x, jnp.array([len(x), 0]), {"norm": norm, "residual": residual, "routes": routes}
        expected = jax.jit(partial(call, XlaOps()))(plain, *others)[0]
        return Trial(call, ours, others, np.asarray(expected))


@dataclass(frozen=True)
class AttendCall:
    layer: Layer
    shape: StepShape
    sinks: bool

    def trial(self, plan: Plan, rng: np.random.Generator) -> Trial:
        """Decode if the step has no more tokens than sequences; else one chunk of a prompt."""
        shape, heads, context = self.shape, self.layer.heads, min(plan.capacity.context, _DEPTH)
        assert heads
        counts = (
            [1] * shape.tokens if shape.tokens == shape.sequences else [min(shape.tokens, context)]
        )
        sizes = {"parallel": len(counts), "cache_tokens": context * len(counts), "context": context}
        plan = plan.model_copy(update={"capacity": plan.capacity.model_copy(update=sizes)})
        pages = np.arange(plan.capacity.pool_pages).reshape(len(counts), -1)
        runs = [
            batch.Run([0] * count, context - count, i, pages[i]) for i, count in enumerate(counts)
        ]
        packed = jnp.asarray(batch.pack(runs, shape, pages.shape[1]))
        cache = jax.tree.map(
            partial(_random, rng), state_specs(plan)[plan.model.layers.index(self.layer)]
        )
        if cache.scales is not None:
            cache = replace(cache, scales=cache.scales / (1 << cache.kind.bits - 1))
        width = (heads.queries + heads.planes * heads.keys) * heads.size
        qkv = rng.standard_normal((shape.tokens, width), np.float32)
        sinks = rng.standard_normal(heads.queries, np.float32) if self.sinks else None

        def call(
            ops: Ops, cache: Cache, qkv: Any, packed: Any, sinks: Any
        ) -> tuple[jax.Array, Cache]:
            at = Inputs(plan.capacity, shape, packed).places(ops, self.layer.mixer, None)
            return ops.attend(qkv, cache, heads, cast(Positions, at), sinks, None)

        others = jax.device_put((qkv, packed, sinks))
        expected = jax.jit(partial(call, XlaOps()))(cache, *others)[0]
        return Trial(call, cache, others, np.asarray(expected)[: sum(counts)])


Call = ProjectCall | AttendCall


def _random(rng: np.random.Generator, spec: jax.ShapeDtypeStruct) -> jax.Array:
    if spec.dtype == jnp.int8:
        return jnp.asarray(rng.integers(-128, 128, spec.shape, np.int8))
    return jnp.asarray(rng.standard_normal(spec.shape, np.float32), spec.dtype)


def calls_by_key(
    plan: Plan, ops: MosaicOps, shapes: Sequence[StepShape]
) -> dict[str, Counter[Call]]:
    """Traces the steps, to learn which calls each tile setting serves and how often."""
    calls: dict[str, Counter[Call]] = defaultdict(Counter)
    for shape in shapes:
        packed = jax.ShapeDtypeStruct(
            (batch.packed_size(shape, plan.capacity.pages_per_sequence),), jnp.int32
        )
        recorders = {
            site: _Recorder(plan, ops, shape, defaultdict(Counter) if site == CPU else calls)
            for site in plan.sites
        }
        traced: Any = partial(step, plan, cast(dict[str, Ops], recorders).__getitem__, shape)
        if plan.model.devices > 1:  # the sums over devices need their axis
            traced = jax.vmap(traced, None, 0, AXIS, plan.model.devices)
        with jax.disable_jit():  # or layers that look alike would be counted once
            jax.eval_shape(traced, weight_specs(plan), state_specs(plan), packed, packed)
    return calls


class _Recorder(ComposedOps):
    def __init__(
        self, plan: Plan, ops: MosaicOps, shape: StepShape, calls: dict[str, Counter[Call]]
    ) -> None:
        self._plan, self._ops, self._shape, self._calls = plan, ops, shape, calls

    def tile_tokens(self, heads: Heads, tokens: int, sequences: int) -> int:
        return 1

    def take_rows(self, matrix: Matrix, rows: jax.Array) -> jax.Array:
        return jnp.zeros((len(rows), matrix.columns))

    def project(self, x: jax.Array, linears: Any, live: jax.Array, **options: Any) -> jax.Array:
        gate, routes = options.get("gate"), options.get("routes")
        leaves, tree = jax.tree.flatten(
            (x, linears, options.get("norm"), options.get("residual"), routes)
        )
        specs = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
        key = self._ops.project_key(len(x), linears, 0 if routes is None else routes.shape[1])
        self._calls[key][ProjectCall(gate, tree, specs)] += 1
        width, dtype = output_type(linears, gate)
        return jnp.zeros((*(x.shape[:1] if routes is None else routes.shape), width), dtype)

    def attend(
        self, qkv: jax.Array, cache: Cache, heads: Heads, at: Any, sinks: Any, norms: Any
    ) -> Any:
        layer = next(layer for layer in self._plan.model.layers if layer.heads == heads)
        call = AttendCall(layer, self._shape, sinks is not None)
        self._calls[self._ops.attention_key(heads, len(qkv))][call] += 1
        return jnp.zeros((len(qkv), heads.queries * heads.value_size), jnp.float16), cache

    def delta_rule(
        self, qkv: jax.Array, log_decay: jax.Array, beta: Any, states: Any, *_: Any
    ) -> Any:
        return qkv[:, -log_decay.shape[1] :], states  # it has no settings
