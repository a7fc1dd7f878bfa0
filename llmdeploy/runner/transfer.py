"""Moves an array from one device to another, which may belong to another process."""

from __future__ import annotations

from functools import cache
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding


def is_local(place: Sharding) -> bool:
    return bool(place.addressable_devices)


def move(source: Sharding, target: jax.ShapeDtypeStruct, array: Any) -> list[Any]:
    """`array` is None, and so is the result, in a process that does not hold it."""
    if is_local(source) and is_local(target.sharding):
        return [jax.device_put(array, target.sharding)]
    if not is_local(source) and not is_local(target.sharding):
        return [None]
    (sender,), (receiver,) = source.device_set, target.sharding.device_set
    pair, shift = _link(sender, receiver)
    own = (
        jax.device_put(np.zeros((1, *target.shape), target.dtype), receiver)
        if array is None
        else array[None]
    )
    moved = shift(jax.make_array_from_single_device_arrays((2, *target.shape), pair, [own]))
    return [moved.addressable_data(0)[0] if array is None else None]


@cache
def _link(sender: jax.Device, receiver: jax.Device) -> tuple[Sharding, Any]:
    """Only the two processes take part in a collective over their two devices."""
    mesh, spec = jax.sharding.Mesh(np.array([sender, receiver]), "end"), jax.P("end")
    shift = jax.shard_map(
        lambda x: jax.lax.ppermute(x, "end", [(0, 1)]), mesh=mesh, in_specs=spec, out_specs=spec
    )
    return jax.NamedSharding(mesh, spec), jax.jit(shift)
