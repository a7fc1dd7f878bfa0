"""A slow kernel that stands for the one before the kernel under test.

With dependent launch, the next kernel starts while this one has written nothing. If that reads an
input before it waits, it gets garbage.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.gpu_sizes import THREADS
from pallas_kernels.mosaic.launch import launch
from pallas_kernels.mosaic.threads import Ref, Threads


def late_copies(threads: Threads, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    t = replace(threads, dependent_launch=True)

    def copy(source: Ref, target: Ref, words: int, round: jax.Array) -> None:
        place = round * THREADS + t.index()
        inside = place < words
        t.store(target, place, t.load(source, jnp.where(inside, place, 0)), where=inside)

    def body(sources: Sequence[Ref], *targets: Ref) -> None:
        for array, source, target in zip(arrays, sources, targets, strict=True):
            words = array.size * array.dtype.itemsize // 4
            pl.loop(0, -(-words // THREADS))(partial(copy, source, target, words))

    types = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
    return launch(t, body, "late_copy", list(arrays), out_type=types, grid={"block": 1})
