"""Dequantizes weights in registers, from records of the fragments layout to `mma` A fragments.

The arithmetic is in half2, so each instruction handles two weights. No code here is specific to a
weight type: all of it follows the type's row in formats.py, which gives

    weight = scale * group_scale * level + minimum * group_minimum

A thread holds 16 pairs of weights in a k-step. Pair i lies in the (i // 2)-th run of eight columns,
and in the thread's first row if i is even, or its second if i is odd.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.formats import FP4_DOUBLED, Format, minifloat_bits
from pallas_kernels.fragments import K_STEP, PAIRS_PER_K_STEP, Fragments
from pallas_kernels.matrix import decode_number
from pallas_kernels.mosaic.half2 import (
    BOTH_HALVES,
    FLOAT16_ROUNDING_BIAS,
    LOW_BYTES,
    MANTISSA_BITS,
    MINUS_ZERO,
    ONE,
    half2_constant,
    integers_to_half2,
    stored_floats_to_half2,
)
from pallas_kernels.mosaic.threads import Ref, Threads, Word, as_word

_SIGN_BIT = 15  # of a float16
_SUBNORMAL_EXPONENT = 24  # the lowest bit of a subnormal float16 is worth 2^-24
_FP4_FACTOR = 2**15
_FP4_BITS = 0x8E008E00 - (1 << 32)  # in each float16, the sign and the bits that E2M1 fills
_BYTE_SIGNS = 0x80808080 - (1 << 32)


class Int8Fragment(NamedTuple):
    """The weights' operands for one `mma_int8`, which covers 16 or 32 columns."""

    a: list[Word]
    row_factors: list[Word]


class RawEncoding(NamedTuple):
    """How to read `raw_fragments`: level = value * row_factors[row] - zero_point."""

    row_factors: Sequence[float] = (1, 1)
    zero_point: int = 0


def raw_encoding(layout: Fragments) -> RawEncoding:
    fmt = layout.format
    assert fmt.codes
    if fmt.table == FP4_DOUBLED:
        return RawEncoding([_FP4_FACTOR] * 2)
    if fmt.table or fmt.grid:
        return RawEncoding()
    row_factors = [2.0 ** (_SUBNORMAL_EXPONENT - _raw_low_bit(layout, row)) for row in range(2)]
    return RawEncoding(row_factors, fmt.codes.zero)


def _raw_low_bit(layout: Fragments, row_half: int) -> int:
    """The second row's code lies just above the first's, and saves a shift if it can stay there."""
    low_bit = row_half * layout.codes.planes[0].width
    return low_bit if low_bit + layout.codes.bits <= MANTISSA_BITS else 0


def codebook_for(fmt: Format) -> jax.Array | None:
    """The grid of an IQ1, IQ2 or IQ3 type as half2 words, which a kernel takes as an operand."""
    if not fmt.grid:
        return None
    return jnp.asarray(fmt.grid.entries.astype(np.float16).view(np.int32))


class Dequantizer:
    """Dequantizes one thread's words of one record."""

    def __init__(
        self, threads: Threads, layout: Fragments, sections: Sequence[list[Word]], codebook: Ref
    ) -> None:
        self._threads = threads
        self._layout = layout
        self._format = layout.format
        self._codebook = codebook
        self.header, *self._k_steps = sections
        # Many pairs share a group, so its factors are computed only at their first use.
        self._group_factors = cache(self._compute_group_factors)

    def float16_fragments(self, k_step: int) -> list[Word]:
        """The 16 pairs of a k-step. Each four are the A fragment of one `mma`."""
        threads, fmt = self._threads, self._format
        words = self._k_steps[k_step]
        if fmt.name == "F16":
            # This makes a copy, since a load into the operand of a running `wgmma` would stall it.
            return [threads.half2_fma(word, ONE, 0) for word in words]
        if not fmt.codes:
            return stored_floats_to_half2(threads, words, fmt.scale.encoding)
        weights = []
        for i, levels in enumerate(self._levels(k_step, bias=0)):
            octet, row_half = divmod(i, 2)
            factors = self._group_factors((k_step * K_STEP + octet * 8) // fmt.group)
            weights.append(threads.half2_scale(levels, row_half, *factors))
        return weights

    def int8_fragments(self, k_step: int) -> list[Int8Fragment]:
        """The unscaled levels of a k-step as int8, cut where the group changes or at 32 columns."""
        threads, fmt = self._threads, self._format
        # With this bias, the low byte of each float16 is its level as an int8.
        levels = self._levels(k_step, bias=FLOAT16_ROUNDING_BIAS)
        # Each 16 columns give a word for each of the two rows: the low bytes of its two pairs.
        words = [
            threads.byte_perm(levels[first + row_half], levels[first + row_half + 2], 0x6420)
            for first in range(0, PAIRS_PER_K_STEP, 4)
            for row_half in range(2)
        ]
        mma_columns = min(fmt.group, 32)
        fragments = []
        for column in range(0, K_STEP, mma_columns):
            factors = self._group_factors((k_step * K_STEP + column) // fmt.group)
            row_factors = [as_word(x) for pair in factors for x in threads.unpack_half2(pair)]
            a = words[column // 8 : (column + mma_columns) // 8]
            fragments.append(Int8Fragment(a, row_factors))
        return fragments

    def raw_fragments(self, k_step: int) -> list[Word]:
        """The 16 pairs of a k-step, unscaled and in their cheapest form. See `raw_encoding`."""
        fmt, layout = self._format, self._layout
        words = self._k_steps[k_step]
        if fmt.table == FP4_DOUBLED:
            return [pair for word in words for pair in self._raw_fp4(word)]
        if fmt.table or fmt.grid:
            return self._levels(k_step, bias=0)
        pairs = []
        for i in range(PAIRS_PER_K_STEP):
            # A bare code reads as a subnormal float16, which the tensor cores multiply exactly.
            pair: Word | int = 0
            for word, mask in layout.codes.parts(words.__getitem__, i, _raw_low_bit(layout, i % 2)):
                pair = self._threads.and_or(word, mask, pair)
            pairs.append(self._threads.per_thread(pair))
        return pairs

    def float32_factors(self, group: int) -> list[list[jax.Array]]:
        """The two rows' scales for a group, then their minimums if they exist."""
        if self._format.scale.encoding == "e8m0":
            return [self._e8m0_scales(self._block_number(0, group))]
        return [self._threads.unpack_half2(pair) for pair in self._group_factors(group)]

    def _levels(self, k_step: int, *, bias: int) -> list[Word]:
        """The 16 pairs of a k-step before any scale, plus `bias`."""
        fmt = self._format
        words = self._k_steps[k_step]
        assert fmt.codes
        if fmt.table == FP4_DOUBLED:
            factor = half2_constant(_FP4_FACTOR)
            addend = half2_constant(bias) if bias else MINUS_ZERO
            return [self._threads.half2_fma(x, factor, addend) for x in self.raw_fragments(k_step)]
        if fmt.table:
            return [pair for word in words for pair in self._table_levels(word, bias)]
        if fmt.grid:
            levels = [pair for octet in range(8) for pair in self._grid_levels(k_step, octet)]
            if bias:
                return [self._threads.half2_fma(x, ONE, half2_constant(bias)) for x in levels]
            return levels
        zero_point = fmt.codes.zero - bias
        return [self._uniform_levels(words, i, zero_point) for i in range(PAIRS_PER_K_STEP)]

    def _uniform_levels(self, words: list[Word], pair_index: int, zero_point: int) -> Word:
        """One pair of a type whose level is its code minus a zero point, such as Q4_K."""
        packing = self._layout.codes
        # A code that fits the mantissa at its place within its byte stays there, and saves a shift.
        low_bit = pair_index * packing.planes[0].width % 8
        if low_bit + packing.bits > MANTISSA_BITS:
            low_bit = 0
        bit_planes = packing.parts(words.__getitem__, pair_index, low_bit)
        return integers_to_half2(self._threads, bit_planes, zero_point=zero_point, low_bit=low_bit)

    def _raw_fp4(self, word: Word) -> list[Word]:
        """The four pairs in a word of E2M1 codes, as in MXFP4, divided by `_FP4_FACTOR`.

        A code's sign, exponent and mantissa move to their places in the high byte of a float16,
        four codes at a time.
        """
        low_nibbles = self._threads.select_bits(_BYTE_SIGNS, word << 4, word << 1)
        high_nibbles = self._threads.select_bits(_BYTE_SIGNS, word, word >> 3)
        pairs = [low_nibbles << 8, high_nibbles << 8, low_nibbles, high_nibbles]
        return [pair & _FP4_BITS for pair in pairs]

    def _table_levels(self, word: Word, bias: int) -> list[Word]:
        """The four pairs in a word of 4-bit codes that index a table of 16, as in IQ4_NL.

        The table is four constant words. `byte_perm` looks four codes up in each half of it by
        their low three bits, and a third `byte_perm` picks between the halves by their top bits.
        """
        threads = self._threads
        table = np.array(self._format.table)
        zero_point = -int(table.min())
        table_words = (table + zero_point).astype(np.uint8).view(np.int32).tolist()

        def look_up_four(low_bits: Word, half_selector: Word) -> Word:
            from_low_half = threads.byte_perm(table_words[0], table_words[1], low_bits)
            from_high_half = threads.byte_perm(table_words[2], table_words[3], low_bits)
            return threads.byte_perm(from_low_half, from_high_half, half_selector)

        even_bits = word & 0x77777777
        even_selector = threads.and_or(word >> 1, 0x44444444, 0x32103210)
        odd_bits, odd_selector = even_bits >> 16, even_selector >> 16
        even_columns = look_up_four(even_bits, even_selector)
        odd_columns = look_up_four(odd_bits, odd_selector)
        levels = []
        for i in range(4):
            # Byte i of each goes to the bottom of one half.
            both = threads.byte_perm(even_columns, odd_columns, 0x0400 + 0x0101 * i)
            bit_planes = [(both, LOW_BYTES)]
            levels.append(integers_to_half2(threads, bit_planes, zero_point=zero_point - bias))
        return levels

    def _grid_levels(self, k_step: int, octet: int) -> list[Word]:
        """The thread's pair in each of its two rows, for eight columns of a type with a codebook.

        An entry of the codebook gives four or eight neighbouring levels. The codes are their signs.
        """
        threads, layout = self._threads, self._layout
        words = self._k_steps[k_step]
        lane_in_quad = threads.lane_in_quad()
        low_words = words[layout.codes.words :]
        high_words = self.header[layout.block_scales.words + layout.group_scales.words :]

        def indices_of_both_rows(entry: int) -> Word:
            low_bytes = layout.grid_low_bytes.unpack(low_words.__getitem__, entry)
            if not high_words:
                return low_bytes
            entry_in_record = k_step * layout.grid_low_bytes.bundles + entry
            high_bits = layout.grid_high_bits.unpack(high_words.__getitem__, entry_in_record)
            return low_bytes | (high_bits << 8)

        pairs_per_entry = self._format.grid_entry_size // 2
        if pairs_per_entry == 4:
            indices = indices_of_both_rows(octet)
        else:
            indices = jnp.where(
                lane_in_quad < 2,
                indices_of_both_rows(2 * octet),
                indices_of_both_rows(2 * octet + 1),
            )
        levels = []
        for row_half, entry in enumerate((indices & 0xFFFF, indices >> 16)):
            index = entry * pairs_per_entry + (lane_in_quad & (pairs_per_entry - 1))
            (pair,) = threads.load(self._codebook, index, constant=True)
            pair_index = 2 * octet + row_half
            for signs, mask in layout.codes.parts(words.__getitem__, pair_index, _SIGN_BIT):
                pair ^= signs & mask
            levels.append(pair)
        return levels

    def _compute_group_factors(self, group: int) -> list[Word]:
        """A half2 of the two rows' scales for a group, then one of their minimums if they exist."""
        threads, fmt = self._threads, self._format
        factors = []
        for kind, number in enumerate(fmt.numbers):  # kind 0 is the scale, and 1 the minimum
            factor = self._block_number(kind, group) if number.nbytes else threads.per_thread(ONE)
            if number.encoding == "e8m0":
                factor = threads.pack_half2(*self._e8m0_scales(factor))
            if fmt.group_fields:
                factor = threads.half2_fma(self._group_field(kind, group), factor, MINUS_ZERO)
            factors.append(factor)
        return factors

    def _block_number(self, kind: int, group: int) -> Word:
        """The stored bits of the scale or the minimum of a group's block, a row in each half."""
        fmt = self._format
        block = group * fmt.group // fmt.block
        index = block * len(fmt.numbers) + kind
        return self._layout.block_scales.unpack(self.header.__getitem__, index)

    def _e8m0_scales(self, bits: Word) -> list[jax.Array]:
        return [decode_number(self._format.scale, row_bits) for row_bits in (bits, bits >> 16)]

    def _group_field(self, kind: int, group: int) -> Word:
        """The two rows' group scales (kind 0) or group minimums (kind 1), as a half2.

        The constant factor of the block's scale is applied here, where it cannot underflow.
        """
        threads, packing = self._threads, self._layout.group_scales
        field = self._format.group_fields[kind]
        constant = self._format.numbers[kind].factor
        words = self.header[self._layout.block_scales.words :]
        index = kind * field.count + group
        if field.minifloat:
            over_256 = minifloat_bits(packing.unpack(words.__getitem__, index), BOTH_HALVES)
            return threads.half2_fma(over_256, half2_constant(256 * constant), MINUS_ZERO)
        bit_planes = packing.parts(words.__getitem__, index)
        if field.step * constant == 1:
            return integers_to_half2(threads, bit_planes, zero_point=field.zero)
        return threads.half2_fma(
            integers_to_half2(threads, bit_planes, zero_point=0),
            half2_constant(field.step * constant),
            half2_constant(-field.zero * constant),
        )
