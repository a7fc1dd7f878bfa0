"""The inner kernel: a few rows of activations times one 32-row tile of quantized weights."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from llvmlite import ir

from llmdeploy.ops.cpu import jit
from llmdeploy.ops.cpu.activations import Activations
from llmdeploy.ops.cpu.code import F32, I32, Function, Operand, Value, Variable, vector
from llmdeploy.ops.cpu.records import Levels, Record
from pallas_kernels.formats import Format
from pallas_kernels.lanes import SPAN, TILE_ROWS, lanes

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
    def _levels(self) -> Levels:
        return Levels.of(self.format, self.isa)

    @cached_property
    def activations(self) -> Activations:
        fmt = self.format
        return Activations(self.isa, fmt.block, fmt.group, self._levels.zero, bool(fmt.minimum))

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
            at = tile + block * layout.record_bytes
            records = [
                Record(self.isa, self.format, at, first_row, v, ahead) for v in range(vectors)
            ]
            inputs = [start + block * self.activations.record_bytes for start in starts]
            if self.format.codes:
                self._emit_block(f, records, inputs, sums)
            else:
                weights = [record.number(0) for record in records]
                for (t, v), total in sums.items():
                    total.add(weights[v] * f.load(inputs[t], F32))
        for (t, v), total in sums.items():
            f.store(out + 4 * (first_row + (t * TILE_ROWS + v * n)), total.get())

    def _emit_block(
        self, f: Function, records: list[Record], inputs: list[Value], sums: dict[Cell, Variable]
    ) -> None:
        fmt, layout = self.format, lanes(self.format)
        # What a block's spans share is worked out first, so that the spans can be a loop.
        factors = [[_Spilled(r.factors(kind)) for kind in range(len(fmt.numbers))] for r in records]
        packing = layout.packing("highs")[0]
        bundles = range(packing.bundles if packing.bits else 0)
        highs = [_Spilled([record.bundle("highs", i) for i in bundles]) for record in records]
        partial = {cell: f.variable(vector(F32, self.isa.lanes)) for cell in sums}
        each, highs_each = SPAN // fmt.group, len(bundles) // layout.spans
        with f.loop(layout.spans) if layout.spans > 1 else nullcontext(0) as span:
            spans = [record.span(span) for record in records]
            own_highs = [[h[span * highs_each + i] for i in range(highs_each)] for h in highs]
            for part in range(each):
                group = span * each + part
                words = [x + self.activations.sum_offset(0) + 4 * group for x in inputs]
                dots = self._dots(spans, own_highs, [x + span * SPAN for x in inputs], words, part)
                for (t, v), dot in dots.items():
                    term = dot.to(F32) * factors[v][0][group]
                    partial[t, v].set(partial[t, v].get() + term if fmt.group_scales else term)
                    if fmt.minimum:
                        partial[t, v].add(factors[v][1][group] * f.load(words[t], F32))
        for (t, v), total in sums.items():
            total.add(partial[t, v].get() * f.load(inputs[t] + fmt.block, F32))

    def _dots(
        self,
        spans: list[Record],
        highs: list[list[Value]],
        inputs: list[Value],
        sums: list[Value],
        part: int,
    ) -> dict[Cell, Value]:
        """Integer products over one group of a span."""
        f, n, levels = inputs[0].f, self.isa.lanes, self._levels
        starts = [(f.load(w, I32) if levels.zero else f.constant(I32, 0)).splat(n) for w in sums]
        cells = product(range(len(inputs)), range(len(spans)))
        dots = {(t, v): self.isa.dot(starts[t], levels.largest, levels.signed) for t, v in cells}
        quads = self.format.group // 4
        for quad in range(part * quads, (part + 1) * quads):
            weights = [span.quad(quad, levels, own) for span, own in zip(spans, highs, strict=True)]
            for t, x in enumerate(inputs):
                four = f.load(x + 4 * quad, I32).splat(n)
                for v, four_weights in enumerate(weights):
                    dots[t, v].add(four_weights, four)
        return {cell: dot.total() for cell, dot in dots.items()}


class _Spilled:
    """Vectors on the stack, so that a loop can index them."""

    def __init__(self, values: list[Value]) -> None:
        if values:
            self._type, self._size = values[0].type, 4 * values[0].type.count
            self._start = values[0].f.stack(len(values) * self._size)
        for i, value in enumerate(values):
            value.f.store(self._start + i * self._size, value)

    def __getitem__(self, index: Operand) -> Value:
        return self._start.f.load(self._start + index * self._size, self._type)
