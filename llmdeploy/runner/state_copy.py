"""Copies within the KV cache and the recurrent states, for the prefix cache."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from llmdeploy.arch.state import StateSpec
from llmdeploy.plans.capacity import Capacity
from llmdeploy.plans.model_plan import ModelPlan
from llmdeploy.runner.array_specs import State
from llmdeploy.runner.batch import StateCopy
from pallas_kernels.heads import PAGE_SIZE


def copy_state(
    plan: ModelPlan, no_weights: Any, state: State, packed_copy: jax.Array
) -> tuple[tuple[()], State]:
    """Has the signature of a step, so that it is staged like one. It has no result."""
    copy = StateCopy(*packed_copy)
    new_state = []
    for layer, layer_state in zip(plan.model.layers, state, strict=True):
        blocks = zip(plan.state_specs(layer), layer_state, strict=True)
        new_state.append(
            tuple(
                {name: _copied(plan.capacity, specs[name], arrays[name], copy) for name in arrays}
                for specs, arrays in blocks
            )
        )
    return (), new_state


def _copied(capacity: Capacity, spec: StateSpec, array: jax.Array, copy: StateCopy) -> jax.Array:
    if not spec.paged:
        return _copy_entries(array, copy.slot != copy.to_slot, lambda _: (copy.slot, copy.to_slot))
    if not spec.sliding_window:
        return _copy_entries(array, copy.page != copy.to_page, lambda _: (copy.page, copy.to_page))

    def window_page(pages_back: jax.Array) -> tuple[jax.Array, jax.Array]:
        page = jnp.maximum((copy.position - 1) // PAGE_SIZE - pages_back, 0)
        source = _ring_page(capacity, spec.sliding_window, copy.slot, page)
        return source, _ring_page(capacity, spec.sliding_window, copy.to_slot, page)

    count = jnp.where(copy.slot != copy.to_slot, capacity.checkpoint_pages(spec.sliding_window), 0)
    return _copy_entries(array, count, window_page)


def _copy_entries(
    array: jax.Array, count: Any, source_and_target: Callable[[jax.Array], tuple[Any, Any]]
) -> jax.Array:
    """A loop updates the array in place, and costs nothing when `count` is 0."""

    def copy_one(i: jax.Array, array: jax.Array) -> jax.Array:
        source, target = source_and_target(i)
        return lax.dynamic_update_index_in_dim(array, array[source], target, 0)

    return lax.fori_loop(0, jnp.int32(count), copy_one, array)


def _ring_page(capacity: Capacity, sliding_window: int, slot: Any, page: jax.Array) -> jax.Array:
    """Where a slot keeps its sequence's page. The checkpoints' shorter rings come last."""
    ring_pages = capacity.ring_pages(sliding_window)
    checkpoint_pages = capacity.checkpoint_pages(sliding_window)
    checkpoint = slot - capacity.parallel
    in_request_ring = slot * ring_pages + page % ring_pages
    checkpoint_start = capacity.parallel * ring_pages + checkpoint * checkpoint_pages
    return jnp.where(checkpoint < 0, in_request_ring, checkpoint_start + page % checkpoint_pages)
