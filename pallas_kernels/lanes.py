"""The layout of the CPU and plain-XLA kernels: 32 rows side by side, one for each vector lane.

A tile is a run of records, one for each block of columns. A record holds, each for all 32 rows in
turn and in the order that kernels read them: the scale and the minimum, the words of group scales
and minimums, then the code words of each span of 32 columns.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from pallas_kernels.bit_moves import BitMoves, sign_bits
from pallas_kernels.formats import Format, Number
from pallas_kernels.planes import Packing

TILE_ROWS = 32
SPAN = 32
WORD_BYTES = 4 * TILE_ROWS  # one word of every row


@dataclass(frozen=True)
class Lanes:
    format: Format
    tile_rows: int = TILE_ROWS

    @cached_property
    def _addresses(self) -> tuple[np.ndarray, np.ndarray]:
        """The bits of the codes, and of the group scales followed by the group minimums."""
        fmt, none = self.format, np.zeros((0, 0), int)
        groups = [field.addresses for field in (fmt.group_scales, fmt.group_minimums) if field]
        return fmt.codes.addresses if fmt.codes else none, np.vstack(groups) if groups else none

    @cached_property
    def codes(self) -> Packing:
        """Of one span."""
        return _in_bytes(self._addresses[0][:SPAN])

    @cached_property
    def groups(self) -> Packing:
        return _in_bytes(self._addresses[1])

    def number_offset(self, number: Number) -> int:
        """Where in a record the 32 copies of a number start, in bytes."""
        before = self.format.numbers[: self.format.numbers.index(number)]
        return TILE_ROWS * sum(other.nbytes for other in before)

    @property
    def groups_offset(self) -> int:
        return TILE_ROWS * sum(number.nbytes for number in self.format.numbers)

    @property
    def codes_offset(self) -> int:
        return self.groups_offset + WORD_BYTES * self.groups.words

    @property
    def record_bytes(self) -> int:
        return self.codes_offset + WORD_BYTES * self.codes.words * self.format.block // SPAN

    def tile_shape(self, columns: int) -> tuple[int, ...]:
        return columns // self.format.block, self.record_bytes // 4

    @cached_property
    def _moves(self) -> BitMoves:
        codes, groups = self._addresses
        sources = [
            self.groups.arrange(groups.reshape(self.groups.bundles, 4, self.groups.bits)),
            *self.codes.arrange(codes.reshape(-1, self.codes.bundles, 4, self.codes.bits)),
        ]
        return BitMoves(np.vstack(sources), sign_bits(self.format), self.format.nbytes)

    def pack(self, raw: np.ndarray, out: np.ndarray) -> None:
        blocks = raw.reshape(len(raw), TILE_ROWS, -1, self.format.nbytes).swapaxes(1, 2)
        if self.format.codes:
            words = self._moves(blocks).view(np.int32)
            place = out[..., self.groups_offset // 4 :].reshape(*out.shape[:2], -1, TILE_ROWS)
            place[...] = np.moveaxis(words, 0, 2)
        for number in self.format.numbers:
            start, kind = self.number_offset(number), f"u{number.nbytes}"
            place = out.view(np.uint8)[..., start : start + TILE_ROWS * number.nbytes]
            source = blocks[..., number.offset : number.offset + number.nbytes]
            place.view(kind)[...] = source.view(kind)[..., 0]


def _in_bytes(addresses: np.ndarray) -> Packing:
    count, bits = addresses.shape
    return Packing(count // 4, bits, slot_bits=8)


@cache
def lanes(fmt: Format) -> Lanes:
    return Lanes(fmt)
