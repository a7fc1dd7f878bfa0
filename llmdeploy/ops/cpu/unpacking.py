"""Unpacks a tile once for many rows, where its format costs more to decode than to multiply."""

from __future__ import annotations

from dataclasses import dataclass, replace

from llvmlite import ir

from llmdeploy.ops.cpu import jit
from llmdeploy.ops.cpu.activations import LARGEST_WIDE, largest_magnitude
from llmdeploy.ops.cpu.code import F32, I32, Function, Operand, Value, Vectors, vector
from llmdeploy.ops.cpu.isa import InstructionSet
from llmdeploy.ops.cpu.records import Levels, Record
from pallas_kernels.formats import Format
from pallas_kernels.lanes import SPAN, TILE_ROWS, WORD_BYTES, lanes


def is_worth_unpacking(fmt: Format, isa: InstructionSet, rows: float) -> bool:
    """A grid needs gathers, and codes of 3, 5 or 6 bits come from two planes."""
    if not fmt.codes:
        return rows >= 16 and fmt.nbytes == 2 and isa.has_wide_dot
    return rows >= 16 if fmt.grid else rows >= 32 and fmt.codes.bits.bit_count() > 1


def unpacked_bytes(fmt: Format, wide: int) -> int:
    """Of a block: a word of each row for each factor, then for each 4 bytes or 2 halves."""
    return WORD_BYTES * (1 + wide // 2 if wide else _factors(fmt) + fmt.block // 4)


def _factors(fmt: Format) -> int:
    return len(fmt.numbers) * fmt.block // fmt.group


@dataclass(frozen=True)
class Unpacked:
    """A `Record` as `Unpack` has written it."""

    isa: InstructionSet
    format: Format
    start: Value  # of the rows that a vector holds

    def factors(self, kind: int) -> Vectors:
        first = self.start + kind * (self.format.block // self.format.group * WORD_BYTES)
        return Vectors(first, vector(F32, self.isa.lanes), WORD_BYTES)

    def span(self, number: Operand) -> Unpacked:
        return replace(self, start=self.start + number * (SPAN // 4 * WORD_BYTES))

    def place(self, quad: int) -> Value:
        return self.start + (_factors(self.format) + quad) * WORD_BYTES

    def quad(self, index: int, levels: Levels) -> Value:
        return self.start.f.load(self.place(index), vector(I32, self.isa.lanes))


@dataclass(frozen=True)
class Unpack(jit.Unit):
    """symbol(tile, blocks, target). With `wide`, floats become int16 in blocks of that length."""

    format: Format
    wide: int = 0

    def emit(self, module: ir.Module) -> None:
        f, fmt = Function(module, self.symbol, 3), self.format
        tile, blocks, target = f.args
        nbytes = lanes(fmt).record_bytes * (self.wide or 1)
        with f.loop(blocks) as block, f.loop(TILE_ROWS, step=self.isa.lanes) as row:
            source, own = (
                tile + block * nbytes,
                target + block * unpacked_bytes(fmt, self.wide) + 4 * row,
            )
            (self._narrow_floats if self.wide else self._decode)(source, row, own)
        f.finish()

    def _decode(self, source: Value, row: Value, target: Value) -> None:
        f, fmt, levels = source.f, self.format, Levels.of(self.format, self.isa)
        record, out = (
            Record(self.isa, fmt, source, row).with_highs(),
            Unpacked(self.isa, fmt, target),
        )
        for kind in range(len(fmt.numbers)):
            for group, factor in enumerate(record.factor_values(kind)):
                out.factors(kind)[group] = factor
        with f.loop(lanes(fmt).spans) as number:
            span, own = record.span(number), out.span(number)
            record.prefetch(number)
            for quad in range(SPAN // 4):
                f.store(own.place(quad), span.quad(quad, levels))

    def _narrow_floats(self, source: Value, row: Value, target: Value) -> None:
        f, stride = source.f, lanes(self.format).record_bytes
        records = [
            Record(self.isa, self.format, source + i * stride, row) for i in range(self.wide)
        ]
        for record in records:
            record.prefetch(0)
        values = [record.number(0) for record in records]
        top = largest_magnitude(values).view(F32)
        f.store(target, top / float(LARGEST_WIDE))
        inverse = float(LARGEST_WIDE) / top.at_least(1e-30)
        for pair in range(self.wide // 2):
            low, high = ((value * inverse).to(I32) for value in values[2 * pair : 2 * pair + 2])
            f.store(target + (1 + pair) * WORD_BYTES, low & 0xFFFF | high << 16)
