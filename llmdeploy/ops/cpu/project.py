"""The matmul handler: norm, products with one or more matrices, bias, gate and residual."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from llmdeploy.ops.cpu import jit
from llmdeploy.ops.cpu.activations import Activations
from llmdeploy.ops.cpu.code import F32, I32, I64, Function, Value, vector
from llmdeploy.ops.cpu.handler import Buffers, Handler
from llmdeploy.ops.cpu.records import PREFETCH_BYTES
from llmdeploy.ops.cpu.tile import Tile
from llmdeploy.ops.cpu.unpacking import Unpack
from pallas_kernels.activation import GatedActivation
from pallas_kernels.formats import Format
from pallas_kernels.lanes import TILE_ROWS, lanes

_ROWS_WORTH_SHARING = 4


@dataclass(frozen=True)
class Project(Handler):
    """Inputs: live, x, matrix0, ..., and optionally norm, scale0, bias0, ..., residual and routes.

    With `experts`, routes[token, :used] picks a matrix of each stack, and there is one output row
    for each such pair. `x` then has a row for each token, or for each pair if `x_per_pair`.
    """

    columns: int
    formats: tuple[Format, ...]
    tiles: tuple[int, ...]
    unpacked: tuple[bool, ...]
    epsilon: float
    gate: GatedActivation | None
    experts: int = 0
    used: int = 1
    x_per_pair: bool = False

    outputs = ("y", "rounded", "lists")

    @cached_property
    def _kernels(self) -> list[Tile]:
        wide = math.gcd(self.columns, 32)
        return [
            Tile(self.isa, fmt, unpacked, wide if unpacked and not fmt.codes else 0)
            for fmt, unpacked in zip(self.formats, self.unpacked, strict=True)
        ]

    @cached_property
    def _forms(self) -> dict[Activations, int]:
        """Each form of the activations that some matrix needs, and its offset within a row."""
        forms = list(dict.fromkeys(kernel.activations for kernel in self._kernels))
        sizes = (form.row_bytes(self.columns) for form in forms)
        return dict(zip(forms, accumulate(sizes, initial=0), strict=False))

    @property
    def rounded_row_bytes(self) -> int:
        return sum(form.row_bytes(self.columns) for form in self._forms)

    @property
    def out_tiles(self) -> int:
        return self.tiles[0] if self.gate else sum(self.tiles)

    def list_bytes(self, pairs: int) -> int:
        """int32: (expert, first, end) for each expert in use, then the pairs sorted by expert."""
        return 4 * (3 * self.experts + pairs)

    def requires(self) -> Iterable[jit.Unit]:
        return (
            *super().requires(),
            *self._kernels,
            *self._forms,
            *(Unpack(self.isa, k.format, k.wide) for k in self._kernels if k.unpacked),
        )

    def run(self, f: Function, buffers: Buffers) -> None:
        tokens = f.index(buffers["live"], 0)
        rows = tokens * self.used if self.x_per_pair else tokens
        self.parallel(buffers, self._round_row, rows, rows > _ROWS_WORTH_SHARING)
        groups = (
            self._sort_pairs(f, buffers, tokens * self.used) if self.experts else tokens.at_most(1)
        )
        self.parallel(buffers, self._multiply_tile, groups * self.out_tiles, None)

    def _round_row(self, f: Function, buffers: Buffers, row: Value) -> None:
        source, floats = buffers["x"] + row * (4 * self.columns), vector(F32, self.isa.lanes)
        if "norm" in buffers:
            squares = f.variable(floats)
            normed = f.stack(4 * self.columns)
            weights = buffers["norm"]
            with f.loop(4 * self.columns, step=4 * floats.count) as at:
                x = f.load(source + at, floats)
                squares.add(x * x)
            scale = 1.0 / (squares.get().sum() / self.columns + self.epsilon).apply("sqrt")
            with f.loop(4 * self.columns, step=4 * floats.count) as at:
                x = f.load(source + at, floats)
                f.store(normed + at, x * scale * f.load(weights + at, floats))
            source = normed
        for form, offset in self._forms.items():
            target = buffers["rounded"] + row * self.rounded_row_bytes + offset
            f.call(form.symbol, source, target, self.columns)

    def _sort_pairs(self, f: Function, buffers: Buffers, pairs: Value) -> Value:
        """A counting sort by expert. Returns how many experts are in use."""
        routes, lists, cursors = buffers["routes"], buffers["lists"], f.stack(8 * self.experts + 8)
        f.call("memset", cursors, 0, 8 * self.experts + 8)  # the last is for routes past the end

        def advance(pair: Value) -> Value:
            cursor = cursors + 8 * f.index(routes, pair)
            before = f.load(cursor)
            f.store(cursor, before + 1)
            return before

        with f.loop(pairs) as pair:
            advance(pair)
        groups, first = f.variable(I64), f.variable(I64)
        with f.loop(self.experts) as expert:
            count = f.load(cursors + 8 * expert)
            f.store(cursors + 8 * expert, first.get())
            with f.when(count > 0):
                for i, value in enumerate((expert, first.get(), first.get() + count)):
                    f.store(lists + 12 * groups.get() + 4 * i, value.to(I32))
                groups.add(1)
                first.add(count)
        f.store(cursors + 8 * self.experts, first.get())
        with f.loop(pairs) as pair:
            f.store(lists + 4 * (3 * self.experts + advance(pair)), pair.to(I32))
        return groups.get()

    def _multiply_tile(self, f: Function, buffers: Buffers, task: Value) -> Value:
        """Returns where its weights are, unless the next step may route elsewhere."""
        column, width = task % self.out_tiles, self._kernels[0].width
        lists, rounded = buffers["lists"], buffers["rounded"]
        if self.experts:
            expert, first, end = (f.index(lists, task // self.out_tiles * 3 + i) for i in range(3))
        else:
            expert, first, end = f.integer(0), f.integer(0), f.index(buffers["live"], 0)

        def pair_at(i: Value) -> Value:
            return f.index(lists, 3 * self.experts + i) if self.experts else i

        products = [f.stack(4 * TILE_ROWS * width) for _ in range(2 if self.gate else 1)]
        rows, hint = f.stack(8 * width), f.variable(I64)
        tiles = [
            column if self.gate else column - sum(self.tiles[:m]) for m in range(len(self.tiles))
        ]
        mine = [(tile >= 0) & (tile < count) for tile, count in zip(tiles, self.tiles, strict=True)]
        tiles, sources = [expert * n + tile for tile, n in zip(tiles, self.tiles, strict=True)], []
        for m, kernel in enumerate(self._kernels):
            nbytes = self.columns // kernel.format.block * lanes(kernel.format).record_bytes
            stored, blocks = buffers[f"matrix{m}"] + tiles[m] * nbytes, self.columns // kernel.block
            sources.append(f.stack(blocks * kernel.record_bytes) if kernel.unpacked else stored)
            with f.when(mine[m]):
                hint.set(f.integer(0) if self.experts else stored)
                if kernel.unpacked:
                    f.call(
                        Unpack(self.isa, kernel.format, kernel.wide).symbol,
                        stored,
                        blocks,
                        sources[m],
                    )
        with f.loop(end, start=first, step=width) as start:
            count = (end - start).at_most(width)
            with f.loop(count) as i:
                place = self._place(pair_at(start + i), column)
                for line in (0, 64):
                    f.prefetch(buffers["y"] + place + line, write=True)
                    if "residual" in buffers:
                        f.prefetch(buffers["residual"] + place + line)
            for m, kernel in enumerate(self._kernels):
                with f.when(mine[m]):
                    with f.loop(width) as i:
                        pair = pair_at(start + i.at_most(count - 1))
                        row = pair if self.x_per_pair else pair // self.used
                        offset = self._forms[kernel.activations]
                        f.store(rows + 8 * i, rounded + row * self.rounded_row_bytes + offset)
                    out = products[m if self.gate else 0]
                    last = (start > first) & (start + width >= end)
                    self._product(buffers, m, tiles[m], sources[m], rows, count, out, last)
            with f.loop(count) as i:
                sums = [product + i * (4 * TILE_ROWS) for product in products]
                self._store_row(buffers, sums, self._place(pair_at(start + i), column))
        return hint.get()

    def _place(self, row: Value, column: Value) -> Value:
        return (row * self.out_tiles + column) * (4 * TILE_ROWS)

    def _product(
        self,
        buffers: Buffers,
        m: int,
        tile: Value,
        weights: Value,
        rows: Value,
        count: Value,
        out: Value,
        last: Value,
    ) -> None:
        f, kernel = tile.f, self._kernels[m]
        blocks = self.columns // kernel.block
        # The last of several passes reads from the cache, and has time to fetch the next tile.
        ahead = last.choose(f.integer(blocks * kernel.record_bytes), PREFETCH_BYTES)
        f.call(kernel.symbol, weights, blocks, rows, count, out, ahead)
        floats = vector(F32, TILE_ROWS)
        if f"scale{m}" in buffers or f"bias{m}" in buffers:
            with f.loop(count * (4 * TILE_ROWS), step=4 * TILE_ROWS) as at:
                y = f.load(out + at, floats)
                if f"scale{m}" in buffers:
                    y *= f.load(buffers[f"scale{m}"] + tile // self.tiles[m] * 4, F32)
                if f"bias{m}" in buffers:
                    y += f.load(buffers[f"bias{m}"] + tile * (4 * TILE_ROWS), floats)
                f.store(out + at, y)

    def _store_row(self, buffers: Buffers, sums: list[Value], place: Value) -> None:
        f, floats = place.f, vector(F32, TILE_ROWS)
        y = f.load(sums[0], floats)
        if self.gate:
            y = self.gate(y, f.load(sums[1], floats), Value.exp, Value.at_least, Value.at_most)
        if "residual" in buffers:
            y += f.load(buffers["residual"] + place, floats)
        f.store(buffers["y"] + place, y)
