"""Rounds a row of activations to int8, in the form that one kind of weight block multiplies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from llvmlite import ir

from llmdeploy.ops.cpu import jit
from llmdeploy.ops.cpu.code import F32, I8, I16, I32, Function, Value, vector

LARGEST_WIDE = 8191  # so that 32 products fit an int32


def largest_magnitude(floats: Sequence[Value]) -> Value:
    """As integers, so that a NaN wins and reaches the logits."""
    return reduce(Value.at_least, (x.view(I32) & 0x7FFFFFFF for x in floats))


@dataclass(frozen=True)
class Activations(jit.Unit):
    """symbol(source, target, columns) writes a record for each block.

    A record holds the int8 values, their float32 scale, and a word for each group: the sum of its
    values as a float if the weights have minimums, else that sum times minus the weights' zero.
    For float weights (`block` 1) the row is only copied.
    """

    block: int
    group: int
    zero: int
    minimums: bool
    wide: bool = False  # int16 values instead

    def sum_offset(self, group: int) -> int:
        return self.block * (1 + self.wide) + 4 + 4 * group

    @property
    def record_bytes(self) -> int:
        return (
            4 if self.block == 1 else self.sum_offset(0 if self.wide else self.block // self.group)
        )

    def row_bytes(self, columns: int) -> int:
        """An odd number of cache lines, so that rows spread over the cache's sets."""
        return (-(-columns // self.block * self.record_bytes // 64) | 1) * 64

    def emit(self, module: ir.Module) -> None:
        f = Function(module, self.symbol, 3)
        source, target, columns = f.args
        if self.block == 1:
            f.call("memcpy", target, source, columns * 4)
        else:
            with f.loop(columns // self.block) as i:
                self._emit_block(f, source + i * (4 * self.block), target + i * self.record_bytes)
        f.finish()

    def _emit_block(self, f: Function, source: Value, record: Value) -> None:
        lanes = self.isa.lanes
        floats = [f.load(source + 4 * i, vector(F32, lanes)) for i in range(0, self.block, lanes)]
        top, size = largest_magnitude(floats).fold(Value.at_least).view(F32), 1 + self.wide
        largest = float(LARGEST_WIDE if self.wide else 127)
        f.store(record + size * self.block, top / largest)
        inverse = largest / top.at_least(1e-30)
        rounded = [(x * inverse).to(I32) for x in floats]
        for i, values in enumerate(rounded):
            f.store(record + size * i * lanes, values.to(I16 if self.wide else I8))
        if self.zero or self.minimums:
            each = self.group // lanes
            for group in range(self.block // self.group):
                total = reduce(Value.__add__, rounded[group * each : (group + 1) * each]).sum()
                word = total.to(F32) if self.minimums else total * -self.zero
                f.store(record + self.sum_offset(group), word)
