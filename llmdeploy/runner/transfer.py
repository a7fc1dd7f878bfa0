"""Transfers an array from one device to another, which may belong to another host."""

from functools import cache
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding


def is_local(sharding: Sharding) -> bool:
    """Tells whether any of the sharding's devices belongs to this process."""
    return bool(sharding.addressable_devices)


def transfer(source: Sharding, target: jax.ShapeDtypeStruct, array: Any) -> list[Any]:
    """Returns the array on the target's device, in a list as a stage returns its outputs.

    Every host calls this. `array` is None on all but the source's host, and the result is None on
    all but the target's.
    """
    is_sender = is_local(source)
    is_receiver = is_local(target.sharding)
    if is_sender and is_receiver:
        return [jax.device_put(array, target.sharding)]
    if not is_sender and not is_receiver:
        return [None]

    (sender,) = source.device_set
    (receiver,) = target.sharding.device_set
    pair_sharding, send = _point_to_point(sender, receiver)
    if is_sender:
        shard = array[None]
    else:
        shard = jax.device_put(np.zeros((1, *target.shape), target.dtype), receiver)
    pair = jax.make_array_from_single_device_arrays((2, *target.shape), pair_sharding, [shard])
    received = send(pair)
    return [received.addressable_data(0)[0] if is_receiver else None]


@cache
def _point_to_point(sender: jax.Device, receiver: jax.Device) -> tuple[Sharding, Any]:
    """Returns a sharding over two devices, and a collective that sends shard 0 to shard 1.

    Only the two devices' own processes take part in it.
    """
    mesh = jax.sharding.Mesh(np.array([sender, receiver]), "end")
    spec = jax.P("end")
    send = jax.shard_map(
        lambda x: jax.lax.ppermute(x, "end", [(0, 1)]), mesh=mesh, in_specs=spec, out_specs=spec
    )
    return jax.NamedSharding(mesh, spec), jax.jit(send)
