"""A slow copy kernel, which runs before the kernel under test to expose a race.

With programmatic dependent launch, the kernel under test starts while this one has written
nothing. If it reads an input before it waits for its predecessor, it gets garbage.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.gpu_sizes import THREADS
from pallas_kernels.mosaic.launch import launch
from pallas_kernels.mosaic.threads import Ref, Threads

_WORD_BYTES = 4


def late_copies(threads: Threads, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Copies the arrays with a single thread block, one word for each thread at a time."""
    threads = replace(threads, dependent_launch=True)

    def copy_round(source: Ref, target: Ref, num_words: int, round_index: jax.Array) -> None:
        index = round_index * THREADS + threads.index()
        in_bounds = index < num_words
        word = threads.load(source, jnp.where(in_bounds, index, 0))
        threads.store(target, index, word, where=in_bounds)

    def body(sources: Sequence[Ref], *targets: Ref) -> None:
        for array, source, target in zip(arrays, sources, targets, strict=True):
            num_words = array.size * array.dtype.itemsize // _WORD_BYTES
            loop = pl.loop(0, ceil_div(num_words, THREADS))
            loop(partial(copy_round, source, target, num_words))

    specs = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
    return launch(threads, body, "late_copy", list(arrays), out_type=specs, grid={"block": 1})
