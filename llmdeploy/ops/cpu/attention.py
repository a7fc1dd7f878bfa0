"""The attention handler: RoPE, the cache write, then online softmax a page at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from llmdeploy.ops.cpu import jit
from llmdeploy.ops.cpu.code import F32, I32, Function, Operand, Value, vector
from llmdeploy.ops.cpu.handler import Buffers, Handler
from llmdeploy.ops.cpu.pages import Page
from llmdeploy.ops.cpu.softmax import NEVER, Absorb, Query
from pallas_kernels.heads import PAGE_SIZE, CacheType, Heads

TILE_QUERIES = 64  # query vectors that share one pass over the cache
_SHARE = 32
_PAGES_WORTH_A_PART = 4


@dataclass(frozen=True)
class Attention(Handler):
    heads: Heads
    kind: CacheType
    pages_per_sequence: int
    epsilon: float  # of the head norms, if there are any

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("y", "parts", "data", *["scales"] * self.kind.quantized)

    @property
    def _absorb(self) -> Absorb:
        encoding = "float32" if self.kind.quantized or self.heads.latent_dim else self.kind.dtype
        heads, stored = self.heads, (self.kind.bits, self.heads.planes)
        return Absorb(
            self.isa, heads.head_dim, heads.v_head_dim, heads.sliding_window, encoding, *stored
        )

    @property
    def _shares(self) -> int:
        """Tasks for a tile's key head. Latent attention has one such head, with many queries."""
        return -(-self.heads.queries_per_kv // _SHARE) if self.heads.latent_dim else 1

    @property
    def _state_bytes(self) -> int:
        rows = -(-max(TILE_QUERIES, self.heads.queries_per_kv) // self._shares)
        return rows * Query.nbytes(self.heads.head_dim)

    @property
    def parts_bytes(self) -> int:
        return 4 * self.threads * self._state_bytes

    def requires(self) -> Iterable[jit.Unit]:
        return (*super().requires(), self._absorb)

    def run(self, f: Function, buffers: Buffers) -> None:
        tasks = f.index(buffers["live"], 1) * self.heads.num_kv_heads
        self.parallel(buffers, self._write_tile, tasks, None)
        parts = self._parts(f, buffers)
        self.parallel(buffers, self._attend_tile, tasks * self._shares * parts, None)
        with f.when(parts > 1):
            self.parallel(buffers, self._merge_tile, tasks * self._shares, None)

    def _parts(self, f: Function, buffers: Buffers) -> Value:
        """Into how many the keys are cut, so that a few long tiles keep every thread busy."""
        tasks = (f.index(buffers["live"], 1) * (self.heads.num_kv_heads * self._shares)).at_least(1)
        seen = f.index(buffers["tiles"], 2).at_most(self.heads.sliding_window or 1 << 40)
        wanted = (
            (tasks % self.threads).differs(0).choose((tasks + (2 * self.threads - 1)) // tasks, 1)
        )
        return wanted.at_most(seen // (PAGE_SIZE * _PAGES_WORTH_A_PART)).at_least(1)

    def _tile(self, buffers: Buffers, task: Value) -> tuple[Value, ...]:
        """A task's key head, first token, count of tokens, first position and sequence."""
        f = task.f
        tiles = f.index(buffers["live"], 1)
        return task // tiles, *(f.index(buffers["tiles"], task % tiles * 4 + i) for i in range(4))

    def _head(self, buffers: Buffers, token: Value, head: Value, kind: str) -> Value:
        """A query, key or value, normed and turned."""
        f, heads, floats = token.f, self.heads, vector(F32, self.heads.head_dim)
        first = {"query": 0, "key": heads.num_heads, "value": heads.num_heads + heads.num_kv_heads}[
            kind
        ]
        index = token * (heads.num_heads + heads.planes * heads.num_kv_heads) + head + first
        x = f.load(buffers["qkv"] + index * (4 * heads.head_dim), floats)
        if "key_norm" in buffers and (kind != "value" or heads.normed_values):
            x *= 1.0 / ((x * x).sum() / heads.head_dim + self.epsilon).apply("sqrt")
            x = x if kind == "value" else x * f.load(buffers[f"{kind}_norm"], floats)
        if kind == "value":
            return x
        cos, sin = (
            f.load(buffers[n] + token * (4 * heads.head_dim), floats) for n in ("cos", "sin")
        )
        return x * cos + x.shuffle(heads.partners) * sin

    def _write_tile(self, f: Function, buffers: Buffers, task: Value) -> None:
        (head, first, count, _, _), heads = self._tile(buffers, task), self.heads
        with f.loop(first + count, start=first) as token:
            slot = f.index(buffers["slots"], token)
            rows = [self._head(buffers, token, head, k) for k in ("key", "value")[: heads.planes]]
            Page(buffers, heads, self.kind, slot // PAGE_SIZE, head).write(slot % PAGE_SIZE, rows)

    def _rows(
        self, buffers: Buffers, task: Value
    ) -> tuple[Value, Callable[[Value], tuple[Value, Value]]]:
        """How many queries a task has, and each one's offset in the tile and its query head."""
        group, shares = self.heads.queries_per_kv, self._shares
        head, _, count, _, _ = self._tile(buffers, task // shares)
        first, end = (count * group * (task % shares + n) // shares for n in (0, 1))
        return end - first, lambda row: (
            (first + row) // group,
            head * group + (first + row) % group,
        )

    def _attend_tile(self, f: Function, buffers: Buffers, job: Value) -> None:
        heads, parts = self.heads, self._parts(f, buffers)
        task, part = job // parts, job % parts
        head, first, count, position, sequence = self._tile(buffers, task // self._shares)
        (rows, locate), totals = self._rows(buffers, task), vector(F32, self.isa.lanes)
        kept = buffers["parts"] + job * self._state_bytes
        state = (parts > 1).choose(kept, f.stack(self._state_bytes))
        horizon = f.index(buffers["horizons"], sequence) if "horizons" in buffers else 0
        with f.loop(rows) as row:
            query, (offset, own) = Query.at(state, row, heads.head_dim), locate(row)
            turned = self._head(buffers, first + offset, own, "query")
            f.store(query.field("q"), turned * heads.scale)
            f.store(query.field("out"), f.constant(vector(F32, heads.v_head_dim), 0))
            f.store(query.field("total"), f.constant(totals, 0))
            f.store(query.field("top"), f.constant(F32, NEVER))
            f.store(query.field("at"), (position + offset).to(I32))
            f.store(query.field("last"), (position + offset).at_least(horizon).to(I32))
            if "sinks" in buffers:  # a key that is always seen, and has no value
                with f.when(part.equals(0)):
                    f.store(query.field("total"), f.constant(totals, 1 / totals.count))
                    f.store(query.field("top"), f.load(buffers["sinks"] + 4 * own, F32))
        table = buffers["pages"] + sequence * (4 * self.pages_per_sequence)
        oldest = (
            (position - (heads.sliding_window - 1)).at_least(0) // PAGE_SIZE
            if heads.sliding_window
            else 0
        )
        last = (position + count - 1).at_least(horizon) // PAGE_SIZE
        start, end = ((last + 1 - oldest) * (part + n) // parts + oldest for n in (0, 1))
        with f.loop(end, start=start) as i:
            page, following = (
                Page(buffers, heads, self.kind, f.index(table, n), head)
                for n in (i, (i + 1).at_most(last))
            )
            held = page.floats()
            operands = state, rows, held.keys, held.values, i * PAGE_SIZE, following.data[0]
            f.call(self._absorb.symbol, *operands)
        with f.when(parts.equals(1)):
            self._store(buffers, task, state, 1)

    def _merge_tile(self, f: Function, buffers: Buffers, task: Value) -> None:
        parts = self._parts(f, buffers)
        self._store(buffers, task, buffers["parts"] + task * parts * self._state_bytes, parts)

    def _store(self, buffers: Buffers, task: Value, states: Value, parts: Operand) -> None:
        f, heads = task.f, self.heads
        first, (rows, locate) = (
            self._tile(buffers, task // self._shares)[1],
            self._rows(buffers, task),
        )
        floats, totals = vector(F32, heads.v_head_dim), vector(F32, self.isa.lanes)
        with f.loop(rows) as row:
            top, total, out = f.variable(F32, NEVER), f.variable(totals), f.variable(floats)
            with f.loop(parts) as part:
                query = Query.at(states + part * self._state_bytes, row, heads.head_dim)
                top.set(top.get().at_least(f.load(query.field("top"), F32)))
            with f.loop(parts) as part:
                query = Query.at(states + part * self._state_bytes, row, heads.head_dim)
                fade = (f.load(query.field("top"), F32) - top.get()).exp()
                total.add(f.load(query.field("total"), totals) * fade)
                out.add(f.load(query.field("out"), floats) * fade)
            offset, own = locate(row)
            place = ((first + offset) * heads.num_heads + own) * (4 * heads.v_head_dim)
            f.store(buffers["y"] + place, out.get() * (1.0 / total.get().sum()))
