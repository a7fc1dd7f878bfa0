"""The inner kernel of attention: a few queries take one page into their running softmax."""

from __future__ import annotations

from dataclasses import dataclass

from llvmlite import ir

from llmdeploy.ops.cpu import jit
from llmdeploy.ops.cpu.code import F32, I32, LINE_BYTES, Function, Value, vector
from llmdeploy.ops.cpu.pages import Floats
from pallas_kernels.heads import PAGE_SIZE

_ROWS = 4  # queries in registers at once
NEVER = -1e30


@dataclass(frozen=True)
class Query:
    """One query vector and its running softmax."""

    start: Value
    size: int

    @staticmethod
    def nbytes(size: int) -> int:
        return 8 * size + 2 * LINE_BYTES

    @classmethod
    def at(cls, array: Value, index: Value, size: int) -> Query:
        return cls(array + index * cls.nbytes(size), size)

    def field(self, name: str) -> Value:
        after = 8 * self.size
        offsets = {
            "q": 0,
            "out": after // 2,
            "total": after,
            "top": after + 64,
            "at": after + 68,
            "last": after + 72,
        }
        return self.start + offsets[name]


@dataclass(frozen=True)
class Absorb(jit.Unit):
    """symbol(queries, count, keys, values, first position, next page) attends to one page."""

    size: int
    v_head_dim: int
    window: int
    encoding: str
    stored_bits: int  # of a value in the cache, which the page may be a decoded copy of
    planes: int

    def emit(self, module: ir.Module) -> None:
        f = Function(module, self.symbol, 6)
        start, count, keys, values, position, ahead = f.args
        page = Floats(keys, values, self.encoding, self.v_head_dim)
        with f.loop(count, step=_ROWS) as first:
            for rows in range(1, _ROWS + 1):
                with f.when((count - first).at_most(_ROWS).equals(rows)):
                    queries = [Query.at(start, first + r, self.size) for r in range(rows)]
                    visible = f.index(queries[-1].field("last"), 0) - position + 1
                    with f.when(visible > 0):
                        weights = f.stack(4 * PAGE_SIZE * rows)
                        self._score(queries, page, weights, ahead)
                        fades = [
                            self._soften(query, weights + 4 * PAGE_SIZE * r, position)
                            for r, query in enumerate(queries)
                        ]
                        self._mix(queries, page, weights, fades, visible.at_most(PAGE_SIZE), ahead)
        f.finish()

    @property
    def _span(self) -> int:
        return self.isa.lanes * (4 if self.isa.lanes == 16 else 2)

    def _prefetch(self, page: Value, first: Value, count: int) -> None:
        """The elements of the next page that match those being read, so that memory never rests."""
        for line in range(0, count * self.stored_bits // 8, LINE_BYTES):
            page.f.prefetch(page + (first * self.stored_bits >> 3) + line)

    def _score(self, queries: list[Query], page: Floats, scores: Value, ahead: Value) -> None:
        f, span = scores.f, self._span
        with f.loop(PAGE_SIZE, step=span) as key:
            # A lone query alternates between two sums, to hide the latency of each.
            ways = 2 if len(queries) == 1 else 1
            sums = [[f.variable(vector(F32, span)) for _ in range(ways)] for _ in queries]
            with f.loop(self.size, step=2) as first:
                self._prefetch(ahead, key * self.size + first * span, 2 * span)
                for i in range(2):
                    columns = page.key_columns(first + i, key, span)
                    for query, total in zip(queries, sums, strict=True):
                        total[i % ways].add(
                            columns * f.load(query.field("q") + 4 * (first + i), F32)
                        )
            for r, total in enumerate(sums):
                score = total[0].get() + total[1].get() if ways == 2 else total[0].get()
                f.store(scores + 4 * (key + r * PAGE_SIZE), score)

    def _soften(self, query: Query, scores: Value, position: Value) -> Value:
        """Turns scores into weights in place. Returns the factor that fades earlier pages."""
        f, lanes = scores.f, self.isa.lanes
        offsets = f.constant(vector(I32, PAGE_SIZE), list(range(PAGE_SIZE)))
        keys = position.to(I32) + offsets
        visible = keys <= f.load(query.field("last"), I32)
        if self.window:
            visible &= f.load(query.field("at"), I32) - keys < self.window
        masked = visible.choose(f.load(scores, vector(F32, PAGE_SIZE)), 2 * NEVER)
        before = f.load(query.field("top"), F32)
        top = masked.fold(Value.at_least).at_least(before)
        weights, fade = (masked - top).exp(), (before - top).exp()
        total = f.load(query.field("total"), vector(F32, lanes)) * fade
        for i in range(0, PAGE_SIZE, lanes):
            total += weights.shuffle(range(i, i + lanes))
        f.store(scores, weights)
        f.store(query.field("top"), top)
        f.store(query.field("total"), total)
        return fade

    def _mix(
        self,
        queries: list[Query],
        page: Floats,
        weights: Value,
        fades: list[Value],
        keys: Value,
        ahead: Value,
    ) -> None:
        f = weights.f
        for first in range(0, self.v_head_dim, self._span):
            floats = vector(F32, min(self._span, self.v_head_dim - first))
            sums = [f.variable(floats) for _ in queries]
            with f.loop(keys) as key:
                if self.planes > 1:
                    at = key * floats.count + PAGE_SIZE * (self.size + first)
                    self._prefetch(ahead, at, floats.count)
                row = page.value_row(key, first, floats.count)
                for r, total in enumerate(sums):
                    total.add(row * f.load(weights + 4 * (key + r * PAGE_SIZE), F32))
            for query, total, fade in zip(queries, sums, fades, strict=True):
                out = query.field("out") + 4 * first
                f.store(out, f.load(out, floats) * fade + total.get())
