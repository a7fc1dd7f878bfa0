"""The arithmetic of `matvec` for one token: it scales each group's sum instead of each weight.

That takes less than half the instructions of dequantizing, which matters on a GPU whose memory is
as fast as Hopper's.

One token leaves the eight-wide side of an `mma` free, so the B operand holds eight *slices* of the
token side by side. A slice is the 16 or 32 columns that share a scale, and eight are a *span*.
Multiplying the unscaled weights of slice i puts their dot product in column i of the result, which
lane i // 2 of each quad holds. So a thread decodes only two of a span's eight scales.
"""

from collections.abc import Iterator, Sequence
from itertools import islice, product
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.formats import Format
from pallas_kernels.fragments import K_STEP
from pallas_kernels.mosaic.activations import SharedActivations
from pallas_kernels.mosaic.dequantize import Dequantizer, raw_encoding
from pallas_kernels.mosaic.half2 import ONE
from pallas_kernels.mosaic.threads import Threads, Word
from pallas_kernels.mosaic.weight_loader import KStep, WeightLoader

_SLICES = 8  # in a span
_QUAD_LANES = 4
_MMA_COLUMNS = 16


def supports_group_sums(fmt: Format) -> bool:
    """A thread's two slices must be two whole groups, or lie within one."""
    return fmt.codes is not None and (fmt.group in (16, 32) or fmt.group % 64 == 0)


def span_columns(fmt: Format) -> int:
    return _SLICES * _slice_columns(fmt)


def add_span(
    totals: list[jax.Array],
    loader: WeightLoader,
    k_steps: Iterator[KStep],
    x: SharedActivations,
    *,
    word: Word,
) -> None:
    """Takes one span from `k_steps`, and adds its product to the totals of the thread's two rows.

    The span's activations start at `word`. A row's product is the sum of its quad's totals.
    """
    threads, fmt = loader.threads, loader.layout.format
    slice_columns = _slice_columns(fmt)
    b = x.slice_fragments(word=word, slice_words=slice_columns // 2)
    lane_in_quad = threads.lane_in_quad()

    def multiply_slice(a: Sequence[Word]) -> list[jax.Array]:
        acc = [threads.per_thread(0, jnp.float32)] * 4
        for k in range(slice_columns // _MMA_COLUMNS):
            acc = threads.mma(acc, a[4 * k : 4 * k + 4], b[2 * k : 2 * k + 2])
        return acc

    span: list[KStep] = []
    sums: list[Any] = [None] * 4  # like an `mma` result: [row, the thread's slice]
    for k_step in islice(k_steps, span_columns(fmt) // K_STEP):
        a = k_step.raw_fragments()
        for column in range(0, K_STEP, slice_columns):
            acc = multiply_slice(a[column // 4 :])
            owner, own_slice = divmod((len(span) * K_STEP + column) // slice_columns, 2)
            for i in (own_slice, own_slice + 2):
                sums[i] = jnp.where(lane_in_quad == owner, acc[i], sums[i]) if owner else acc[i]
        span.append(k_step)

    encoding = raw_encoding(loader.layout)
    if encoding.zero_point or fmt.minimum:
        x_sums = multiply_slice([threads.per_thread(ONE)] * (slice_columns // 4))
    own_scales = _dequantizer_of_own_slices(loader, span)
    for own_slice in range(2):
        scales, *minimums = own_scales.float32_factors(own_slice * slice_columns // fmt.group)
        for row in range(2):
            level_sum = sums[2 * row + own_slice] * encoding.row_factors[row]
            if encoding.zero_point:
                level_sum -= encoding.zero_point * x_sums[own_slice]
            totals[row] += scales[row] * level_sum
            if minimums:
                totals[row] += minimums[0][row] * x_sums[own_slice]


def _slice_columns(fmt: Format) -> int:
    return min(fmt.group, 32)


def _dequantizer_of_own_slices(loader: WeightLoader, span: Sequence[KStep]) -> Dequantizer:
    """Makes a header whose first groups are, in each thread, those of the thread's two slices."""
    threads, layout = loader.threads, loader.layout
    fmt, packing = layout.format, layout.group_scales
    headers = []
    first_groups = []
    for lane in range(_QUAD_LANES):
        index, column = divmod(2 * lane * _slice_columns(fmt), K_STEP)
        headers.append(span[index].dequantizer.header)
        first_groups.append((span[index].index_in_record * K_STEP + column) // fmt.group)

    header = [_by_lane(threads, words) for words in zip(*headers, strict=True)]
    for plane, kind in product(packing.planes, range(len(fmt.group_fields))):
        word_in_fields, _ = packing.locate(plane, kind * fmt.group_fields[0].count)
        word = layout.block_scales.words + word_in_fields
        moves = [divmod(group * plane.width, packing.slot_bits) for group in first_groups]
        words = [own[word + later] for own, (later, _) in zip(headers, moves, strict=True)]
        header[word] = _by_lane(threads, words) >> _by_lane(threads, [bits for _, bits in moves])
    return loader.dequantizer([header])


def _by_lane(threads: Threads, values: Sequence[Any]) -> Word:
    """Gives lane q of each quad values[q]."""
    result = threads.per_thread(values[0])
    for lane in range(1, _QUAD_LANES):
        if values[lane] is not values[lane - 1]:
            result = jnp.where(threads.lane_in_quad() >= lane, values[lane], result)
    return result
