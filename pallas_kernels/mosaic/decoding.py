"""Turns records of the fragments layout into `mma` operands, two weights to an instruction."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np

from pallas_kernels.formats import FP4_DOUBLED
from pallas_kernels.fragments import STEP, Fragments
from pallas_kernels.matrix import decode_number
from pallas_kernels.mosaic.threads import Ref, Threads, Word, as_float
from pallas_kernels.planes import shifted

_MANTISSA_BITS = 10
_LOW_TWICE, _HIGH_TWICE = 0x1010, 0x3232


def constant_pair(value: float) -> int:
    return int(np.full(2, value, np.float16).view(np.int32)[0])


ONE, MINUS_ZERO = constant_pair(1), constant_pair(-0.0)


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
    owner, start = t.index() & 31 if section else t.index() >> 2 & 7, record * layout.record_words
    vectors = layout.sections[section]
    return [
        w for v in vectors for w in t.load(words, start + owner * v.size, v.size, offset=v.offset)
    ]


class Record:
    """One thread's words of a record, by section."""

    def __init__(self, t: Threads, layout: Fragments, sections: Sequence[list[Word]]) -> None:
        self._t, self._layout, self._format = t, layout, layout.format
        self._shared, *self._steps = sections
        self._factors = cache(self._group_factors)

    def operands(self, step: int) -> list[Word]:
        """The 16 pairs of 64 columns: four `mma` operands."""
        t, fmt, words, packing = self._t, self._format, self._steps[step], self._layout.codes
        if fmt.name == "F16":  # copied, since a load into a running wgmma's operand stalls it
            return [t.pair_fma(word, ONE, 0) for word in words]
        if not fmt.codes:
            return float_pairs(t, words, fmt.scale.encoding)
        if fmt.table:
            levels = [pair for word in words for pair in self._look_up(word)]
        else:
            levels = []
            for bundle in range(packing.bundles):
                # A value that can stay where it is within its byte saves a shift.
                lift = bundle * packing.planes[0].width % 8
                lift *= lift + packing.bits <= _MANTISSA_BITS
                parts = packing.parts(words.__getitem__, bundle, lift)
                levels.append(small_integers(t, parts, fmt.codes.zero, lift))
        return [
            t.pair_fma(pair, *self._factors((step * STEP + i // 2 * 8) // fmt.group)[i % 2])
            for i, pair in enumerate(levels)
        ]

    def _look_up(self, word: Word) -> list[Word]:
        """The levels of a word's four pairs of 4-bit codes."""
        t, table = self._t, np.array(self._format.table)
        if self._format.table == FP4_DOUBLED:  # the codes are tiny floats: move their bits
            tiny = (
                t.mask_or(shifted(word, 9 - at), 0x0E000E00, shifted(word, 12 - at) & MINUS_ZERO)
                for at in range(0, 16, 4)
            )
            return [t.pair_fma(pair, constant_pair(2**15), MINUS_ZERO) for pair in tiny]
        zero = -int(table.min())
        a, b, c, d = (table + zero).astype(np.uint8).view(np.int32).tolist()
        within, which = word & 0x77777777, t.mask_or(word >> 1, 0x44444444, 0x32103210)
        firsts, seconds = (
            t.permute(t.permute(a, b, w), t.permute(c, d, w), selector)
            for w, selector in ((within, which), (within >> 16, which >> 16))
        )
        both = (t.permute(firsts, seconds, 0x0400 + 0x0101 * i) for i in range(4))
        return [small_integers(t, [(levels, 0x00FF00FF)], zero) for levels in both]

    def _group_factors(self, group: int) -> list[tuple[Word, Word | int]]:
        """The scale and the minimum, each twice in a pair, for row r and for row r + 8."""
        t, layout, fmt = self._t, self._layout, self._format
        factors = []
        for kind, number in enumerate(fmt.numbers):
            bundle = group * fmt.group // fmt.block * len(fmt.numbers) + kind
            factor = layout.numbers.unpack(self._shared.__getitem__, bundle)
            if number.encoding != "float16":
                factor = t.pair(decode_number(number, factor), decode_number(number, factor >> 16))
            elif number.sign < 0:
                factor = factor ^ MINUS_ZERO
            if field := (fmt.group_scales, fmt.group_minimums)[kind]:
                words = self._shared[layout.numbers.words :]
                values = layout.groups.parts(words.__getitem__, kind * field.count + group)
                factor = t.pair_fma(small_integers(t, values, field.zero), factor, MINUS_ZERO)
            factors.append(factor)
        rows = [[t.permute(x, 0, half) for x in factors] for half in (_LOW_TWICE, _HIGH_TWICE)]
        return [(row[0], row[1] if fmt.minimum else MINUS_ZERO) for row in rows]
