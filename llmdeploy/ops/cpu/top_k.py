"""Finds the k largest of many scores without sorting them.

The scores are held as *ranks*: int32 values that are ordered as the floats are. The k-th largest is
found a bit at a time, each with one pass of vector comparisons.
"""

from collections.abc import Callable

from llmdeploy.ops.cpu.codegen import I32, I32_BYTES, I64, Value, vector
from pallas_kernels.heads import PAGE_SIZE

LOWEST_RANK = -(1 << 31)


def to_ranks(scores: Value) -> Value:
    """Negative floats descend as their bits ascend, so all their bits but the sign are flipped."""
    bits = scores.view(I32)
    return bits ^ (bits.shift_right_signed(31) >> 1)


def for_each_of_top_k(
    ranks: Value, length: Value, k: int, visit: Callable[[Value, Value], None]
) -> None:
    """Calls visit(n, index) for the k largest ranks, by ascending index. Ties go to the earlier.

    `ranks` holds `length` values, at least k, and then `LOWEST_RANK` up to a whole page.
    """
    fn = ranks.fn
    # Fewer than k ranks are above the threshold plus the bits that are still open. Once exactly k
    # reach it, the open bits no longer matter.
    threshold = fn.variable(I64, LOWEST_RANK)
    num_reaching = fn.variable(I64)
    num_reaching.set(length)
    num_above = fn.variable(I64)
    bit = fn.variable(I64, 1 << 31)
    with fn.loop_while(lambda: (bit.get() > 0) & (num_reaching.get() > k)):
        candidate = threshold.get() + bit.get()
        count = _count_reaching(ranks, length, candidate.to(I32))
        with fn.when(count >= k):
            threshold.set(candidate)
            num_reaching.set(count)
        with fn.when(count < k):
            num_above.set(count)
        bit.set(bit.get() >> 1)

    num_ties = fn.variable(I64)  # that may still be taken
    num_ties.set(k - num_above.get())
    num_taken = fn.variable(I64)
    with fn.loop(length) as index:
        rank = fn.load_int32(ranks, index)
        with fn.when(rank >= threshold.get()):
            is_tie = rank.equals(threshold.get())
            with fn.when((rank > threshold.get()) | (num_ties.get() > 0)):
                visit(num_taken.get(), index)
                num_taken.add(1)
                num_ties.set(num_ties.get() - is_tie.to(I64, unsigned=True))


def _count_reaching(ranks: Value, length: Value, floor: Value) -> Value:
    fn = ranks.fn
    integers = vector(I32, PAGE_SIZE)
    counts = fn.variable(integers)
    with fn.loop(length, step=PAGE_SIZE) as first:
        counts.add((fn.load(ranks + first * I32_BYTES, integers) >= floor).to(I32, unsigned=True))
    return counts.get().sum().to(I64)
