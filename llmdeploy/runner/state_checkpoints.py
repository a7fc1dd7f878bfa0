"""Saves a slot's sliding windows and recurrent state into pages of the pool, and restores them.

A checkpoint is the bits of those arrays, one after another, laid over the same few pages in each of
the pool's arrays. Both go in the order of the layers, so most of it stays on its own device.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from llmdeploy.arch.state import StateSpec
from llmdeploy.plans.model_plan import ModelPlan
from llmdeploy.runner.array_specs import flat_state_specs
from pallas_kernels.heads import PAGE_SIZE

_WORD = jnp.dtype(jnp.uint32)


def save_checkpoint(
    plan: ModelPlan,
    no_weights: Any,
    state: list[jax.Array],
    slot_and_position: jax.Array,
    pages: jax.Array,
) -> tuple[tuple[()], list[jax.Array]]:
    """Has the signature of a step, so that it is staged like one. It has no result."""
    specs = flat_state_specs(plan)
    parts = [
        _as_words(array[_slot_entries(plan, spec, slot_and_position)])
        for spec, array in zip(specs, state, strict=True)
        if not spec.in_pool
    ]
    pool_indices = [index for index, spec in enumerate(specs) if spec.in_pool]
    sizes = [len(pages) * specs[index].nbytes // _WORD.itemsize for index in pool_indices]
    new_state = list(state)
    for index, size, words in zip(pool_indices, sizes, _recut(parts, sizes), strict=False):
        padded = jnp.pad(words, (0, size - len(words)))
        new_state[index] = _with_entries(state[index], pages, padded)
    return (), new_state


def restore_checkpoint(
    plan: ModelPlan,
    no_weights: Any,
    state: list[jax.Array],
    slot_and_position: jax.Array,
    pages: jax.Array,
) -> tuple[tuple[()], list[jax.Array]]:
    specs = flat_state_specs(plan)
    parts = [
        _as_words(array[pages]) for spec, array in zip(specs, state, strict=True) if spec.in_pool
    ]
    slot_indices = [index for index, spec in enumerate(specs) if not spec.in_pool]
    sizes = [
        plan.capacity.checkpoint_entries(specs[index]) * specs[index].nbytes // _WORD.itemsize
        for index in slot_indices
    ]
    new_state = list(state)
    for index, words in zip(slot_indices, _recut(parts, sizes), strict=True):
        entries = _slot_entries(plan, specs[index], slot_and_position)
        new_state[index] = _with_entries(state[index], entries, words)
    return (), new_state


def _slot_entries(plan: ModelPlan, spec: StateSpec, slot_and_position: jax.Array) -> jax.Array:
    """Returns the indices of what a checkpoint holds of an array: a state, or a window's pages."""
    slot, position = slot_and_position
    if not spec.paged:
        return slot[None]
    pages_back = jnp.arange(plan.capacity.checkpoint_entries(spec))
    pages = jnp.maximum((position - 1) // PAGE_SIZE - pages_back, 0)
    ring_pages = plan.capacity.ring_pages(spec.sliding_window)
    return slot * ring_pages + pages % ring_pages


def _recut(parts: Sequence[jax.Array], sizes: Sequence[int]) -> Iterator[jax.Array]:
    """Cuts the concatenation of `parts` into `sizes`, as far as it goes, piece by piece."""
    part_starts = [0, *accumulate(map(len, parts))]
    for size, end in zip(sizes, accumulate(sizes), strict=True):
        start = end - size
        pieces = [
            part[max(0, start - part_start) : end - part_start]
            for part, part_start in zip(parts, part_starts, strict=False)
            if part_start < end and part_start + len(part) > start
        ]
        if pieces:
            yield jnp.concatenate(pieces)


def _as_words(values: jax.Array) -> jax.Array:
    values_per_word = _WORD.itemsize // values.dtype.itemsize
    shape = (-1,) if values_per_word == 1 else (-1, values_per_word)
    return lax.bitcast_convert_type(values.reshape(shape), _WORD)


def _with_entries(array: jax.Array, indices: jax.Array, words: jax.Array) -> jax.Array:
    values = lax.bitcast_convert_type(words, array.dtype)
    return array.at[indices].set(values.reshape(len(indices), *array.shape[1:]))
