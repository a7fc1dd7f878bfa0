"""The inner kernel: a few rows of activations times one 32-row tile of quantized weights."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from llvmlite import ir

from llmdeploy.ops.cpu import jit
from llmdeploy.ops.cpu.activations import Activations
from llmdeploy.ops.cpu.code import F32, I32, Function, Value, Variable, vector
from llmdeploy.ops.cpu.isa import Cell
from llmdeploy.ops.cpu.records import Levels, Record
from llmdeploy.ops.cpu.unpacking import Unpacked, unpacked_bytes
from pallas_kernels.format_limits import require_support
from pallas_kernels.formats import Format
from pallas_kernels.lanes import SPAN, TILE_ROWS, WORD_BYTES, lanes

Sums = dict[Cell, Variable]


@dataclass(frozen=True)
class Tile(jit.Unit):
    """symbol(tile, blocks, rows, count, out, ahead) writes float32 out[count, 32].

    `rows` lists the addresses of `self.width` rows of activations, of which `count` matter.
    Weights are prefetched `ahead` bytes past those being read.
    """

    format: Format
    unpacked: bool = False  # the tile is what `Unpack` has made of one
    wide: int = 0  # as in `Unpack`

    def __post_init__(self) -> None:
        require_support(self.format, "cpu")

    @property
    def width(self) -> int:
        return self.isa.accumulators // 2

    @property
    def block(self) -> int:
        return self.wide or self.format.block

    @property
    def record_bytes(self) -> int:
        return (
            unpacked_bytes(self.format, self.wide)
            if self.unpacked
            else lanes(self.format).record_bytes
        )

    @property
    def _dot_length(self) -> int:
        """Columns that are summed as integers: a group, or one span of a longer group."""
        return min(self.format.group, SPAN)

    @cached_property
    def _levels(self) -> Levels:
        return Levels.of(self.format, self.isa)

    @cached_property
    def activations(self) -> Activations:
        if self.wide:
            return Activations(self.isa, self.wide, self.wide, 0, False, wide=True)
        fmt = self.format
        return Activations(
            self.isa, fmt.block, self._dot_length, self._levels.zero, bool(fmt.minimum)
        )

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
        (tile, blocks, rows, _, out, ahead), n = f.args, self.isa.lanes
        starts = [f.load(rows + 8 * token) for token in range(tokens)]
        sums = {c: f.variable(vector(F32, n)) for c in product(range(tokens), range(vectors))}
        with f.loop(blocks) as block:
            at, firsts = (
                tile + block * self.record_bytes,
                [first_row + v * n for v in range(vectors)],
            )
            inputs = [start + block * self.activations.record_bytes for start in starts]
            records = [Record(self.isa, self.format, at, row, ahead) for row in firsts]
            if self.wide:
                self._emit_wide_block(f, [at + 4 * row for row in firsts], inputs, sums)
            elif self.unpacked:
                self._emit_block(
                    f, [Unpacked(self.isa, self.format, at + 4 * r) for r in firsts], inputs, sums
                )
            elif self.format.codes:
                self._emit_block(f, [record.with_highs() for record in records], inputs, sums)
            else:
                records[0].prefetch(0)
                weights = [record.number(0) for record in records]
                for (t, v), total in sums.items():
                    total.add(weights[v] * f.load(inputs[t], F32))
        for (t, v), total in sums.items():
            f.store(out + 4 * (first_row + (t * TILE_ROWS + v * n)), total.get())

    def _emit_block(
        self, f: Function, records: Sequence[Record | Unpacked], inputs: list[Value], sums: Sums
    ) -> None:
        fmt, layout, levels = self.format, lanes(self.format), self._levels
        # What a block's spans share is worked out first, so that the spans can be a loop.
        factors = [[r.factors(kind) for kind in range(len(fmt.numbers))] for r in records]
        partial = {cell: f.variable(vector(F32, self.isa.lanes)) for cell in sums}
        length = self._dot_length
        each, quads = SPAN // length, length // 4
        # With minimums the activations' sums are floats, so the zero joins the minimum instead.
        zero_in_dot = bool(levels.zero) and not fmt.minimum
        with f.loop(layout.spans) if layout.spans > 1 else nullcontext(0) as span:
            spans = [record.span(span) for record in records]
            if isinstance(records[0], Record):
                records[0].prefetch(span)
            for part in range(each):
                run = span * each + part
                group = run if length == fmt.group else run // (fmt.group // length)
                words = [x + self.activations.sum_offset(0) + 4 * run for x in inputs]
                dots = self.isa.dots(
                    (
                        [s.quad(q, levels) for s in spans]
                        for q in range(part * quads, (part + 1) * quads)
                    ),
                    [x + run * length for x in inputs],
                    [f.load(w, I32) if zero_in_dot else f.constant(I32, 0) for w in words],
                    levels.largest,
                    levels.signed,
                )
                for (t, v), dot in dots.items():
                    scale = factors[v][0][group]
                    term = dot.to(F32) * scale
                    partial[t, v].set(partial[t, v].get() + term if fmt.block > length else term)
                    if fmt.minimum:
                        minimum = factors[v][1][group]
                        if levels.zero:
                            minimum -= scale * float(levels.zero)
                        partial[t, v].add(minimum * f.load(words[t], F32))
        for (t, v), total in sums.items():
            total.add(partial[t, v].get() * f.load(inputs[t] + fmt.block, F32))

    def _emit_wide_block(
        self, f: Function, starts: list[Value], inputs: list[Value], sums: Sums
    ) -> None:
        words, dots = vector(I32, self.isa.lanes), dict[Cell, Value]()
        for pair in range(self.wide // 2):
            weights = [f.load(start + (1 + pair) * WORD_BYTES, words) for start in starts]
            for t, x in enumerate(inputs):
                two = f.load(x + 4 * pair, I32).splat(self.isa.lanes)
                for v, own in enumerate(weights):
                    dots[t, v] = self.isa.wide_dot(
                        dots[t, v] if pair else f.constant(words, 0), own, two
                    )
        scales = [f.load(start, vector(F32, self.isa.lanes)) for start in starts]
        for (t, v), total in sums.items():
            total.add(dots[t, v].to(F32) * scales[v] * f.load(inputs[t] + 2 * self.wide, F32))
