"""Loop counts, and a loop whose items are dealt out to the threads of a block."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.gpu_sizes import THREADS
from pallas_kernels.mosaic.threads import Threads, Word

LOADS_IN_FLIGHT = 4  # items that a thread loads before it uses the first


def unsigned_ceil_div(value: Any, divisor: Any) -> jax.Array:
    """`ceil_div` of a traced value that is not negative, without the fix-ups that `//` emits.

    For the same reason the kernels divide with `lax.div` and `lax.rem`, or with shifts.
    """
    return lax.div(value + divisor - 1, divisor)


def thread_items(threads: Threads, iteration: jax.Array, unroll: int) -> list[Word]:
    """The `unroll` items that each thread takes in one iteration of a block-strided loop."""
    return [(iteration * unroll + i) * THREADS + threads.index() for i in range(unroll)]


def block_strided_loop(
    threads: Threads,
    count: int,
    read: Callable[[Word], Any],
    write: Callable[[Word, Any, Any], None],
    *,
    unroll: int = LOADS_IN_FLIGHT,
) -> None:
    """Calls write(i, read(i), i < count) for each i up to `count`, rounded up to whole iterations.

    A thread issues `unroll` reads before its first write, so that their latencies overlap.
    """
    unroll = min(unroll, ceil_div(count, THREADS))

    @pl.loop(0, ceil_div(count, unroll * THREADS))
    def _(iteration: jax.Array) -> None:
        items = thread_items(threads, iteration, unroll)
        loaded = [read(item) for item in items]
        for item, value in zip(items, loaded, strict=True):
            write(item, value, item < count)
