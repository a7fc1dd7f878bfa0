"""Turns records of the fragments layout into `mma` operands, two weights to an instruction."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from functools import cache, reduce

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.formats import FP4_DOUBLED, Field, Format, minifloat_bits
from pallas_kernels.fragments import STEP, Fragments
from pallas_kernels.matrix import decode_number
from pallas_kernels.mosaic.threads import Ref, Threads, Word, as_float, as_word
from pallas_kernels.planes import shifted

_MANTISSA_BITS = 10


def constant_pair(value: float) -> int:
    return int(np.full(2, value, np.float16).view(np.int32)[0])


ONE, MINUS_ZERO = constant_pair(1), constant_pair(-0.0)
# Adding one of these to a small number leaves its nearest integer in the low bits.
ROUNDER, _FLOAT16_ROUNDER = 1.5 * 2**23, 1536


def small_integers(t: Threads, parts: Iterable[tuple[Word, int]], zero: int, lift: int = 0) -> Word:
    """The pair of two unsigned values minus `zero`. Their bits come as (word, mask) parts.

    They are ORed into the mantissa of the power of two in which bit `lift` is worth 1.
    """
    base = 1 << _MANTISSA_BITS - lift
    pair: Word | int = constant_pair(base)
    for word, mask in parts:
        pair = t.mask_or(word, mask, pair)
    return t.pair_fma(pair, ONE, constant_pair(-base - zero))


def float_pairs(t: Threads, words: Sequence[Word], encoding: str) -> list[Word]:
    if encoding == "float16":
        return list(words)
    if encoding == "bfloat16":
        return [t.pair(as_float(word << 16), as_float(word & -0x10000)) for word in words]
    return [t.pair(as_float(a), as_float(b)) for a, b in zip(words[::2], words[1::2], strict=True)]


def load_section(
    t: Threads, layout: Fragments, words: Ref, record: Word, section: int
) -> list[Word]:
    loaded = []
    for vector in layout.sections[section]:
        owner = t.index() & 31 if vector.per_thread else t.index() >> 2 & 7
        place = record * layout.record_words + owner * vector.size
        loaded += t.load(words, place, vector.size, offset=vector.offset, constant=True)
    return loaded


def grid_pairs(fmt: Format) -> jax.Array | None:
    """The table that `Record` looks a grid's levels up in."""
    return jnp.asarray(fmt.grid.entries.astype(np.float16).view(np.int32)) if fmt.grid else None


class Record:
    """One thread's words of a record, by section."""

    def __init__(
        self, t: Threads, layout: Fragments, sections: Sequence[list[Word]], grid: Ref
    ) -> None:
        self._t, self._layout, self._format, self._grid = t, layout, layout.format, grid
        self._shared, *self._steps = sections
        self._factors = cache(self._group_factors)

    def operands(self, step: int) -> list[Word]:
        """The 16 pairs of 64 columns: four `mma` operands."""
        t, fmt, words = self._t, self._format, self._steps[step]
        if fmt.name == "F16":  # copied, since a load into a running wgmma's operand stalls it
            return [t.pair_fma(word, ONE, 0) for word in words]
        if not fmt.codes:
            return float_pairs(t, words, fmt.scale.encoding)
        return [
            t.scale_pair(pair, i % 2, *self._factors((step * STEP + i // 2 * 8) // fmt.group))
            for i, pair in enumerate(self._levels(step, 0))
        ]

    def int8_groups(self, step: int) -> list[tuple[list[Word], list[Word]]]:
        """For each 16 or 32 of 64 columns, the left operand and the row factors of `mma_int8`."""
        t, fmt, levels = self._t, self._format, self._levels(step, _FLOAT16_ROUNDER)
        # For each 16 columns, the low bytes of row r's two pairs, and those of row r + 8.
        words = [t.permute(levels[i], levels[i + 2], 0x6420) for i in range(16) if i % 4 < 2]
        size, groups = min(fmt.group, 32), []
        for column in range(0, STEP, size):
            both_rows = self._factors((step * STEP + column) // fmt.group)
            factors = [as_word(value) for pair in both_rows for value in t.unpair(pair)]
            groups.append((words[column // 8 : (column + size) // 8], factors))
        return groups

    def _levels(self, step: int, offset: int) -> list[Word]:
        """The 16 pairs before any scale, plus `offset`."""
        fmt, words = self._format, self._steps[step]
        assert fmt.codes
        if fmt.table:
            return [pair for word in words for pair in self._look_up(word, offset)]
        if not fmt.grid:
            return [self._linear(words, bundle, fmt.codes.zero - offset) for bundle in range(16)]
        levels = [pair for eight in range(8) for pair in self._from_grid(step, eight)]
        if offset:
            return [self._t.pair_fma(pair, ONE, constant_pair(offset)) for pair in levels]
        return levels

    def _linear(self, words: list[Word], bundle: int, zero: int) -> Word:
        packing = self._layout.codes
        # A value that can stay in place within its byte saves a shift.
        lift = bundle * packing.planes[0].width % 8
        lift *= lift + packing.bits <= _MANTISSA_BITS
        return small_integers(self._t, packing.parts(words.__getitem__, bundle, lift), zero, lift)

    def _from_grid(self, step: int, eight: int) -> list[Word]:
        """This thread's pairs of eight columns, in rows r and r + 8."""
        t, layout, words, q = self._t, self._layout, self._steps[step], self._t.index() & 3
        highs = self._shared[layout.numbers.words + layout.groups.words :]

        def both_rows(run: int) -> Word:
            index = layout.lows.unpack(words[layout.codes.words :].__getitem__, run)
            own = step * layout.lows.bundles + run
            return index | layout.highs.unpack(highs.__getitem__, own) << 8 if highs else index

        pairs = self._format.run // 2  # in an entry
        if pairs == 4:
            indices = both_rows(eight)
        else:
            indices = jnp.where(q < 2, both_rows(2 * eight), both_rows(2 * eight + 1))
        levels = []
        for half, index in enumerate((indices & 0xFFFF, indices >> 16)):
            (level,) = t.load(self._grid, index * pairs + (q & pairs - 1), constant=True)
            signs = layout.codes.parts(words.__getitem__, 2 * eight + half, lift=15)
            levels.append(reduce(operator.xor, (word & mask for word, mask in signs), level))
        return levels

    def _look_up(self, word: Word, offset: int) -> list[Word]:
        """The levels of a word's four pairs of 4-bit codes, plus `offset`."""
        t, table = self._t, np.array(self._format.table)
        if self._format.table == FP4_DOUBLED:  # the codes are tiny floats: move their bits
            tiny = (
                t.mask_or(shifted(word, 9 - at), 0x0E000E00, shifted(word, 12 - at) & MINUS_ZERO)
                for at in range(0, 16, 4)
            )
            added = constant_pair(offset) if offset else MINUS_ZERO
            return [t.pair_fma(pair, constant_pair(2**15), added) for pair in tiny]
        zero = -int(table.min())
        a, b, c, d = (table + zero).astype(np.uint8).view(np.int32).tolist()
        within, which = word & 0x77777777, t.mask_or(word >> 1, 0x44444444, 0x32103210)
        firsts, seconds = (
            t.permute(t.permute(a, b, w), t.permute(c, d, w), selector)
            for w, selector in ((within, which), (within >> 16, which >> 16))
        )
        both = (t.permute(firsts, seconds, 0x0400 + 0x0101 * i) for i in range(4))
        return [small_integers(t, [(levels, 0x00FF00FF)], zero - offset) for levels in both]

    def _group_factors(self, group: int) -> list[Word]:
        """The scales of rows r and r + 8 as a pair, then their minimums if the format has any."""
        t, layout, fmt = self._t, self._layout, self._format
        factors = []
        for kind, number in enumerate(fmt.numbers):
            bundle = group * fmt.group // fmt.block * len(fmt.numbers) + kind
            factor, constant = self._t.each(ONE), number.factor
            if number.nbytes:
                factor = layout.numbers.unpack(self._shared.__getitem__, bundle)
            if number.encoding == "e8m0":
                factor = t.pair(decode_number(number, factor), decode_number(number, factor >> 16))
            if fmt.group_fields:  # the constant goes with these, where it cannot underflow
                values = self._group_values(fmt.group_fields[kind], kind, group, constant)
                factor = t.pair_fma(values, factor, MINUS_ZERO)
            factors.append(factor)
        return factors

    def _group_values(self, field: Field, kind: int, group: int, constant: float) -> Word:
        t, words = self._t, self._shared[self._layout.numbers.words :]
        packing, bundle = self._layout.groups, kind * field.count + group
        if field.minifloat:
            bits = minifloat_bits(packing.unpack(words.__getitem__, bundle), 0x10001)
            return t.pair_fma(bits, constant_pair(256 * constant), MINUS_ZERO)
        parts = packing.parts(words.__getitem__, bundle)
        if field.step * constant == 1:
            return small_integers(t, parts, field.zero)
        terms = constant_pair(field.step * constant), constant_pair(-field.zero * constant)
        return t.pair_fma(small_integers(t, parts, 0), *terms)
