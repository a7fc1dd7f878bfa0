"""The layout of the CPU and plain-XLA kernels: 32 rows side by side, one for each vector lane.

A tile is a run of records, one for each block of columns. A record holds, each for all 32 rows in
turn and in the order that kernels read them: the scale and the minimum; the words of group fields
and of grid indices' high bits; then for each span of 32 columns its codes and indices' low bytes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import takewhile

import numpy as np

from pallas_kernels.bit_moves import BitMoves, extended, sign_bits
from pallas_kernels.format_limits import require_support
from pallas_kernels.formats import Format, Number
from pallas_kernels.planes import UNUSED, Packing

TILE_ROWS = 32
SPAN = 32
WORD_BYTES = 4 * TILE_ROWS  # one word of every row


@dataclass(frozen=True)
class Lanes:
    format: Format
    tile_rows: int = TILE_ROWS

    @cached_property
    def _addresses(self) -> dict[str, np.ndarray]:
        fmt, none = self.format, np.zeros((0, 0), int)
        indices = fmt.grid.indices if fmt.grid else none
        return {
            "groups": np.vstack([field.addresses for field in fmt.group_fields] or [none]),
            "highs": indices[:, 8:],
            "codes": fmt.codes.addresses if fmt.codes else none,
            "lows": indices[:, :8],
        }

    @cached_property
    def _packings(self) -> dict[str, Packing]:
        parts = {
            name: max(1, self.spans) if name in ("codes", "lows") else 1 for name in self._addresses
        }
        return {
            n: Packing(len(a) // 4 // parts[n], a.shape[1], 8) for n, a in self._addresses.items()
        }

    @property
    def spans(self) -> int:
        return self.format.block // SPAN

    def packing(self, name: str) -> tuple[Packing, int]:
        """Of `groups`, `highs`, or the first span's `codes` or `lows`, with its byte offset."""
        before = takewhile(lambda other: other != name, self._packings)
        numbers = TILE_ROWS * sum(number.nbytes for number in self.format.numbers)
        words = sum(self._packings[other].words for other in before)
        return self._packings[name], numbers + WORD_BYTES * words

    @property
    def span_bytes(self) -> int:
        return WORD_BYTES * (self._packings["codes"].words + self._packings["lows"].words)

    def number_offset(self, number: Number) -> int:
        """Where in a record the 32 copies of a number start, in bytes."""
        before = self.format.numbers[: self.format.numbers.index(number)]
        return TILE_ROWS * sum(other.nbytes for other in before)

    @property
    def record_bytes(self) -> int:
        return self.packing("codes")[1] + self.spans * self.span_bytes

    def tile_shape(self, columns: int) -> tuple[int, ...]:
        return columns // self.format.block, self.record_bytes // 4

    @cached_property
    def _row_sources(self) -> list[np.ndarray]:
        """The bits of a block that make each of its numbers and words, in a record's order."""

        def arranged(name: str, parts: int) -> np.ndarray:
            packing = self._packings[name]
            return packing.arrange(
                self._addresses[name].reshape(parts, packing.bundles, 4, packing.bits)
            )

        numbers = [8 * n.offset + np.arange(8 * n.nbytes) for n in self.format.numbers]
        if not self.format.codes:
            return numbers
        spans = np.concatenate([arranged(name, self.spans) for name in ("codes", "lows")], 1)
        return [*numbers, *np.vstack([*arranged("groups", 1), *arranged("highs", 1), *spans])]

    def pack(self, raw: np.ndarray, out: np.ndarray) -> None:
        fmt = self.format
        blocks = extended(fmt, raw.reshape(len(raw), TILE_ROWS, -1, fmt.nbytes))
        # A float is a block of its own, too short to be read alone.
        together = 1 if fmt.codes else math.gcd(blocks.shape[2], 64 // fmt.nbytes)
        _moves(self, together).repack(blocks.reshape(len(raw), TILE_ROWS, -1), out)


@cache
def _moves(layout: Lanes, blocks: int) -> BitMoves:
    """Repacks so many neighbouring blocks of a tile's rows."""
    block_bytes = layout.format.extended_bytes
    starts = 8 * block_bytes * np.arange(TILE_ROWS * blocks).reshape(TILE_ROWS, blocks).T

    def in_every_row(bits: np.ndarray) -> np.ndarray:
        return np.where(bits == UNUSED, UNUSED, starts[..., None] + bits).reshape(blocks, -1)

    sources = np.hstack([in_every_row(bits) for bits in layout._row_sources]).reshape(-1, 32)
    inverted = in_every_row(sign_bits(layout.format))
    return BitMoves(sources, inverted, blocks * block_bytes, rows=TILE_ROWS)


@cache
def lanes(fmt: Format) -> Lanes:
    require_support(fmt, "xla")
    return Lanes(fmt)
