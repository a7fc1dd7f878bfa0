"""All that differs between processors: vector width, the int8 dot product and table look-up."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache, reduce
from itertools import product

import llvmlite.binding as llvm
from llvmlite.ir import IntType

from llmdeploy.ops.cpu.code import I8, I16, I32, I64, VOID, Function, Value, vector

Cell = tuple[int, int]  # a token, and a vector of weight rows
Quads = Iterable[Sequence[Value]]  # for each four columns, the vectors of weights


class Dot:
    """Sums products of weight bytes and signed activation bytes, four at a time in each lane."""

    def __init__(self, start: Value, largest: int, signed: bool) -> None:
        self.sum, self.largest, self.signed = start, largest, signed

    def add(self, weights: Value, activations: Value) -> None:
        w, x = weights.view(I16), activations.view(I16)
        low, high = ((w << 8) >> 8) * (x << 8).signed_shift(8), (w >> 8) * x.signed_shift(8)
        for pair in (low.view(I32), high.view(I32)):
            self.sum = self.sum + (pair << 16).signed_shift(16) + pair.signed_shift(16)

    def total(self) -> Value:
        return self.sum


class VnniDot(Dot):
    def add(self, weights: Value, activations: Value) -> None:
        operands = (self.sum, weights.view(I8), activations.view(I8))
        self.sum = weights.f.call("llvm.x86.avx512.vpdpbusd.512", *operands, returns=self.sum.type)


class Avx2Dot(Dot):
    """Stays in 16-bit lanes for as many steps as cannot overflow."""

    pending: tuple[Value, ...] = ()

    def add(self, weights: Value, activations: Value) -> None:
        f, w, x = weights.f, weights.view(I8), activations.view(I8)
        if self.signed:
            w, x = (f.call("llvm.x86.avx2.psign.b", v, w, returns=w.type) for v in (w, x))
        self.pending += (f.call("llvm.x86.avx2.pmadd.ub.sw", w, x, returns=vector(I16, 16)),)
        if (len(self.pending) + 1) * 2 * 127 * self.largest > 32767:
            self.total()

    def total(self) -> Value:
        if self.pending:
            pairs, f = reduce(Value.__add__, self.pending), self.sum.f
            ones = f.constant(pairs.type, 1)
            self.sum += f.call("llvm.x86.avx2.pmadd.wd", pairs, ones, returns=self.sum.type)
            self.pending = ()
        return self.sum


class InstructionSet:
    """The portable version: plain vector code, which LLVM lowers for whatever this machine is."""

    name = "portable"
    lanes = 8
    accumulators = 4  # vectors of sums that a kernel keeps in registers
    largest_unsigned = 255  # larger weight levels are given to `dot` as signed bytes
    has_wide_dot = False  # at twice the rate of its floats
    dot: type[Dot] = Dot

    def __repr__(self) -> str:
        return self.name

    def target(self) -> tuple[str, str]:
        return _host()

    def look_up(self, table: list[int], indices: Value) -> Value:
        """table[index] for every byte, from a table of 16."""
        f, indices = indices.f, indices.view(I8)
        choices = [f.constant(indices.type, entry) for entry in table]
        for bit in range(4):
            odd = (indices & 1 << bit).differs(0)
            choices = [odd.choose(b, a) for a, b in zip(choices[::2], choices[1::2], strict=True)]
        return choices[0].view(I32)

    def gather(self, table: Value, indices: Value) -> Value:
        """int32 table[index] for each lane."""
        f, result = table.f, indices.ir
        for lane in range(self.lanes):
            entry = f.load(table + 4 * indices.lane(lane).to(I64), I32)
            result = f.builder.insert_element(result, entry.ir, I32(lane))
        return Value(f, result)

    def dots(
        self,
        weights: Quads,
        inputs: Sequence[Value],
        starts: Sequence[Value],
        largest: int,
        signed: bool,
    ) -> dict[Cell, Value]:
        """Each token's `start` plus the products of its bytes at `input` with each vector."""
        dots: dict[Cell, Dot] = {}
        for quad, vectors in enumerate(weights):
            for t, x in enumerate(inputs):
                four = self.four(x, quad)
                for v, own in enumerate(vectors):
                    dots.setdefault(
                        (t, v), self.dot(starts[t].splat(self.lanes), largest, signed)
                    ).add(own, four)
        return {cell: dot.total() for cell, dot in dots.items()}

    def four(self, x: Value, quad: int) -> Value:
        """Four bytes, in every lane."""
        return x.f.load(x + 4 * quad, I32).splat(self.lanes)

    def wide_dot(self, total: Value, weights: Value, activations: Value) -> Value:
        """Adds products of int16 pairs. Only for a set with `has_wide_dot`."""
        raise NotImplementedError

    def pause(self, f: Function) -> None:
        """Tells the processor that a loop only waits."""


class Avx2(InstructionSet):
    name = "avx2"
    accumulators = 8
    largest_unsigned = 127
    dot: type[Dot] = Avx2Dot
    shuffle = "llvm.x86.avx2.pshuf.b"

    def target(self) -> tuple[str, str]:
        return "x86-64-v3", ""

    def look_up(self, table: list[int], indices: Value) -> Value:
        f, indices = indices.f, indices.view(I8)
        entries = f.constant(indices.type, table * (self.lanes // 4))
        return f.call(self.shuffle, entries, indices, returns=indices.type).view(I32)

    def pause(self, f: Function) -> None:
        f.call("llvm.x86.sse2.pause", returns=VOID)


class Avx512Vnni(Avx2):
    name = "avx512-vnni"
    lanes = 16
    accumulators = 12
    largest_unsigned = 255
    has_wide_dot = True
    dot = VnniDot
    shuffle = "llvm.x86.avx512.pshuf.b.512"

    def target(self) -> tuple[str, str]:
        return _host()

    def gather(self, table: Value, indices: Value) -> Value:
        f, every = table.f, table.f.constant(vector(IntType(1), self.lanes), 1)
        operands = f.constant(indices.type, 0), Value(f, f.pointer(table)), indices, every
        name = "llvm.x86.avx512.mask.gather.dpi.512"
        return f.call(name, *operands, f.constant(I32, 4), returns=indices.type)

    def wide_dot(self, total: Value, weights: Value, activations: Value) -> Value:
        operands = total, weights.view(I16), activations.view(I16)
        return total.f.call("llvm.x86.avx512.vpdpwssd.512", *operands, returns=total.type)


class NeonDot(Dot):
    def add(self, weights: Value, activations: Value) -> None:
        operands = self.sum, weights.view(I8), activations.view(I8)
        self.sum = weights.f.call(
            "llvm.aarch64.neon.sdot.v4i32.v16i8", *operands, returns=self.sum.type
        )


class Neon(InstructionSet):
    name = "neon-dot"
    lanes = 4
    accumulators = 8
    largest_unsigned = 127
    dot = NeonDot

    def look_up(self, table: list[int], indices: Value) -> Value:
        f, indices = indices.f, indices.view(I8)
        entries = f.constant(indices.type, table)
        return f.call("llvm.aarch64.neon.tbl1.v16i8", entries, indices, returns=indices.type).view(
            I32
        )

    def four(self, x: Value, quad: int) -> Value:
        """One load serves four quads, since the instruction can pick a lane."""
        return x.f.load(x + quad // 4 * 16, vector(I32, 4)).shuffle([quad % 4] * 4)

    def pause(self, f: Function) -> None:
        f.call("llvm.aarch64.hint", f.constant(I32, 1), returns=VOID)


class NeonI8mm(Neon):
    """One instruction multiplies two tokens by two rows over eight columns."""

    name = "neon-i8mm"

    def dots(
        self,
        weights: Quads,
        inputs: Sequence[Value],
        starts: Sequence[Value],
        largest: int,
        signed: bool,
    ) -> dict[Cell, Value]:
        if len(inputs) == 1:
            return super().dots(weights, inputs, starts, largest, signed)
        f, quads, sums = inputs[0].f, list(weights), {}
        for t, v, half in product(range(0, len(inputs), 2), range(len(quads[0])), range(2)):
            total = starts[t].splat(2).shuffle(range(4), starts[t + 1].splat(2))
            for quad in range(0, len(quads), 2):
                first, second = (f.load(x + 4 * quad, vector(I32, 2)) for x in inputs[t : t + 2])
                rows = quads[quad][v].shuffle(
                    [2 * half + i for i in (0, 4, 1, 5)], quads[quad + 1][v]
                )
                operands = total, first.shuffle(range(4), second).view(I8), rows.view(I8)
                total = f.call("llvm.aarch64.neon.smmla.v4i32.v16i8", *operands, returns=total.type)
            sums[t, v, half] = total
        return {
            (t + odd, v): low.shuffle([2 * odd + i for i in (0, 1, 4, 5)], sums[t, v, 1])
            for ((t, v, half), low), odd in product(sums.items(), range(2))
            if not half
        }


@cache
def _host() -> tuple[str, str]:
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


INSTRUCTION_SETS = {
    isa.name: isa for isa in (Avx512Vnni(), Avx2(), NeonI8mm(), Neon(), InstructionSet())
}
