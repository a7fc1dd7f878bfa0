"""The layout of the GPU kernels: each thread loads just the weights that its `mma` operand holds.

A tile is 16 rows, and a run of records, one for each *unit* of columns. In a warp, thread
(r, q) = divmod(lane, 4) holds the pairs of columns 2q and 2q + 8 of every 16, in rows r and r + 8.
A record starts with the words of each r (numbers, then group fields, row r in the low half and
row r + 8 in the high half), and goes on with the code words of each thread for each 64 columns.
Words are stored in vectors of up to four, all threads' copies of a vector side by side.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from pallas_kernels.bit_moves import BitMoves, sign_bits
from pallas_kernels.formats import Format
from pallas_kernels.planes import Packing

TILE_ROWS = 16
STEP = 64  # columns whose codes are packed together
_PAIRS = STEP // 4  # of one thread in a step


@dataclass(frozen=True)
class Vector:
    """Owner i (a thread, or an r) finds these words at offset + i * size in the record."""

    offset: int
    size: int


@dataclass(frozen=True)
class Fragments:
    format: Format
    tile_rows: int = TILE_ROWS

    @property
    def unit(self) -> int:
        return max(STEP, self.format.block)

    @property
    def blocks(self) -> int:
        return self.unit // self.format.block

    @cached_property
    def codes(self) -> Packing:
        """Of one step. Floats are their own codes, and a float32 takes both halves of a word."""
        if self.format.codes:
            return Packing(_PAIRS, self.format.codes.bits, 16)
        return Packing(_PAIRS * self.format.nbytes // 2, 16, 16)

    @cached_property
    def numbers(self) -> Packing:
        """Each block's scale, and its minimum after it."""
        fmt = self.format
        return Packing(self.blocks * len(fmt.numbers) * bool(fmt.codes), 8 * fmt.scale.nbytes, 16)

    @cached_property
    def groups(self) -> Packing:
        """The group scales, then the group minimums."""
        fields = [
            field for field in (self.format.group_scales, self.format.group_minimums) if field
        ]
        return Packing(sum(field.count for field in fields), fields[0].bits if fields else 0, 16)

    @cached_property
    def sections(self) -> list[list[Vector]]:
        """The vectors of the words of each r, then those of each step."""
        sections: list[list[Vector]] = []
        offset, shared = 0, self.numbers.words + self.groups.words
        for words, owners in [(shared, 8)] + [(self.codes.words, 32)] * (self.unit // STEP):
            sections.append([])
            for size in [4] * (words // 4) + [size for size in (2, 1) if words & size]:
                sections[-1].append(Vector(offset, size))
                offset += size * owners
        return sections

    @property
    def record_words(self) -> int:
        last = self.sections[-1][-1]
        return last.offset + 32 * last.size

    def tile_shape(self, columns: int) -> tuple[int, ...]:
        return columns // self.unit, self.record_words

    def addresses(self, within_block: np.ndarray) -> np.ndarray:
        """A field's bits [count, bits] for all blocks of a unit, in a record's 16 GGUF rows."""
        starts = 8 * self.format.nbytes * np.arange(TILE_ROWS * self.blocks)
        return (starts[:, None, None] + within_block).reshape(TILE_ROWS, -1, within_block.shape[1])

    @cached_property
    def number_bits(self) -> np.ndarray:
        return np.stack([8 * n.offset + np.arange(8 * n.nbytes) for n in self.format.numbers])

    @cached_property
    def sources(self) -> np.ndarray:
        """[record words, 32]: the GGUF bit that each bit holds."""
        fmt, shared = self.format, [np.zeros((8, 0, 32), int)]
        fields = [field.addresses for field in (fmt.group_scales, fmt.group_minimums) if field]
        for packing, bits in ((self.numbers, [self.number_bits]), (self.groups, fields)):
            if packing.bundles:
                by_half = self.addresses(np.vstack(bits)).reshape(2, 8, packing.bundles, -1)
                shared.append(packing.arrange(by_half.transpose(1, 2, 0, 3)))
        codes = self.addresses(fmt.codes.addresses if fmt.codes else self.number_bits)
        # From [half, r, step, 8 columns, q, pair] to [step, r, q, 8 columns, half, pair].
        codes = codes.reshape(2, 8, -1, 8, 4, 2, codes.shape[-1]).transpose(2, 1, 4, 3, 0, 5, 6)
        steps = self.codes.arrange(codes.reshape(-1, 32, self.codes.bundles, 2, self.codes.bits))
        pieces = []
        for words, vectors in zip([np.concatenate(shared, 1), *steps], self.sections, strict=True):
            cuts = np.cumsum([vector.size for vector in vectors], dtype=int)[:-1]
            pieces += [piece.reshape(-1, 32) for piece in np.split(words, cuts, 1)]
        return np.vstack(pieces)

    @cached_property
    def _moves(self) -> BitMoves:
        inverted = (
            self.addresses(sign_bits(self.format)[None])
            if len(sign_bits(self.format))
            else np.zeros(0)
        )
        return BitMoves(self.sources, inverted, TILE_ROWS * self.blocks * self.format.nbytes)

    def pack(self, raw: np.ndarray, out: np.ndarray) -> None:
        records = raw.reshape(len(raw), TILE_ROWS, out.shape[1], -1).swapaxes(1, 2)
        words = self._moves(records.reshape(*out.shape[:2], -1))
        out[...] = np.moveaxis(words.view(np.int32), 0, 2)


@cache
def fragments(fmt: Format) -> Fragments:
    return Fragments(fmt)
