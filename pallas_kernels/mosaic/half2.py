"""Conversions to half2, two float16 values in a word, for weights, activations and the KV cache."""

from collections.abc import Iterable, Sequence

import jax
import numpy as np

from pallas_kernels.mosaic.threads import Threads, Word, as_float

MANTISSA_BITS = 10  # of a float16
BOTH_HALVES = 0x00010001  # multiplying by this copies a 16-bit value into both halves of a word
LOW_BYTES = 0x00FF00FF  # masks the low byte of each half

# Adding one of these to a small float leaves its nearest integer in the low bits of the mantissa.
FLOAT32_ROUNDING_BIAS = 1.5 * 2**23
FLOAT16_ROUNDING_BIAS = 1536


def half2_constant(value: float) -> int:
    """The word that holds `value` in both halves."""
    return int(np.full(2, value, np.float16).view(np.int32)[0])


ONE = half2_constant(1)
# As the addend of an fma, this gives a plain product, even a negative zero. It also masks signs.
MINUS_ZERO = half2_constant(-0.0)


def integers_to_half2(
    threads: Threads, bit_planes: Iterable[tuple[Word, int]], *, zero_point: int, low_bit: int = 0
) -> Word:
    """Converts two small unsigned integers minus `zero_point`, without a conversion instruction.

    Their bits come as (word, mask) pairs, and start at `low_bit` of each half. As in Marlin, they
    are ORed into the mantissa of the power of two in which that bit is worth 1, and that power is
    then subtracted.
    """
    power_of_two = 1 << (MANTISSA_BITS - low_bit)
    pair: Word | int = half2_constant(power_of_two)
    for word, mask in bit_planes:
        pair = threads.and_or(word, mask, pair)
    return threads.half2_fma(pair, ONE, half2_constant(-power_of_two - zero_point))


def floats_to_half2(threads: Threads, values: Sequence[jax.Array]) -> list[Word]:
    """Rounds float32 values, and packs each two neighbours."""
    neighbours = zip(values[::2], values[1::2], strict=True)
    return [threads.pack_half2(low, high) for low, high in neighbours]


def stored_floats_to_half2(threads: Threads, words: Sequence[Word], dtype: str) -> list[Word]:
    """Converts words that were loaded from an array of float16, bfloat16 or float32."""
    if dtype == "float16":
        return list(words)
    if dtype == "bfloat16":
        return [
            threads.pack_half2(as_float(word << 16), as_float(word & ~0xFFFF)) for word in words
        ]
    neighbours = zip(words[::2], words[1::2], strict=True)
    return [threads.pack_half2(as_float(low), as_float(high)) for low, high in neighbours]
