"""Decodes records of the lanes layout into vectors."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from llmdeploy.ops.cpu.code import F16, F32, I16, I32, LINE_BYTES, Operand, Value, Vectors, vector
from llmdeploy.ops.cpu.isa import InstructionSet
from llmdeploy.ops.cpu.numbers import load_floats
from pallas_kernels.formats import Format, Grid, minifloat_bits
from pallas_kernels.lanes import WORD_BYTES, lanes

PREFETCH_BYTES = 4096


@dataclass(frozen=True)
class Levels:
    """How a format's levels are given to the int8 dot product: as level + zero, in a byte."""

    zero: int
    largest: int
    signed: bool
    table: list[int] | None  # of the bytes, by 4-bit code

    @classmethod
    def of(cls, fmt: Format, isa: InstructionSet) -> Levels:
        table = _nibbles(fmt.grid)[0] if fmt.grid else fmt.table
        codes = range(1 << fmt.codes.bits if fmt.codes else 1)
        levels = table or [code - (fmt.codes.zero if fmt.codes else 0) for code in codes]
        signed = max(levels) - min(levels) > isa.largest_unsigned
        zero = -min(levels)
        if signed:  # shifted only as far as an int8 requires
            zero = min(max(0, -128 - min(levels)), 127 - max(levels))
        largest = 128 if signed else max(levels) + zero
        if not table:
            return cls(zero, largest, signed, None)
        entries = [level + zero for level in table]
        return cls(zero, largest, signed, entries + [0] * (16 - len(entries)))


@cache
def _nibbles(grid: Grid) -> tuple[tuple[int, ...], list[int]]:
    """A table of levels whose top index bit negates, and each entry as a word of such indices."""
    levels, codes = np.unique(grid.entries, return_inverse=True)
    quads = codes.reshape(len(grid.entries), -1, 4) << 8 * np.arange(4)
    words = (quads.sum(2) << 4 * np.arange(quads.shape[1])).sum(1)
    padded = np.pad(levels, (0, 8 - len(levels)))
    return tuple(np.append(padded, -padded).tolist()), words.tolist()


@dataclass(frozen=True)
class Record:
    """The rows of one record, or one span of it, that a vector holds."""

    isa: InstructionSet
    format: Format
    start: Value
    first_row: Value
    ahead: Operand = PREFETCH_BYTES
    _highs: Vectors | None = None  # of the whole record's grid indices
    _first_high: Operand = 0
    _loaded: dict[int, Value] = field(default_factory=dict)
    _gathered: dict[int, Value] = field(default_factory=dict)

    def with_highs(self) -> Record:
        packing = lanes(self.format).packing("highs")[0]
        highs = [self.bundle("highs", i) for i in range(packing.bundles if packing.bits else 0)]
        return replace(self, _highs=Vectors.spilled(highs)) if highs else self

    def span(self, number: Operand) -> Record:
        layout = lanes(self.format)
        start, high = (
            self.start + number * layout.span_bytes,
            number * (layout.packing("highs")[0].bundles // layout.spans),
        )
        return replace(self, start=start, _first_high=high, _loaded={}, _gathered={})

    def prefetch(self, span: Operand) -> None:
        """A span's share of a later record, in order, which the memory system likes best."""
        layout = lanes(self.format)
        share = layout.record_bytes // max(1, layout.spans)
        for line in range(0, share, LINE_BYTES):
            self.start.f.prefetch(self.start + self.ahead + span * share + line)

    def number(self, kind: int) -> Value:
        number = self.format.numbers[kind]
        offset = lanes(self.format).number_offset(number)
        address = self._address(offset, number.nbytes)
        return load_floats(address, number.encoding, self.isa.lanes) * number.factor

    def factors(self, kind: int) -> Vectors:
        return Vectors.spilled(self.factor_values(kind))

    def factor_values(self, kind: int) -> list[Value]:
        """Each group's effective scale (kind 0) or minimum (kind 1)."""
        number = self.number(kind)
        if kind >= len(self.format.group_fields):
            return [number] * (self.format.block // self.format.group)
        spec, values = self.format.group_fields[kind], []
        for i in range(kind * spec.count, (kind + 1) * spec.count):
            value = self.bundle("groups", i // 4) >> 8 * (i % 4) & 255
            if spec.minifloat:
                values.append(minifloat_bits(value).to(I16).view(F16).to(F32) * 256.0)
            else:
                values.append((value * spec.step - spec.zero).to(F32))
        return [number * value for value in values]

    def bundle(self, name: str, index: int) -> Value:
        packing, offset = lanes(self.format).packing(name)
        return packing.unpack(lambda word: self._word(offset + WORD_BYTES * word), index)

    def quad(self, index: int, levels: Levels) -> Value:
        """Four neighbouring weights of each row of a span."""
        codes = self._grid_codes(index) if self.format.grid else self.bundle("codes", index)
        if levels.table:
            return self.isa.look_up(levels.table, codes)
        return codes ^ -0x7F7F7F80 if levels.signed else codes  # the top bit of each byte

    def _grid_codes(self, quad: int) -> Value:
        fmt = self.format
        assert fmt.grid and fmt.codes
        run, half = divmod(quad, fmt.run // 4)
        if run not in self._gathered:
            index = self.bundle("lows", run // 4) >> 8 * (run % 4) & 255
            if self._highs:
                index |= (self._highs[self._first_high + run // 4] >> 8 * (run % 4) & 255) << 8
            table = index.f.table(fmt.name, _nibbles(fmt.grid)[1])
            self._gathered[run] = self.isa.gather(table, index)
        codes = self._gathered[run] >> 4 * half & 0x07070707
        return codes | self.bundle("codes", quad) << 3 if fmt.codes.bits else codes

    def _word(self, offset: int) -> Value:
        if offset not in self._loaded:
            address = self._address(offset, 4)
            self._loaded[offset] = address.f.load(address, vector(I32, self.isa.lanes))
        return self._loaded[offset]

    def _address(self, offset: int, size: int) -> Value:
        return self.start + self.first_row * size + offset
