"""The one step function: tokens of several sequences in, the logits of some of them out."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp

from llmdeploy.arch.config import EMBEDDING, ROPE_DIVISORS, is_matrix
from llmdeploy.arch.parts import Part, parts_of
from llmdeploy.layers.decoder import decoder_layer, embed, to_logits
from llmdeploy.layers.delta_net import Recurrence, last_rows, store_by_slot
from llmdeploy.layers.drafting import Drafting, carried, joined, shifted
from llmdeploy.layers.scope import Scope, Tools, Weights, within
from llmdeploy.ops.interface import Ops
from llmdeploy.plans.plan import ModelPlan, StepShape
from llmdeploy.runner.inputs import Inputs
from pallas_kernels.heads import CACHE_TYPES
from pallas_kernels.layout import packed_shape
from pallas_kernels.matrix import Matrix
from pallas_kernels.operands import KVCache, RMSNorm

State = list[Any]  # for each layer a Cache, a Recurrence or a Drafting

_FINAL_NORM = "output_norm"

# Jitted, so that layers which look alike are traced once. Staging cannot cut through that.
_layer_at_one_site = jax.jit(decoder_layer, static_argnums=(0, 1, 2))


def part_spec(network: ModelPlan, stored: str, part: Part) -> Any:
    tensor = network.tensors[stored]
    if not is_matrix(stored, tensor.shape):
        return jax.ShapeDtypeStruct(part.shape, jnp.float32)
    layout = network.kernels_at(tensor.site).layout(tensor.type)
    words: Any = jax.ShapeDtypeStruct(packed_shape(layout, part.shape), jnp.int32)
    return Matrix(words, layout, part.shape, tensor.pinned)


def held_parts(network: ModelPlan) -> dict[str, tuple[str, Part]]:
    """Each array's name, the file's tensor that it comes from, and which part of that it is."""
    return {
        name: (stored, part)
        for stored, tensor in network.tensors.items()
        for name, part in parts_of(network.model, stored, tensor.shape).items()
    }


def weight_specs(network: ModelPlan) -> dict[str, Any]:
    """One device's weights as shapes. The loader allocates these, and the Plan has counted them."""
    return {name: part_spec(network, *source) for name, source in held_parts(network).items()}


def state_specs(network: ModelPlan) -> State:
    kind, layers = CACHE_TYPES[network.capacity.cache_type], State()
    for layer in network.model.layers:
        arrays: dict[str, Any] = {
            name: jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))
            for name, (shape, dtype) in network.capacity.state_shapes(layer).items()
        }
        hidden = arrays.pop("hidden", None)
        held: Any = KVCache(kind, **arrays) if layer.heads else Recurrence(**arrays)
        layers.append(held if hidden is None else Drafting(held, hidden))
    return layers


class Stack:
    """A network's layers and its two ends, for the batch of one step."""

    def __init__(
        self, network: ModelPlan, ops: Callable[[str], Ops], weights: Weights, inputs: Inputs
    ) -> None:
        self._network, self._ops, self._inputs = network, ops, inputs
        self._weights = {
            name: _within_reach(network, s, weights[name])
            for name, (s, _) in held_parts(network).items()
        }
        self._sites = {n: network.tensors[s].site for n, (s, _) in held_parts(network).items()}
        divisors = self._weights.get(ROPE_DIVISORS)
        self._places = cache(lambda site, mixer: inputs.places(ops(site), mixer, divisors))

    def embed(self, tokens: jax.Array) -> jax.Array:
        return embed(self._ops(self._sites[EMBEDDING]), self._network.model, self._weights, tokens)

    def _within_layer(self, i: int) -> tuple[Tools, Weights]:
        site, prefix = self._network.layer_sites[i], f"blk.{i}."
        sites = within(self._sites, prefix).items()
        apart = tuple((name, self._ops(own)) for name, own in sites if own != site)
        return Tools(self._ops(site), apart), within(self._weights, prefix)

    def layer(self, i: int, x: jax.Array, held: Any) -> tuple[jax.Array, Any]:
        model, (tools, weights) = self._network.model, self._within_layer(i)
        at = self._places(self._network.layer_sites[i], model.layers[i].mixer)
        compute: Any = decoder_layer if tools.apart else _layer_at_one_site
        return compute(tools, model.layers[i], model.norm_eps, weights, x, held, at)

    def normed(self, x: jax.Array, norm: str) -> jax.Array:
        return RMSNorm(self._weights[f"{norm}.weight"], self._network.model.norm_eps)(x)

    def logits(self, x: jax.Array, norm: str) -> jax.Array:
        """Of the rows that the batch asks for."""
        inputs, ops = self._inputs, self._ops(self._network.head_site)
        live = inputs.fields["logit_rows"].sum(keepdims=True)
        return to_logits(ops, self._network.model, self._weights, x[inputs.rows], live, norm)

    def drafting_layer(
        self, embedded: jax.Array, before: jax.Array, held: Drafting
    ) -> tuple[jax.Array, KVCache]:
        model = self._network.model
        s = Scope(
            *self._within_layer(last := len(model.layers) - 1),
            model.norm_eps,
            self._inputs.sequences.live,
        )
        return self.layer(last, joined(s, embedded, before), held.cache)


def step(
    network: ModelPlan,
    ops: Callable[[str], Ops],
    shape: StepShape,
    weights: Weights,
    state: State,
    packed: jax.Array,
    drawn: jax.Array,
) -> tuple[jax.Array, State]:
    """`drawn` holds the tokens of the step before, which the host need not have seen yet."""
    inputs, state = Inputs(network.capacity, shape, packed), list(state)
    stack, tokens = Stack(network, ops, weights, inputs), inputs.tokens
    tokens = jnp.where(tokens < 0, jnp.maximum(drawn[-1 - tokens], 0), tokens)
    x = embedded = inputs.with_images(stack.embed(tokens))
    at, own = inputs.sequences, state[-1]
    if shape.mtp:
        norm = f"blk.{len(state) - 1}.nextn.shared_head_norm"
        norm = norm if f"{norm}.weight" in weights else _FINAL_NORM
        x, cache = stack.drafting_layer(embedded, carried(own, at), own)
        slots = jnp.where(inputs.count > 0, inputs.slot, len(own.hidden))
        state[-1] = Drafting(
            cache, own.hidden.at[slots, -1].set(stack.normed(x, norm), mode="drop")
        )
        return stack.logits(x, norm), state
    for i, held in enumerate(state):
        if not isinstance(held, Drafting):
            x, state[i] = stack.layer(i, x, held)
    if isinstance(own, Drafting):
        hidden = stack.normed(x, _FINAL_NORM)
        _, cache = stack.drafting_layer(embedded, shifted(hidden, own, at), own)
        latest = last_rows(hidden, at.runs, own.hidden.shape[1] - 1)
        state[-1] = Drafting(cache, store_by_slot(own.hidden, at.runs, latest))
    return stack.logits(x, _FINAL_NORM), state


def _within_reach(network: ModelPlan, stored: str, array: Any) -> Any:
    """Kernels read pinned matrices and experts' biases in place. XLA needs other vectors nearby."""
    in_place = isinstance(array, Matrix) or network.kernels.family == "pallas" and "_exps" in stored
    needed = network.tensors[stored].pinned and not in_place
    return jax.device_put(array, jax.memory.Space.Device) if needed else array
