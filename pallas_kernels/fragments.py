"""The layout of the GPU kernels: each thread loads just the weights that its `mma` operand holds.

A tile is 16 rows, and a run of records, one for each *unit* of columns. In a warp, thread
(r, q) = divmod(lane, 4) holds the pairs of columns 2q and 2q + 8 of every 16, in rows r and r + 8.
A record starts with the words of each r (numbers, then group fields, row r in the low half and
row r + 8 in the high half), and goes on with the code words of each thread for each 64 columns.
With a grid, each r has its indices' high bits at the start, and their low bytes with each step.
Words are stored in vectors of up to four, all threads' copies of a vector side by side.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain

import numpy as np

from pallas_kernels.bit_moves import BitMoves, extended, sign_bits
from pallas_kernels.format_limits import require_support
from pallas_kernels.formats import Format
from pallas_kernels.planes import UNUSED, Packing

TILE_ROWS = 16
STEP = 64  # columns whose codes are packed together
_PAIRS = STEP // 4  # of one thread in a step


@dataclass(frozen=True)
class Vector:
    """Owner i (a thread, or an r) finds these words at offset + i * size in the record."""

    offset: int
    size: int
    per_thread: bool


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
        fields = self.format.group_fields
        return Packing(sum(field.count for field in fields), fields[0].bits if fields else 0, 16)

    @cached_property
    def highs(self) -> Packing:
        runs, bits = self.format.grid.indices.shape if self.format.grid else (0, 8)
        return Packing(runs, bits - 8, 16)

    @cached_property
    def lows(self) -> Packing:
        """Of one step."""
        return Packing(self.highs.bundles * STEP // self.unit, 8, 16)

    @cached_property
    def sections(self) -> list[list[Vector]]:
        """The vectors of the record's start, then those of each step."""
        sections: list[list[Vector]] = []
        offset, start = 0, [(self.numbers.words + self.groups.words + self.highs.words, False)]
        step = [(self.codes.words, True), (self.lows.words, False)]
        for runs in [start] + [step] * (self.unit // STEP):
            sections.append([])
            for words, per_thread in runs:
                for size in [4] * (words // 4) + [size for size in (2, 1) if words & size]:
                    sections[-1].append(Vector(offset, size, per_thread))
                    offset += size * (32 if per_thread else 8)
        return sections

    @property
    def record_words(self) -> int:
        last = self.sections[-1][-1]
        return last.offset + last.size * (32 if last.per_thread else 8)

    def tile_shape(self, columns: int) -> tuple[int, ...]:
        """Columns are padded to whole units."""
        return -(-columns // self.unit), self.record_words

    def addresses(self, within_block: np.ndarray) -> np.ndarray:
        """A field's bits [count, bits] for all blocks of a unit, in a record's 16 GGUF rows."""
        starts = 8 * self.format.extended_bytes * np.arange(TILE_ROWS * self.blocks)
        moved = np.where(within_block == UNUSED, UNUSED, starts[:, None, None] + within_block)
        return moved.reshape(TILE_ROWS, self.blocks * len(within_block), within_block.shape[1])

    @cached_property
    def number_bits(self) -> np.ndarray:
        return np.stack([8 * n.offset + np.arange(8 * n.nbytes) for n in self.format.numbers])

    @cached_property
    def sources(self) -> np.ndarray:
        """[record words, 32]: the GGUF bit that each bit holds."""
        fmt, steps, none = self.format, self.unit // STEP, np.zeros((0, 0), int)
        indices = fmt.grid.indices if fmt.grid else none

        def by_row(packing: Packing, bits: np.ndarray, parts: int = 1) -> np.ndarray:
            """[part, r, word, 32]."""
            if not packing.words:
                return np.zeros((parts, 8, 0, 32), int)
            halves = self.addresses(bits).reshape(2, 8, parts, packing.bundles, packing.bits)
            return packing.arrange(halves.transpose(2, 1, 3, 0, 4))

        groups = np.vstack([field.addresses for field in fmt.group_fields] or [none])
        start = (
            (self.numbers, self.number_bits),
            (self.groups, groups),
            (self.highs, indices[:, 8:]),
        )
        codes = self.addresses(fmt.codes.addresses if fmt.codes else self.number_bits)
        # From [half, r, step, 8 columns, q, pair] to [step, r, q, 8 columns, half, pair].
        codes = codes.reshape(2, 8, steps, 8, 4, 2, codes.shape[-1]).transpose(2, 1, 4, 3, 0, 5, 6)
        codes = self.codes.arrange(codes.reshape(steps, 32, self.codes.bundles, 2, self.codes.bits))
        runs = [np.concatenate([by_row(*part)[0] for part in start], 1)]
        runs += chain(*zip(codes, by_row(self.lows, indices[:, :8], steps), strict=True))
        vectors, pieces = chain(*self.sections), []
        for words in runs:
            while words.shape[1]:
                piece, words = np.split(words, [next(vectors).size], 1)
                pieces.append(piece.reshape(-1, 32))
        return np.vstack(pieces)

    @cached_property
    def _moves(self) -> BitMoves:
        inverted = self.addresses(sign_bits(self.format)[None].astype(int))
        return BitMoves(self.sources, inverted, self.blocks * self.format.extended_bytes, TILE_ROWS)

    def pack(self, raw: np.ndarray, out: np.ndarray) -> None:
        units, nbytes = out.shape[1], self.format.nbytes
        if missing := units * self.blocks * nbytes - raw.shape[-1]:
            raw = np.pad(raw, ((0, 0), (0, 0), (0, missing)))
        blocks = extended(self.format, raw.reshape(len(raw), TILE_ROWS, units, -1, nbytes))
        self._moves.repack(blocks.reshape(len(raw), TILE_ROWS, -1), out)


@cache
def fragments(fmt: Format) -> Fragments:
    require_support(fmt, "pallas")
    return Fragments(fmt)
