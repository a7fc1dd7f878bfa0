"""The collectives of tensor parallelism. Each does nothing for a block that is not split."""

import jax
import jax.numpy as jnp
from jax import lax

from llmdeploy.layers.scope import Scope

TP_AXIS = "gpus"  # the axis of the device mesh


def all_reduce(x: jax.Array, tp_size: int) -> jax.Array:
    return lax.psum(x, TP_AXIS) if tp_size > 1 else x


def all_gather_columns(x: jax.Array, tp_size: int) -> jax.Array:
    return lax.all_gather(x, TP_AXIS, axis=1, tiled=True) if tp_size > 1 else x


def on_first_device(x: jax.Array | None, tp_size: int) -> jax.Array | None:
    """For a value that every device holds, and that an all-reduce must count only once."""
    if x is None or tp_size == 1:
        return x
    return jnp.where(lax.axis_index(TP_AXIS) == 0, x, 0)


def row_parallel_project(
    scope: Scope, x: jax.Array, name: str, residual: jax.Array | None, tp_size: int
) -> jax.Array:
    """A block's output projection plus its residual, summed over the devices."""
    partial_sum = scope.project(x, name, residual=on_first_device(residual, tp_size))
    return all_reduce(partial_sum, tp_size)
