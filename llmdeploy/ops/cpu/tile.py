"""The inner kernel: a few rows of activations times one 32-row tile of quantized weights."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from math import prod

from llvmlite import ir

from llmdeploy.ops.cpu import jit
from llmdeploy.ops.cpu.activations import Activations
from llmdeploy.ops.cpu.code import F32, I32, LINE_BYTES, Function, Operand, Value, Variable, vector
from llmdeploy.ops.cpu.numbers import load_floats
from pallas_kernels.formats import Format, Number
from pallas_kernels.lanes import SPAN, TILE_ROWS, WORD_BYTES, lanes

Cell = tuple[int, int]  # a token, and a vector of weight rows


@dataclass(frozen=True)
class Tile(jit.Unit):
    """symbol(tile, blocks, rows, count, out, ahead) writes float32 out[count, 32].

    `rows` lists the addresses of `self.width` rows of activations, of which `count` matter.
    Weights are prefetched `ahead` bytes past those being read.
    """

    format: Format

    @property
    def width(self) -> int:
        return self.isa.accumulators // 2

    @cached_property
    def _levels(self) -> tuple[int, int, bool]:
        """The zero and the largest value of weight levels as bytes, and whether they are signed."""
        fmt = self.format
        if not fmt.codes:
            return 0, 0, False
        zero = -min(fmt.table) if fmt.table else fmt.codes.zero
        largest = zero + max(fmt.table) if fmt.table else (1 << fmt.codes.bits) - 1
        return (0, 128, True) if largest > self.isa.largest_unsigned else (zero, largest, False)

    @cached_property
    def activations(self) -> Activations:
        fmt = self.format
        return Activations(self.isa, fmt.block, fmt.group, self._levels[0], bool(fmt.minimum))

    def emit(self, module: ir.Module) -> None:
        f = Function(module, self.symbol, 6)
        count, vectors = f.args[3], TILE_ROWS // self.isa.lanes
        for tokens in sorted({1, 2, min(4, self.width), self.width}):
            with f.when(count <= tokens):
                at_once = max(2, min(vectors, self.isa.accumulators // tokens))
                with f.loop(vectors, step=at_once) as first_vector:
                    self._emit_pass(f, tokens, at_once, first_vector * self.isa.lanes)
                f.finish()
        f.finish()

    def _emit_pass(self, f: Function, tokens: int, vectors: int, first_row: Value) -> None:
        tile, blocks, rows, _, out, ahead = f.args
        layout, n = lanes(self.format), self.isa.lanes
        starts = [f.load(rows + 8 * token) for token in range(tokens)]
        sums = {c: f.variable(vector(F32, n)) for c in product(range(tokens), range(vectors))}
        with f.loop(blocks) as block:
            record = _Reader(self, tile + block * layout.record_bytes, first_row, ahead)
            inputs = [start + block * self.activations.record_bytes for start in starts]
            if self.format.codes:
                self._emit_block(f, record, inputs, sums)
            else:
                for (t, v), total in sums.items():
                    total.add(record.number(self.format.scale, v) * f.load(inputs[t], F32))
        for (t, v), total in sums.items():
            f.store(out + 4 * (first_row + (t * TILE_ROWS + v * n)), total.get())

    def _emit_block(
        self, f: Function, record: _Reader, inputs: list[Value], sums: dict[Cell, Variable]
    ) -> None:
        fmt, floats = self.format, vector(F32, self.isa.lanes)
        vectors, groups = range(len(sums) // len(inputs)), fmt.block // fmt.group
        # Every group's scale and minimum is worked out first, so that the spans can be a loop.
        shape = (groups, len(vectors), len(fmt.numbers))
        factors, size = f.stack(prod(shape) * 4 * floats.count), 4 * floats.count
        for i, (group, v, kind) in enumerate(product(*map(range, shape))):
            f.store(factors + i * size, record.factor(group, v, kind))
        partial = {cell: f.variable(floats) for cell in sums}
        span_bytes, each = WORD_BYTES * lanes(fmt).codes.words, SPAN // fmt.group
        with f.loop(fmt.block // SPAN) if fmt.block > SPAN else nullcontext(0) as span:
            codes = record.moved(span * span_bytes + lanes(fmt).codes_offset)
            for part in range(each):
                own = span * each + part
                words = [x + self.activations.sum_offset(0) + 4 * own for x in inputs]
                dots = self._dots(codes, [x + span * SPAN for x in inputs], words, part, vectors)
                for (t, v), dot in dots.items():
                    at = factors + (own * len(vectors) + v) * (shape[2] * size)
                    term = dot.to(F32) * f.load(at, floats)
                    partial[t, v].set(partial[t, v].get() + term if groups > 1 else term)
                    if fmt.minimum:
                        partial[t, v].add(f.load(at + size, floats) * f.load(words[t], F32))
        for (t, v), total in sums.items():
            total.add(partial[t, v].get() * f.load(inputs[t] + fmt.block, F32))

    def _dots(
        self, codes: _Reader, inputs: list[Value], sums: list[Value], part: int, vectors: range
    ) -> dict[Cell, Value]:
        """Integer products over one group of a span."""
        f, n, (zero, largest, signed) = inputs[0].f, self.isa.lanes, self._levels
        starts = [(f.load(word, I32) if zero else f.constant(I32, 0)).splat(n) for word in sums]
        cells = product(range(len(inputs)), vectors)
        dots = {(t, v): self.isa.dot(starts[t], largest, signed) for t, v in cells}
        quads = self.format.group // 4
        for quad in range(part * quads, (part + 1) * quads):
            weights = [self._weights(codes, quad, v) for v in vectors]
            for t, x in enumerate(inputs):
                four = f.load(x + 4 * quad, I32).splat(n)
                for v in vectors:
                    dots[t, v].add(weights[v], four)
        return {cell: dot.total() for cell, dot in dots.items()}

    def _weights(self, span: _Reader, quad: int, v: int) -> Value:
        fmt, (zero, _, signed) = self.format, self._levels
        packing = lanes(fmt).codes
        codes = packing.unpack(lambda word: span.word(WORD_BYTES * word, v), quad)
        if fmt.table:
            return self.isa.look_up([level + zero for level in fmt.table], codes)
        return codes ^ packing.in_every_slot(128) if signed else codes


class _Reader:
    """Reads part of a record of the lanes layout, prefetching a line for each that it reads."""

    def __init__(self, kernel: Tile, start: Value, first_row: Value, ahead: Value) -> None:
        self._kernel, self._start, self._first_row, self._ahead = kernel, start, first_row, ahead
        self._layout, self._lanes = lanes(kernel.format), kernel.isa.lanes
        self._prefetched: set[int] = set()
        self.word: Callable[[int, int], Value] = cache(self._word)
        self.number: Callable[[Number, int], Value] = cache(self._number)

    def moved(self, offset: Operand) -> _Reader:
        return _Reader(self._kernel, self._start + offset, self._first_row, self._ahead)

    def factor(self, group: int, v: int, kind: int) -> Value:
        """A group's effective scale (kind 0) or minimum (kind 1)."""
        fmt, first = self._layout.format, self._layout.groups_offset
        number, field = (
            self.number(fmt.numbers[kind], v),
            (fmt.group_scales, fmt.group_minimums)[kind],
        )
        if not field:
            return number
        quad, byte = divmod(kind * field.count + group, 4)
        four = self._layout.groups.unpack(
            lambda word: self.word(first + WORD_BYTES * word, v), quad
        )
        return number * ((four >> 8 * byte & 255) - field.zero).to(F32)

    def _address(self, offset: int, v: int, size: int) -> Value:
        offset += v * self._lanes * size
        address = self._start + self._first_row * size + offset
        if offset // LINE_BYTES not in self._prefetched:
            self._prefetched.add(offset // LINE_BYTES)
            address.f.prefetch(address + self._ahead)
        return address

    def _word(self, offset: int, v: int) -> Value:
        address = self._address(offset, v, 4)
        return address.f.load(address, vector(I32, self._lanes))

    def _number(self, number: Number, v: int) -> Value:
        address = self._address(self._layout.number_offset(number), v, number.nbytes)
        return load_floats(address, number.encoding, self._lanes) * float(number.sign)
