"""Turns records of the fragments layout into `mma` operands, two weights to an instruction."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from pallas_kernels.fragments import STEP, Fragments
from pallas_kernels.matrix import decode_number
from pallas_kernels.mosaic.threads import Ref, Threads, Word, as_float

_PAIR_OF_1024 = 0x64006400  # its last mantissa bit is worth 1, so OR adds a small integer to it
_LOW_TWICE, _HIGH_TWICE = 0x1010, 0x3232


def constant_pair(value: float) -> int:
    return int(np.full(2, value, np.float16).view(np.int32)[0])


ONE, MINUS_ZERO = constant_pair(1), constant_pair(-0.0)


def small_integers(t: Threads, unsigned: Word, zero: int) -> Word:
    """The pair of a word's two unsigned halves, each below 1024, minus `zero`."""
    return t.pair_fma(unsigned | _PAIR_OF_1024, ONE, constant_pair(-1024 - zero))


def float_pairs(t: Threads, words: Sequence[Word], encoding: str) -> list[Word]:
    if encoding == "float16":
        return list(words)
    if encoding == "bfloat16":
        return [t.pair(as_float(word << 16), as_float(word & -0x10000)) for word in words]
    return [t.pair(as_float(a), as_float(b)) for a, b in zip(words[::2], words[1::2], strict=True)]


def load_record(t: Threads, layout: Fragments, words: Ref, record: Word) -> list[Word]:
    lane, start, loaded = t.index() & 31, record * layout.record_words, []
    for vector in layout.vectors:
        owner = lane if vector.per_thread else lane >> 2
        loaded += t.load(words, start + owner * vector.size, vector.size, offset=vector.offset)
    return loaded


class Record:
    """One thread's words of a record."""

    def __init__(self, t: Threads, layout: Fragments, words: Sequence[Word]) -> None:
        self._t, self._layout, self._format, self._words = t, layout, layout.format, words
        self._factors, self._looked_up = cache(self._group_factors), cache(self._look_up)

    def operands(self, step: int) -> list[Word]:
        """The 16 pairs of 64 columns: four `mma` operands."""
        t, layout, fmt = self._t, self._layout, self._format
        first = layout.numbers.words + layout.groups.words + step * layout.codes.words
        if not fmt.codes:
            return float_pairs(t, self._words[first:], fmt.scale.encoding)
        pairs = []
        for bundle in range(layout.codes.bundles):
            if fmt.table:
                levels = self._looked_up(first + bundle // 4)[bundle % 4]
            else:
                codes = layout.codes.unpack(lambda word: self._words[first + word], bundle)
                levels = small_integers(t, codes, fmt.codes.zero)
            columns, half = divmod(bundle, 2)
            scale, minimum = self._factors((step * STEP + 8 * columns) // fmt.group)[half]
            pairs.append(t.pair_fma(levels, scale, minimum))
        return pairs

    def _look_up(self, index: int) -> list[Word]:
        """The levels of a word's four pairs of 4-bit codes."""
        t, table, word = self._t, np.array(self._format.table), self._words[index]
        zero = -int(table.min())
        quarters = (table + zero).astype(np.uint8).view(np.int32).tolist()
        within, which = word & 0x77777777, word >> 1 & 0x44444444 | 0x32103210
        firsts, seconds = (
            t.permute(t.permute(*quarters[:2], w), t.permute(*quarters[2:], w), selector)
            for w, selector in ((within, which), (within >> 16, which >> 16))
        )
        both = (t.permute(firsts, seconds, 0x0400 + 0x0101 * i) & 0x00FF00FF for i in range(4))
        return [small_integers(t, levels, zero) for levels in both]

    def _group_factors(self, group: int) -> list[tuple[Word, Word | int]]:
        """The scale and the minimum, each twice in a pair, for row r and for row r + 8."""
        t, layout, fmt = self._t, self._layout, self._format
        factors = []
        for kind, number in enumerate(fmt.numbers):
            bundle = group * fmt.group // fmt.block * len(fmt.numbers) + kind
            factor = layout.numbers.unpack(self._words.__getitem__, bundle)
            if number.encoding != "float16":
                factor = t.pair(decode_number(number, factor), decode_number(number, factor >> 16))
            elif number.sign < 0:
                factor = factor ^ MINUS_ZERO
            if field := (fmt.group_scales, fmt.group_minimums)[kind]:
                words = self._words[layout.numbers.words :]
                values = layout.groups.unpack(words.__getitem__, kind * field.count + group)
                factor = t.pair_fma(small_integers(t, values, field.zero), factor, MINUS_ZERO)
            factors.append(factor)
        rows = [[t.permute(x, 0, half) for x in factors] for half in (_LOW_TWICE, _HIGH_TWICE)]
        return [(row[0], row[1] if fmt.minimum else MINUS_ZERO) for row in rows]
