"""Launching a kernel, and adding up sums that several of its blocks have made."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu_sizes import THREADS, shared_memory
from pallas_kernels.mosaic.threads import Ref, Threads, as_float, as_word
from pallas_kernels.tiles import Tile

COUNTERS = 1 << 15
_MOSAICS_OWN_BYTES = 3 << 10  # of shared memory: its barriers and its scratch for reductions
_LOADED_AT_ONCE = 32  # words of partial sums, in one thread


@dataclass(frozen=True)
class Target:
    """The card that a kernel is built for, and its settings."""

    threads: Threads
    architecture: str
    processors: int
    tile: Tile

    @property
    def shared_words(self) -> int:
        return (shared_memory(self.architecture) - _MOSAICS_OWN_BYTES) // 4


def launch(
    t: Threads,
    body: Callable[..., None],
    name: str,
    operands: Any,
    *,
    grid: dict[str, int],
    body_waits: bool = False,
    **options: Any,
) -> Any:
    """Runs body(operands as refs, *outputs, *scratch). `operands` may be any pytree.

    Blocks that differ in the grid's last axis start together. With `body_waits`, the body calls
    `wait_for_inputs` itself, after it has asked for its first weights.
    """
    leaves, tree = jax.tree.flatten(operands)

    def flat(*refs: Ref) -> None:
        if not body_waits:
            t.wait_for_inputs()
        body(jax.tree.unflatten(tree, refs[: len(leaves)]), *refs[len(leaves) :])

    axes = {"grid": tuple(grid.values()), "grid_names": tuple(grid)}
    return t.kernel(flat, name, **axes, **options)(*leaves)


def shared_array(words: int) -> Any:
    return plgpu.SMEM((words,), jnp.int32)


def zeroed_counters(needed: int) -> jax.Array | None:
    """For `Threads.arrives_last`, which leaves them zero. XLA merges all of a step's into one."""
    assert needed <= COUNTERS
    return jnp.zeros(COUNTERS, jnp.int32) if needed else None


def divisor(number: int, most: int) -> int:
    """The largest one up to `most`, and at least 1."""
    return max(n for n in range(1, max(most, 1) + 1) if number % n == 0)


@dataclass(frozen=True)
class SplitSum:
    """A sum of which `parts` blocks each make a part, for each of `groups` sets of outputs.

    The block that ends last adds the parts, in a fixed order so that results repeat. That saves
    the launch of a kernel to add them.
    """

    groups: int
    parts: int
    values: int  # in each thread

    def counters(self) -> jax.Array | None:
        return zeroed_counters(self.groups if self.parts > 1 else 0)

    def scratch_type(self) -> jax.ShapeDtypeStruct:
        words = self.groups * self.parts * self.values * THREADS
        return jax.ShapeDtypeStruct((words if self.parts > 1 else 1,), jnp.float32)

    def add(
        self,
        t: Threads,
        values: Sequence[jax.Array],
        finish: Callable[[Sequence[jax.Array]], None],
        *,
        group: Any,
        part: Any,
        scratch: Ref,
        counters: Ref,
    ) -> None:
        """Calls finish(totals) in one block of the group."""
        if self.parts == 1:
            return finish(values)
        width = math.gcd(self.values, 4)
        firsts = range(0, self.values, width)

        def start(part: Any) -> jax.Array:
            return (group * self.parts + part) * (self.values * THREADS) + t.index() * width

        def add_part(part: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            at = start(part)
            words = [w for i in firsts for w in t.load(scratch, at, width, offset=i * THREADS)]
            return [total + as_float(word) for total, word in zip(totals, words, strict=True)]

        own = start(part)
        for i in firsts:
            t.store(scratch, own + i * THREADS, list(map(as_word, values[i : i + width])))

        @pl.when(t.arrives_last(counters, group, self.parts))
        def _() -> None:
            zeros = [t.each(0, jnp.float32)] * self.values
            unroll = divisor(self.parts, _LOADED_AT_ONCE // self.values)
            finish(lax.fori_loop(0, self.parts, add_part, zeros, unroll=unroll))
