"""Launches a kernel, and describes what it is compiled for."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu_sizes import MAX_ARRAY_BYTES, shared_memory
from pallas_kernels.mosaic.threads import Ref, Threads
from pallas_kernels.tiles import Tile

_NUM_COUNTERS = 1 << 15
_RESERVED_SHARED_BYTES = 3 << 10  # Mosaic takes these for its barriers and its reductions


@dataclass(frozen=True)
class KernelConfig:
    """The GPU that a kernel is compiled for, and its tile settings."""

    threads: Threads
    architecture: str
    num_sms: int
    tile: Tile

    @property
    def max_shared_words(self) -> int:
        return (shared_memory(self.architecture) - _RESERVED_SHARED_BYTES) // 4

    @property
    def blocks_to_fill_gpu(self) -> int:
        """A kernel with fewer blocks than this splits its sums over more of them."""
        return self.tile.waves * self.num_sms


def launch(
    threads: Threads,
    body: Callable[..., None],
    name: str,
    operands: Any,
    *,
    grid: dict[str, int],
    body_waits: bool = False,
    **options: Any,
) -> Any:
    """Runs body(operands, *outputs, *scratch) in each block, and returns the outputs.

    `operands` is any pytree, and the body gets the same tree with a ref in place of each array.
    Blocks that differ only in the grid's last axis start together. With `body_waits`, the body
    calls `wait_for_previous_kernel` itself, so that it can start loading weights before that.
    """
    arrays, tree = jax.tree.flatten(operands)
    assert all(math.prod(x.shape) * x.dtype.itemsize <= MAX_ARRAY_BYTES for x in arrays)

    def flat_body(*refs: Ref) -> None:
        if not body_waits:
            threads.wait_for_previous_kernel()
        body(jax.tree.unflatten(tree, refs[: len(arrays)]), *refs[len(arrays) :])

    kernel = threads.kernel(
        flat_body, name, grid=tuple(grid.values()), grid_names=tuple(grid), **options
    )
    return kernel(*arrays)


def shared_array(num_words: int) -> Any:
    return plgpu.SMEM((num_words,), jnp.int32)


def zeroed_counters(needed: int) -> jax.Array:
    """Counters for `Threads.is_last_block`, which leaves them at zero.

    Their number is fixed, so that XLA merges those of all a step's kernels into one array.
    """
    assert needed <= _NUM_COUNTERS
    return jnp.zeros(_NUM_COUNTERS, jnp.int32)
