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
from llmdeploy.models.decoder import decoder_layer, embed, to_logits
from llmdeploy.models.delta_net import Recurrence
from llmdeploy.models.description import ROPE_DIVISORS, Part, is_matrix
from llmdeploy.models.scope import Weights
from llmdeploy.ops.interface import Ops
from llmdeploy.planner.plan import Plan, StepShape
from pallas_kernels.heads import CACHE_TYPES
from pallas_kernels.layout import packed_shape
from pallas_kernels.matrix import Matrix
from pallas_kernels.operands import Cache

# Jitted, so that layers which look alike are traced once.
_layer = jax.jit(decoder_layer, static_argnums=(0, 1, 2))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class State:
    layers: list[Cache | Recurrence]
    last_sampled: jax.Array  # for each slot


def part_spec(plan: Plan, name: str, type_name: str, part: Part) -> Any:
    if not is_matrix(name, part.shape):
        return jax.ShapeDtypeStruct(part.shape, jnp.float32)
    layout = plan.kernels.layout(type_name)
    words: Any = jax.ShapeDtypeStruct(packed_shape(layout, part.shape), jnp.int32)
    return Matrix(words, layout, part.shape)


def weight_specs(plan: Plan) -> dict[str, Any]:
    """The weights as shapes. The loader allocates these, and the Plan has counted them."""
    return {
        name: part_spec(plan, name, tensor.type, part)
        for stored, tensor in plan.tensors.items()
        for name, part in plan.model.parts(stored, tensor.shape).items()
    }


def state_specs(plan: Plan) -> State:
    kind, layers = CACHE_TYPES[plan.capacity.cache_type], []
    for layer in plan.model.layers:
        arrays: dict[str, Any] = {
            name: jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))
            for name, (shape, dtype) in plan.capacity.state_shapes(layer).items()
        }
        layers.append(Cache(kind, **arrays) if layer.heads else Recurrence(**arrays))
    slots: Any = jax.ShapeDtypeStruct((plan.capacity.parallel,), jnp.int32)
    return State(layers, slots)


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
    x, layers = embed(ops, model, weights, tokens), []
    places = cache(lambda mixer: inputs.places(mixer, weights.get(ROPE_DIVISORS)))
    for i, (layer, held) in enumerate(zip(model.layers, state.layers, strict=True)):
        own = _within(weights, f"blk.{i}.")
        x, held = _layer(ops, layer, model.epsilon, own, x, held, places(layer.mixer))
        layers.append(held)

    if every_logit:
        logits = to_logits(ops, model, weights, x, inputs.ends[-1:])
        return logits, State(layers, state.last_sampled)
    active, last = inputs.count > 0, x[jnp.maximum(inputs.ends - 1, 0)]
    logits = to_logits(ops, model, weights, last, active.sum(keepdims=True))
    with jax.named_scope("sample"):
        if model.suppressed:
            logits = logits.at[:, jnp.array(model.suppressed)].set(-jnp.inf)
        drawn = sample(logits, inputs.top_k, *inputs.floats.T)
    slots = jnp.where(active, inputs.slot, len(state.last_sampled))
    return drawn, State(layers, state.last_sampled.at[slots].set(drawn, mode="drop"))


def _within(weights: Weights, prefix: str) -> Mapping[str, Any]:
    return {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}
