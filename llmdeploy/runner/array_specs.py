"""The shapes of a model's weights and state, as JAX wants them.

They follow from the same declarations that the planner has counted, so the two cannot differ.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from llmdeploy.arch.state import StateSpec
from llmdeploy.arch.tensors import TensorSpec, Weight
from llmdeploy.layers.layer import LayerState
from llmdeploy.plans.model_plan import PlacedModel
from llmdeploy.runner.sites import Sites
from pallas_kernels.matrix import Matrix

State = list[LayerState]  # for each of the plan's `layers_with_state`


def all_weights(plan: PlacedModel) -> Iterator[tuple[TensorSpec, Weight]]:
    """Each array that is loaded, with the tensor that it comes from, in the file's order."""
    for name in plan.tensors:
        if spec := plan.model.tensors.get(name):
            for weight in spec.weights:
                yield spec, weight


def weight_spec(plan: PlacedModel, spec: TensorSpec, weight: Weight) -> Any:
    """One device's share: a Matrix whose words are only a shape, or a float32 shape."""
    if not spec.is_matrix:
        return jax.ShapeDtypeStruct(weight.shape, jnp.float32)
    tensor = plan.tensors[spec.name]
    kernels = plan.kernels_at(tensor.site)
    words: Any = jax.ShapeDtypeStruct(kernels.packed_shape(weight, tensor.type), jnp.int32)
    layout = kernels.layout(tensor.type)
    return Matrix(words, layout, weight.matrix_shape(tensor.type), tensor.pinned)


def weight_specs(plan: PlacedModel) -> dict[str, Any]:
    return {weight.name: weight_spec(plan, spec, weight) for spec, weight in all_weights(plan)}


def state_specs(plan: PlacedModel) -> State:
    """One device's share of each layer's state."""
    return [
        tuple(
            {
                name: jax.ShapeDtypeStruct((plan.state_entries(spec), *spec.shape), spec.dtype)
                for name, spec in block_specs.items()
            }
            for block_specs in plan.state_specs(layer)
        )
        for layer, _ in plan.layers_with_state
    ]


def flat_state_specs(plan: PlacedModel) -> list[StateSpec]:
    """The declarations of the state's arrays, in the order in which JAX flattens those."""
    return jax.tree.leaves([plan.state_specs(layer) for layer, _ in plan.layers_with_state])


def placed_weight_specs(sites: Sites[PlacedModel]) -> dict[str, Any]:
    """As `weight_specs`, for all devices together and with their shardings."""
    plan = sites.plan
    specs = {}
    for spec, weight in all_weights(plan):
        tensor = plan.tensors[spec.name]
        specs[weight.name] = sites.global_specs(
            weight_spec(plan, spec, weight), tensor.site, tensor.pinned
        )
    return specs


def placed_state_specs(sites: Sites[PlacedModel]) -> State:
    """As `state_specs`, for all devices together and with their shardings."""
    layers = zip(state_specs(sites.plan), sites.plan.layers_with_state, strict=True)
    return [sites.global_specs(specs, site) for specs, (_, site) in layers]
