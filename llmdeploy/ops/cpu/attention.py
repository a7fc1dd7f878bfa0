"""The attention handler: RoPE, the cache write, then online softmax a page at a time."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from llvmlite import ir

from llmdeploy.ops.cpu import jit
from llmdeploy.ops.cpu.code import F32, I32, LINE_BYTES, Function, Value, vector
from llmdeploy.ops.cpu.handler import Buffers, Handler
from llmdeploy.ops.cpu.pages import Floats, Page
from pallas_kernels.heads import PAGE, CacheType, Heads

TILE_QUERIES = 64  # query vectors that share one pass over the cache
_ROWS = 4  # of those, how many are in registers at once
_SHARE = 32
_NEVER = -1e30


@dataclass(frozen=True)
class Query:
    """One query vector and its running softmax, on the stack."""

    start: Value
    size: int

    @staticmethod
    def nbytes(size: int) -> int:
        return 8 * size + 2 * LINE_BYTES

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
    value_size: int
    window: int
    encoding: str

    def emit(self, module: ir.Module) -> None:
        f = Function(module, self.symbol, 6)
        start, count, keys, values, position, ahead = f.args
        page, stride = Floats(keys, values, self.encoding, self.value_size), Query.nbytes(self.size)
        with f.loop(count, step=_ROWS) as first:
            for rows in range(1, _ROWS + 1):
                with f.when((count - first).at_most(_ROWS).equals(rows)):
                    queries = [Query(start + (first + r) * stride, self.size) for r in range(rows)]
                    visible = f.index(queries[-1].field("last"), 0) - position + 1
                    with f.when(visible > 0):
                        weights = f.stack(4 * PAGE * rows)
                        self._score(queries, page, weights, ahead)
                        fades = [
                            self._soften(query, weights + 4 * PAGE * r, position)
                            for r, query in enumerate(queries)
                        ]
                        self._mix(queries, page, weights, fades, visible.at_most(PAGE))
        f.finish()

    @property
    def _span(self) -> int:
        return self.isa.lanes * (4 if self.isa.lanes == 16 else 2)

    def _score(self, queries: list[Query], page: Floats, scores: Value, ahead: Value) -> None:
        f, span = scores.f, self._span
        feature_bytes = 2 * span * (4 if self.encoding == "float32" else 2)
        with f.loop(PAGE, step=span) as key:
            # A lone query alternates between two sums, to hide the latency of each.
            ways = 2 if len(queries) == 1 else 1
            sums = [[f.variable(vector(F32, span)) for _ in range(ways)] for _ in queries]
            with f.loop(self.size, step=2) as first:
                for line in range(0, 2 * feature_bytes, LINE_BYTES):
                    f.prefetch(ahead + (key // span * self.size + first) * feature_bytes + line)
                for i in range(2):
                    columns = page.key_columns(first + i, key, span)
                    for query, total in zip(queries, sums, strict=True):
                        total[i % ways].add(
                            columns * f.load(query.field("q") + 4 * (first + i), F32)
                        )
            for r, total in enumerate(sums):
                score = total[0].get() + total[1].get() if ways == 2 else total[0].get()
                f.store(scores + 4 * (key + r * PAGE), score)

    def _soften(self, query: Query, scores: Value, position: Value) -> Value:
        """Turns scores into weights in place. Returns the factor that fades earlier pages."""
        f, lanes = scores.f, self.isa.lanes
        offsets = f.constant(vector(I32, PAGE), list(range(PAGE)))
        keys = position.to(I32) + offsets
        visible = keys <= f.load(query.field("last"), I32)
        if self.window:
            visible &= f.load(query.field("at"), I32) - keys < self.window
        masked = visible.choose(f.load(scores, vector(F32, PAGE)), 2 * _NEVER)
        before = f.load(query.field("top"), F32)
        top = masked.fold(Value.at_least).at_least(before)
        weights, fade = (masked - top).exp(), (before - top).exp()
        total = f.load(query.field("total"), vector(F32, lanes)) * fade
        for i in range(0, PAGE, lanes):
            total += weights.shuffle(range(i, i + lanes))
        f.store(scores, weights)
        f.store(query.field("top"), top)
        f.store(query.field("total"), total)
        return fade

    def _mix(
        self, queries: list[Query], page: Floats, weights: Value, fades: list[Value], keys: Value
    ) -> None:
        f = weights.f
        for first in range(0, self.value_size, self._span):
            floats = vector(F32, min(self._span, self.value_size - first))
            sums = [f.variable(floats) for _ in queries]
            with f.loop(keys) as key:
                row = page.value_row(key, first, floats.count)
                for r, total in enumerate(sums):
                    total.add(row * f.load(weights + 4 * (key + r * PAGE), F32))
            for query, total, fade in zip(queries, sums, fades, strict=True):
                out = query.field("out") + 4 * first
                f.store(out, f.load(out, floats) * fade + total.get())


@dataclass(frozen=True)
class Attention(Handler):
    heads: Heads
    kind: CacheType
    pages_per_sequence: int
    epsilon: float  # of the head norms, if there are any

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("y", "data", "scales") if self.kind.quantized else ("y", "data")

    @property
    def _absorb(self) -> Absorb:
        encoding = "float32" if self.kind.quantized or self.heads.latent else self.kind.dtype
        return Absorb(self.isa, self.heads.size, self.heads.value_size, self.heads.window, encoding)

    @property
    def _shares(self) -> int:
        """Tasks for a tile's key head. Latent attention has one such head, with many queries."""
        return -(-self.heads.group // _SHARE) if self.heads.latent else 1

    def requires(self) -> Iterable[jit.Unit]:
        return (*super().requires(), self._absorb)

    def run(self, f: Function, buffers: Buffers) -> None:
        tasks = f.index(buffers["live"], 1) * self.heads.keys
        self.parallel(buffers, self._write_tile, tasks, None)
        self.parallel(buffers, self._attend_tile, tasks * self._shares, None)

    def _tile(self, buffers: Buffers, task: Value) -> tuple[Value, ...]:
        """A task's key head, first token, count of tokens, first position and sequence."""
        f = task.f
        tiles = f.index(buffers["live"], 1)
        return task // tiles, *(f.index(buffers["tiles"], task % tiles * 4 + i) for i in range(4))

    def _head(self, buffers: Buffers, token: Value, head: Value, kind: str) -> Value:
        """A query, key or value, normed and turned."""
        f, heads, floats = token.f, self.heads, vector(F32, self.heads.size)
        first = {"query": 0, "key": heads.queries, "value": heads.queries + heads.keys}[kind]
        index = token * (heads.queries + heads.planes * heads.keys) + head + first
        x = f.load(buffers["qkv"] + index * (4 * heads.size), floats)
        if "key_norm" in buffers and (kind != "value" or heads.normed_values):
            x *= 1.0 / ((x * x).sum() / heads.size + self.epsilon).apply("sqrt")
            x = x if kind == "value" else x * f.load(buffers[f"{kind}_norm"], floats)
        if kind == "value":
            return x
        cos, sin = (f.load(buffers[n] + token * (4 * heads.size), floats) for n in ("cos", "sin"))
        return x * cos + x.shuffle(heads.partners) * sin

    def _write_tile(self, f: Function, buffers: Buffers, task: Value) -> None:
        (head, first, count, _, _), heads = self._tile(buffers, task), self.heads
        with f.loop(first + count, start=first) as token:
            slot = f.index(buffers["slots"], token)
            rows = [self._head(buffers, token, head, k) for k in ("key", "value")[: heads.planes]]
            Page(buffers, heads, self.kind, slot // PAGE, head).write(slot % PAGE, rows)

    def _attend_tile(self, f: Function, buffers: Buffers, task: Value) -> None:
        heads, shares = self.heads, self._shares
        head, first, count, position, sequence = self._tile(buffers, task // shares)
        floats, totals = vector(F32, heads.value_size), vector(F32, self.isa.lanes)
        first_row, end = (count * heads.group * (task % shares + n) // shares for n in (0, 1))
        stride, rows = Query.nbytes(heads.size), end - first_row
        state = f.stack(stride * -(-max(TILE_QUERIES, heads.group) // shares))

        horizon = f.index(buffers["horizons"], sequence) if "horizons" in buffers else 0

        def locate(row: Value) -> tuple[Query, Value, Value]:
            """A row's state, its token's offset in the tile, and its query head."""
            number, query = first_row + row, Query(state + row * stride, heads.size)
            return query, number // heads.group, head * heads.group + number % heads.group

        with f.loop(rows) as row:
            query, offset, own = locate(row)
            sink = "sinks" in buffers  # a key that is always seen, and has no value
            top = f.load(buffers["sinks"] + 4 * own, F32) if sink else f.constant(F32, _NEVER)
            f.store(
                query.field("q"), self._head(buffers, first + offset, own, "query") * heads.scale
            )
            f.store(query.field("out"), f.constant(floats, 0))
            f.store(query.field("total"), f.constant(totals, sink / totals.count))
            f.store(query.field("top"), top)
            f.store(query.field("at"), (position + offset).to(I32))
            f.store(query.field("last"), (position + offset).at_least(horizon).to(I32))
        table = buffers["pages"] + sequence * (4 * self.pages_per_sequence)
        start = (position - (heads.window - 1)).at_least(0) // PAGE if heads.window else 0
        last = (position + count - 1).at_least(horizon) // PAGE
        with f.loop(last + 1, start=start) as i:
            page, following = (
                Page(buffers, heads, self.kind, f.index(table, n), head)
                for n in (i, (i + 1).at_most(last))
            )
            held = page.floats()
            f.call(
                self._absorb.symbol,
                state,
                rows,
                held.keys,
                held.values,
                i * PAGE,
                following.data[0],
            )
        with f.loop(rows) as row:
            query, offset, own = locate(row)
            factor = 1.0 / f.load(query.field("total"), totals).sum()
            place = ((first + offset) * heads.queries + own) * (4 * heads.value_size)
            f.store(buffers["y"] + place, f.load(query.field("out"), floats) * factor)
