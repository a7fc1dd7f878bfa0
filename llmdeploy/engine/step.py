"""The one step function: tokens of several sequences in, the next token of each out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from llmdeploy.engine import batch
from llmdeploy.engine.sampling import sample
from llmdeploy.models.blocks import Weights, decoder_layer, rotation
from llmdeploy.models.description import EMBEDDING, HEAD, Layer, is_matrix
from llmdeploy.ops.interface import Ops
from llmdeploy.planner.plan import Plan, StepShape
from pallas_kernels.heads import CACHE_TYPES, PAGE, Heads
from pallas_kernels.layout import packed_shape
from pallas_kernels.matrix import Matrix
from pallas_kernels.operands import Cache, Linear, Norm, Positions, cut_into_tiles, running_total

# Jitted, so that layers which look alike are traced once.
_layer = jax.jit(decoder_layer, static_argnums=(0, 1, 2))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class State:
    caches: list[Cache]
    last_sampled: jax.Array  # for each slot


def weight_specs(plan: Plan) -> dict[str, Any]:
    """The weights as shapes. The loader allocates these, and the Plan has counted them."""
    specs: dict[str, Any] = {}
    for name, tensor in plan.tensors.items():
        specs[name] = jax.ShapeDtypeStruct(tensor.shape, jnp.float32)
        if is_matrix(name, tensor.shape):
            layout = plan.kernels.layout(tensor.type)
            words: Any = jax.ShapeDtypeStruct(packed_shape(layout, tensor.shape), jnp.int32)
            specs[name] = Matrix(words, layout, tensor.shape)
    return specs


def state_specs(plan: Plan) -> State:
    kind, caches = CACHE_TYPES[plan.capacity.cache_type], []
    for heads in (layer.heads for layer in plan.model.layers):
        pages = plan.capacity.layer_pages(heads)
        arrays: dict[str, Any] = {
            name: jax.ShapeDtypeStruct((pages, *shape), jnp.dtype(dtype))
            for name, (shape, dtype) in heads.page_shapes(kind).items()
        }
        caches.append(Cache(kind, **arrays))
    slots: Any = jax.ShapeDtypeStruct((plan.capacity.parallel,), jnp.int32)
    return State(caches, slots)


def step(
    plan: Plan,
    ops: Ops,
    shape: StepShape,
    every_logit: bool,
    weights: Weights,
    state: State,
    packed: jax.Array,
) -> tuple[jax.Array, State]:
    """Returns each sequence's next token or, with `every_logit`, the logits of each token."""
    model, inputs = plan.model, _Inputs(plan, ops, shape, packed)
    tokens = inputs.tokens
    tokens = jnp.where(
        tokens == batch.LAST_SAMPLED, state.last_sampled[inputs.slot[inputs.owner]], tokens
    )
    x, caches = ops.take_rows(weights[EMBEDDING], jnp.maximum(tokens, 0)), []
    positions = cache(lambda layer: inputs.positions(layer, weights.get("rope_freqs.weight")))
    for i, (layer, held) in enumerate(zip(model.layers, state.caches, strict=True)):
        x, held = _layer(
            ops, layer, model.epsilon, _within(weights, f"blk.{i}."), x, held, positions(layer)
        )
        caches.append(held)

    head = [Linear(weights.get(HEAD) or weights[EMBEDDING])]
    norm = Norm(weights["output_norm.weight"], model.epsilon)
    if every_logit:
        return ops.project(x, head, inputs.ends[-1:], norm=norm), State(caches, state.last_sampled)
    active = inputs.count > 0
    logits = ops.project(
        x[jnp.maximum(inputs.ends - 1, 0)], head, active.sum(keepdims=True), norm=norm
    )
    with jax.named_scope("sample"):
        drawn = sample(logits, inputs.top_k, *inputs.floats.T)
    slots = jnp.where(active, inputs.slot, len(state.last_sampled))
    return drawn, State(caches, state.last_sampled.at[slots].set(drawn, mode="drop"))


def _within(weights: Weights, prefix: str) -> Mapping[str, Any]:
    return {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}


class _Inputs:
    """A packed batch, and what follows from it."""

    def __init__(self, plan: Plan, ops: Ops, shape: StepShape, packed: jax.Array) -> None:
        self._capacity, self._ops, self._shape = plan.capacity, ops, shape
        self.tokens, integers, float_bits, self._pages = batch.split(packed, shape)
        self.count, self._position, self.slot, self.top_k = integers.T
        self.floats = lax.bitcast_convert_type(float_bits, jnp.float32)
        self.ends = running_total(self.count)

    @cached_property
    def owner(self) -> jax.Array:
        """Each token's sequence."""
        passed = jnp.arange(self._shape.tokens)[:, None] >= self.ends[:-1]
        return passed.sum(1)

    def positions(self, layer: Layer, divisors: jax.Array | None) -> Positions:
        shape, heads, starts = self._shape, layer.heads, self.ends - self.count
        position = jnp.arange(shape.tokens) + (self._position - starts)[self.owner]
        pages = self._table(heads)
        slots = pages.at[self.owner, position // PAGE].get(mode="clip") * PAGE + position % PAGE
        size = self._ops.tile_tokens(heads, shape.tokens, shape.sequences)
        sequence, offset, count = cut_into_tiles(self.count, size, shape.tokens)
        tiles = [starts[sequence] + offset, count, self._position[sequence] + offset, sequence]
        live = jnp.stack([self.ends[-1], (count > 0).sum()])
        cos, sin = rotation(heads, layer.rope, position, divisors)
        return Positions(live, jnp.stack(tiles, 1), pages, slots, cos, sin, size)

    def _table(self, heads: Heads) -> jax.Array:
        if not heads.window:
            return self._pages
        ring = self._capacity.ring_pages(heads)
        return self.slot[:, None] * ring + jnp.arange(self._pages.shape[1]) % ring
