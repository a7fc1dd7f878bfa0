"""The one step function: tokens of several sequences in, the next token of each out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp

from llmdeploy.engine import batch
from llmdeploy.engine.inputs import Inputs
from llmdeploy.engine.sampling import sample
from llmdeploy.models.blocks import Weights, decoder_layer
from llmdeploy.models.description import EMBEDDING, HEAD, is_matrix
from llmdeploy.ops.interface import Ops
from llmdeploy.planner.plan import Plan, StepShape
from pallas_kernels.heads import CACHE_TYPES
from pallas_kernels.layout import packed_shape
from pallas_kernels.matrix import Matrix
from pallas_kernels.operands import Cache, Linear, Norm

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
    model, inputs = plan.model, Inputs(plan, ops, shape, packed)
    tokens, remembered = inputs.tokens, state.last_sampled[inputs.slot[inputs.owner]]
    tokens = jnp.where(tokens == batch.LAST_SAMPLED, jnp.maximum(remembered, 0), tokens)
    x, caches = ops.take_rows(weights[EMBEDDING], tokens), []
    positions = cache(lambda layer: inputs.positions(layer, weights.get("rope_freqs.weight")))
    for i, (layer, held) in enumerate(zip(model.layers, state.caches, strict=True)):
        own = _within(weights, f"blk.{i}.")
        x, held = _layer(ops, layer, model.epsilon, own, x, held, positions(layer))
        caches.append(held)

    head = [Linear(weights.get(HEAD) or weights[EMBEDDING])]
    norm = Norm(weights["output_norm.weight"], model.epsilon)
    if every_logit:
        return ops.project(x, head, inputs.ends[-1:], norm=norm), State(caches, state.last_sampled)
    active, last = inputs.count > 0, x[jnp.maximum(inputs.ends - 1, 0)]
    logits = ops.project(last, head, active.sum(keepdims=True), norm=norm)
    with jax.named_scope("sample"):
        drawn = sample(logits, inputs.top_k, *inputs.floats.T)
    slots = jnp.where(active, inputs.slot, len(state.last_sampled))
    return drawn, State(caches, state.last_sampled.at[slots].set(drawn, mode="drop"))


def _within(weights: Weights, prefix: str) -> Mapping[str, Any]:
    return {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}
