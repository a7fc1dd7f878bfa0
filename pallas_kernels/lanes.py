"""The layout of the CPU and plain-XLA kernels: 32 rows side by side, one for each vector lane.

A tile is a run of records, one for each block of columns. A record holds, each for all 32 rows in
turn and in the order that kernels read them: the scale and the minimum; the words of group fields
and of grid indices' high bits; then for each span of 32 columns its codes and indices' low bytes.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property
from itertools import takewhile

import numpy as np

from pallas_kernels.bit_moves import BitMoves, extended, sign_bits
from pallas_kernels.format_limits import require_support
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
    def _moves(self) -> BitMoves:
        def arranged(name: str, parts: int) -> np.ndarray:
            packing = self._packings[name]
            return packing.arrange(
                self._addresses[name].reshape(parts, packing.bundles, 4, packing.bits)
            )

        spans = np.concatenate([arranged(name, self.spans) for name in ("codes", "lows")], 1)
        sources = np.vstack([*arranged("groups", 1), *arranged("highs", 1), *spans])
        return BitMoves(sources, sign_bits(self.format), self.format.extended_bytes)

    def pack(self, raw: np.ndarray, out: np.ndarray) -> None:
        blocks = raw.reshape(len(raw), TILE_ROWS, -1, self.format.nbytes).swapaxes(1, 2)
        blocks = extended(self.format, blocks)
        if self.format.codes:
            place = out[..., self.packing("groups")[1] // 4 :].reshape(
                *out.shape[:2], -1, TILE_ROWS
            )
            place[...] = np.moveaxis(self._moves(blocks).view(np.int32), 0, 2)
        for number in self.format.numbers:
            if number.nbytes:
                start, kind = self.number_offset(number), f"u{number.nbytes}"
                place = out.view(np.uint8)[..., start : start + TILE_ROWS * number.nbytes]
                source = blocks[..., number.offset : number.offset + number.nbytes]
                place.view(kind)[...] = source.view(kind)[..., 0]


@cache
def lanes(fmt: Format) -> Lanes:
    require_support(fmt, "xla")
    return Lanes(fmt)
