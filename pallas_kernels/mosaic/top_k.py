"""A block finds the k largest of many scores in global memory, by radix selection.

The scores are held as *ranks*: int32 values that are ordered as the floats are. Three histograms
give the digits of the k-th largest. Each thread owns a run of neighbouring ranks, so prefix sums
over the threads put the results in ascending order, the same in every run.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gpu_sizes import THREADS, WARP_SIZE, WARPS
from pallas_kernels.mosaic.loops import unsigned_ceil_div
from pallas_kernels.mosaic.threads import Ref, Threads, Word, as_word

GROUP = 16  # the neighbouring ranks that a thread loads at once
_DIGITS = ((21, 11), (10, 11), (0, 10))  # the lowest bit and the width of each
_THREAD_BINS = 16
_SIGN = -(1 << 31)

# Shared memory holds the histogram, a total for each warp, and what a pass has found.
_WARP_TOTALS = THREADS * _THREAD_BINS
_FOUND = _WARP_TOTALS + WARPS
SHARED_WORDS = _FOUND + 4

# Given the index of a group's first rank, returns emit(offset in the group, n, where).
EmitterFor = Callable[[Word], Callable[[int, Word, jax.Array], None]]


def to_rank(score: jax.Array) -> Word:
    """Negative floats descend as their bits ascend, so all their bits but the sign are flipped."""
    bits = as_word(score)
    return jnp.where(bits < 0, bits ^ ~_SIGN, bits)


class TopK:
    """Reads `length` ranks from word `start` of `memory` on, and the rest of their last group."""

    def __init__(
        self, threads: Threads, shared: Ref, memory: Ref, *, start: jax.Array, length: jax.Array
    ) -> None:
        self._threads = threads
        self._shared = shared
        self._memory = memory
        self._start = start
        self._length = length

    def emit_largest(self, k: int, emitter_for: EmitterFor) -> None:
        """Emits each of the k largest ranks as result number n. Ties go to the earlier."""
        threshold = self._threads.per_thread(_SIGN)
        num_ties = self._threads.per_thread(k)
        for shift, width in _DIGITS:
            threshold, num_ties = self._find_digit(threshold, num_ties, shift=shift, width=width)

        def count(_: Word, ranks: list[Word], valid: list[jax.Array], counts: Any) -> Any:
            above, equal = counts
            for rank, is_valid in zip(ranks, valid, strict=True):
                above += jnp.where(is_valid & (rank > threshold), 1, 0)
                equal += jnp.where(is_valid & (rank == threshold), 1, 0)
            return above, equal

        def take(first: Word, ranks: list[Word], valid: list[jax.Array], state: Any) -> Any:
            n, ties_left = state
            emit = emitter_for(first)
            for offset, (rank, is_valid) in enumerate(zip(ranks, valid, strict=True)):
                is_tie = rank == threshold
                is_taken = is_valid & ((rank > threshold) | (is_tie & (ties_left > 0)))
                emit(offset, n, is_taken)
                n += jnp.where(is_taken, 1, 0)
                ties_left -= jnp.where(is_tie, 1, 0)
            return n, ties_left

        zero = self._threads.per_thread(0)
        above, equal = map(self._sum_before, self._fold(count, (zero, zero)))
        self._fold(take, (above + jnp.minimum(equal, num_ties), num_ties - equal))

    def _find_digit(
        self, threshold: Word, wanted: Word, *, shift: int, width: int
    ) -> tuple[Word, Word]:
        """Adds a digit to the threshold. `wanted` counts the results that share its digits."""
        threads, shared = self._threads, self._shared
        # The first thread has the highest bins.
        first_bin = (THREADS - 1 - threads.index()) * _THREAD_BINS
        for i in range(0, _THREAD_BINS, 4):
            threads.store(shared, first_bin + i, [threads.per_thread(0)] * 4)
        threads.syncthreads()

        def add_to_histogram(_: Word, ranks: list[Word], valid: list[jax.Array], __: Any) -> None:
            for rank, counts in zip(ranks, valid, strict=True):
                if shift + width < 32:
                    counts &= (rank ^ threshold) >> (shift + width) == 0
                digit = (rank ^ _SIGN) >> shift & ((1 << width) - 1)
                threads.atomic_add(shared, digit, jnp.where(counts, 1, 0))

        self._fold(add_to_histogram, None)
        threads.syncthreads()
        bins = self._load_words(shared, first_bin, _THREAD_BINS)
        still_wanted = wanted - self._sum_before(sum(bins[1:], bins[0]))
        for i in reversed(range(_THREAD_BINS)):
            is_found = (still_wanted > 0) & (still_wanted <= bins[i])
            found = [first_bin + i, still_wanted]
            threads.store(shared, threads.per_thread(_FOUND), found, where=is_found)
            still_wanted -= bins[i]
        threads.syncthreads()
        digit, wanted = threads.load(shared, threads.per_thread(_FOUND), 2)
        return threshold ^ (digit << shift), wanted

    def _fold(self, add_group: Callable[..., Any], initial: Any) -> Any:
        """Each thread calls add_group(first index, ranks, valid, state) along its own run."""
        num_groups = unsigned_ceil_div(self._length, GROUP)
        thread_groups = unsigned_ceil_div(num_groups, THREADS)

        def iterate(i: jax.Array, state: Any) -> Any:
            group = self._threads.index() * thread_groups + i
            first = jnp.minimum(group, num_groups - 1) * GROUP
            ranks = self._load_words(self._memory, self._start + first, GROUP)
            num_valid = self._length - group * GROUP
            return add_group(first, ranks, [num_valid > j for j in range(GROUP)], state)

        return lax.fori_loop(0, thread_groups, iterate, initial)

    def _load_words(self, memory: Ref, index: Word, count: int) -> list[Word]:
        vectors = (self._threads.load(memory, index, 4, offset=i) for i in range(0, count, 4))
        return [word for words in vectors for word in words]

    def _sum_before(self, value: Word) -> Word:
        """The sum of the values of all earlier threads: an exclusive scan."""
        threads = self._threads
        before = threads.per_thread(0)
        for bit in range(WARP_SIZE.bit_length() - 1):
            other = threads.shuffle_xor(value, 1 << bit)
            before += jnp.where(threads.lane() & (1 << bit) != 0, other, 0)
            value += other
        is_first_lane = threads.lane() == 0
        threads.store(self._shared, _WARP_TOTALS + threads.warp(), [value], where=is_first_lane)
        threads.syncthreads()
        totals = threads.load(self._shared, threads.per_thread(_WARP_TOTALS), WARPS)
        for warp, total in enumerate(totals):
            before += jnp.where(threads.warp() > warp, total, 0)
        threads.syncthreads()
        return before
