"""Copies within the cache, with which a request resumes from another's prefix."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from llmdeploy.layers.drafting import Drafting
from llmdeploy.plans.plan import Capacity, ModelPlan
from llmdeploy.runner.step import State
from pallas_kernels.heads import PAGE_SIZE, Heads


def copy_state(
    network: ModelPlan, _: Any, state: State, copy: jax.Array
) -> tuple[tuple[()], State]:
    """`copy` holds the fields of a `pages.StateCopy`."""
    page, to_page, slot, to_slot, position = copy
    capacity, copied = network.capacity, State()

    def within(held: Any, count: Any, ends: Callable[[jax.Array], tuple[Any, Any]]) -> Any:
        def one(i: jax.Array, array: jax.Array) -> jax.Array:
            source, target = ends(i)
            return lax.dynamic_update_index_in_dim(array, array[source], target, 0)

        return jax.tree.map(partial(lax.fori_loop, 0, jnp.int32(count), one), held)

    def window(heads: Heads, back: jax.Array) -> tuple[jax.Array, jax.Array]:
        number = jnp.maximum((position - 1) // PAGE_SIZE - back, 0)
        return _ring_page(capacity, heads, slot, number), _ring_page(
            capacity, heads, to_slot, number
        )

    by_slot = partial(within, count=slot != to_slot, ends=lambda _: (slot, to_slot))
    by_page = partial(within, count=page != to_page, ends=lambda _: (page, to_page))
    for layer, held in zip(network.model.layers, state, strict=True):
        if layer.drafts_from:
            copied.append(Drafting(by_page(held.cache), by_slot(held.hidden)))
        elif layer.heads and layer.heads.sliding_window:
            count = (slot != to_slot) * capacity.checkpoint_pages(layer.heads)
            copied.append(within(held, count, partial(window, layer.heads)))
        else:
            copied.append(by_page(held) if layer.heads else by_slot(held))
    return (), copied


def _ring_page(capacity: Capacity, heads: Heads, slot: jax.Array, number: jax.Array) -> jax.Array:
    """The snapshots' shorter rings follow those of the requests."""
    ring, short, spare = (
        capacity.ring_pages(heads),
        capacity.checkpoint_pages(heads),
        slot - capacity.parallel,
    )
    return jnp.where(
        spare < 0,
        slot * ring + number % ring,
        capacity.parallel * ring + spare * short + number % short,
    )
