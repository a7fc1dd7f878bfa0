"""The weight layout of the CPU and plain-XLA kernels: 32 rows interleaved, one in each lane.

It is like ggml's repacked types, such as Q4_0x8. One vector load fetches the same word of many
rows, so a dot product needs no sum across lanes.

A *tile* is 32 rows of the matrix. It is stored as *records*, one for each block of columns, so a
record holds 32 GGUF blocks. A *span* is 32 columns of a record. In the order in which kernels read
them, and each for all 32 rows in turn, a record holds:

    the scale, and the minimum if there is one
    "groups"     the words of group scales and group minimums
    "highs"      the words of the grid indices' bits above the eighth
    for each span:
        "codes"  the words of its codes
        "lows"   the words of its grid indices' low bytes

The quoted *sections* are packed as `planes.py` describes, with a value in each byte of a word.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal

import numpy as np

from pallas_kernels.bit_moves import BitMoves, sign_bits, with_derived_word
from pallas_kernels.format_limits import require_support
from pallas_kernels.formats import Format, Number
from pallas_kernels.planes import UNUSED, Packing

TILE_ROWS = 32
SPAN = 32  # columns
WORD_BYTES = 4 * TILE_ROWS  # the size of one 32-bit word of every row

Section = Literal["groups", "highs", "codes", "lows"]
_SECTIONS: tuple[Section, ...] = ("groups", "highs", "codes", "lows")
SPAN_SECTIONS: tuple[Section, ...] = ("codes", "lows")  # the others come once in a record
_VALUES_PER_BUNDLE = 4
_REPACKED_FLOAT_BYTES = 64  # as much of a row as `BitMoves` reads at a time


@dataclass(frozen=True)
class Lanes:
    """The lanes layout of one weight type."""

    format: Format
    tile_rows: int = TILE_ROWS

    @property
    def spans(self) -> int:
        """The number of spans in a record. A float type has none."""
        return self.format.block // SPAN

    @property
    def span_bytes(self) -> int:
        return WORD_BYTES * sum(self.packing(section).words for section in SPAN_SECTIONS)

    @property
    def record_bytes(self) -> int:
        return self.section_offset("codes") + self.spans * self.span_bytes

    def packing(self, section: Section) -> Packing:
        """How one row's values of a section are packed. For "codes" and "lows", in one span."""
        return self._packings[section]

    def section_offset(self, section: Section) -> int:
        """Where a section starts in a record, in bytes. For "codes" and "lows", in span 0."""
        number_bytes = TILE_ROWS * sum(number.nbytes for number in self.format.numbers)
        earlier = _SECTIONS[: _SECTIONS.index(section)]
        return number_bytes + WORD_BYTES * sum(self.packing(other).words for other in earlier)

    def number_offset(self, number: Number) -> int:
        """Where the 32 rows' scales, or their minimums, start in a record, in bytes."""
        earlier = self.format.numbers[: self.format.numbers.index(number)]
        return TILE_ROWS * sum(other.nbytes for other in earlier)

    def tile_shape(self, columns: int) -> tuple[int, ...]:
        return columns // self.format.block, self.record_bytes // 4

    def pack(self, raw: np.ndarray, out: np.ndarray) -> None:
        fmt = self.format
        blocks = with_derived_word(fmt, raw.reshape(len(raw), TILE_ROWS, -1, fmt.nbytes))
        if fmt.codes:
            blocks_at_once = 1
        else:  # a float is a block of its own, which is too short to be read alone
            blocks_at_once = math.gcd(blocks.shape[2], _REPACKED_FLOAT_BYTES // fmt.nbytes)
        _repacker(self, blocks_at_once).repack(blocks.reshape(len(raw), TILE_ROWS, -1), out)

    @cached_property
    def _addresses(self) -> dict[Section, np.ndarray]:
        """Where a GGUF block keeps the values of each section, as [values, bits]."""
        fmt = self.format
        empty = np.zeros((0, 0), int)
        indices = fmt.grid.indices if fmt.grid else empty
        return {
            "groups": np.vstack([field.addresses for field in fmt.group_fields] or [empty]),
            "highs": indices[:, 8:],
            "codes": fmt.codes.addresses if fmt.codes else empty,
            "lows": indices[:, :8],
        }

    def _repeats(self, section: Section) -> int:
        """How often a section occurs in a record."""
        return max(1, self.spans) if section in SPAN_SECTIONS else 1

    @cached_property
    def _packings(self) -> dict[Section, Packing]:
        packings = {}
        for section, addresses in self._addresses.items():
            values, bits = addresses.shape
            bundles = values // _VALUES_PER_BUNDLE // self._repeats(section)
            packings[section] = Packing(bundles=bundles, bits=bits, slot_bits=8)
        return packings

    @cached_property
    def _row_sources(self) -> list[np.ndarray]:
        """For each number and word of a row, in a record's order, its bits in the GGUF block."""

        def words(section: Section) -> np.ndarray:
            packing = self.packing(section)
            shape = (self._repeats(section), packing.bundles, _VALUES_PER_BUNDLE, packing.bits)
            return packing.arrange(self._addresses[section].reshape(shape))

        numbers = [
            8 * number.offset + np.arange(8 * number.nbytes) for number in self.format.numbers
        ]
        if not self.format.codes:
            return numbers
        spans = np.concatenate([words(section) for section in SPAN_SECTIONS], 1)
        return [*numbers, *np.vstack([*words("groups"), *words("highs"), *spans])]


@cache
def _repacker(layout: Lanes, blocks: int) -> BitMoves:
    """Moves the bits of so many neighbouring blocks of a tile's rows into as many records."""
    block_bytes = layout.format.extended_bytes
    block_starts = 8 * block_bytes * np.arange(TILE_ROWS * blocks).reshape(TILE_ROWS, blocks).T

    def in_every_row(bits: np.ndarray) -> np.ndarray:
        return np.where(bits == UNUSED, UNUSED, block_starts[..., None] + bits).reshape(blocks, -1)

    sources = np.hstack([in_every_row(bits) for bits in layout._row_sources]).reshape(-1, 32)
    inverted = in_every_row(sign_bits(layout.format))
    return BitMoves(sources, inverted, record_bytes=blocks * block_bytes, rows=TILE_ROWS)


@cache
def lanes(fmt: Format) -> Lanes:
    """Returns a format's lanes layout, or raises ValueError if the format does not fit it."""
    require_support(fmt, "xla")
    return Lanes(fmt)
