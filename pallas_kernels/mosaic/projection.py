"""What the matmul kernels share: their operands, a block's matrices, and the epilogue."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.activation import GatedActivation
from pallas_kernels.fragments import TILE_ROWS, Fragments, fragments
from pallas_kernels.mosaic.activations import HEADROOM, Activations
from pallas_kernels.mosaic.dequantize import Record, grid_pairs, load_section
from pallas_kernels.mosaic.threads import Ref, Threads, Word, as_float, as_word
from pallas_kernels.operands import Linear

Loaded = list[list[list[Word]]]  # [record][section][word]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Projection:
    """x times each matrix, side by side or joined by `gate`, plus `residual`."""

    x: Activations
    linears: Sequence[Linear]
    live: jax.Array
    residual: jax.Array | None = None
    gate: GatedActivation | None = field(default=None, metadata={"static": True})
    # The result only feeds another matmul, so it is stored as float16, divided by HEADROOM.
    as_hidden: bool = field(default=False, metadata={"static": True})

    @property
    def outputs(self) -> list[int]:
        """The width of each segment of the result."""
        return [linear.matrix.rows for linear in self.linears[: 1 if self.gate else None]]

    @property
    def unit(self) -> int:
        """The columns that make whole records of every matrix."""
        return max(fragments(linear.matrix.format).unit for linear in self.linears)

    def blocks(self, rows: int) -> int:
        return sum(-(-width // rows) for width in self.outputs)

    def result_type(self, *lead: int) -> jax.ShapeDtypeStruct:
        dtype = jnp.float16 if self.as_hidden else jnp.float32
        return jax.ShapeDtypeStruct((*lead, sum(self.outputs)), dtype)

    def grids(self) -> list[jax.Array | None]:
        return [grid_pairs(linear.matrix.format) for linear in self.linears]


@dataclass(frozen=True)
class Source:
    """One matrix, from inside a kernel."""

    t: Threads
    linear: Linear  # holding refs
    grid: Ref
    expert: Any

    @property
    def layout(self) -> Fragments:
        return fragments(self.linear.matrix.format)

    def load(self, tile: Any, column: Any, span: int) -> Loaded:
        """The records of `span` columns."""
        first, sections = self._first_record(tile, column, span), range(len(self.layout.sections))
        records = range(span // self.layout.unit)
        return [[self._section(first + record, i) for i in sections] for record in records]

    def prefetch(self, tile: Any, column: Any, span: int, where: Any) -> None:
        span = min(span, self.linear.matrix.words.shape[-2] * self.layout.unit)
        words, size = self.linear.matrix.words, self.layout.record_words
        first = self._first_record(tile, column, span)
        wanted = where & (self.t.each(column) < self.linear.matrix.columns)
        self.t.prefetch(words, first * size, span // self.layout.unit * size, wanted)

    def record(self, sections: Sequence[list[Word]]) -> Record:
        return Record(self.t, self.layout, sections, self.grid)

    def steps(self, loaded: Loaded, tile: Any, next_column: Any) -> Iterator[tuple[Record, int]]:
        """Yields each 64 columns in `loaded`, and replaces them with those from `next_column`."""
        following = self._first_record(tile, next_column, len(loaded) * self.layout.unit)
        for number, sections in enumerate(loaded):
            record = self.record(sections)
            sections[0] = self._section(following + number, 0)
            for step in range(len(sections) - 1):
                sections[step + 1] = self._section(following + number, step + 1)
                yield record, step

    def finisher(self, row: Word, factor: float) -> Callable[[jax.Array], jax.Array]:
        """Loads what turns a row's sums into its products: the scale and the bias."""
        t, linear, rows = self.t, self.linear, self.linear.matrix.rows
        scale: Any = factor
        if linear.scale is not None:
            scale *= as_float(t.load(linear.scale, self.expert)[0])
        if linear.bias is None:
            return lambda total: total * scale
        bias = as_float(t.load(linear.bias, self.expert * rows + jnp.minimum(row, rows - 1))[0])
        return lambda total: total * scale + bias

    def _first_record(self, tile: Any, column: Any, span: int) -> Word:
        """Past the matrix's end, its last tile or its last columns stand in."""
        tiles, units, _ = self.linear.matrix.words.shape[-3:]
        unit = column >> self.layout.unit.bit_length() - 1
        start = (self.expert * tiles + jnp.minimum(tile, tiles - 1)) * units
        return self.t.each(start + jnp.minimum(unit, units - span // self.layout.unit))

    def _section(self, record: Word, section: int) -> list[Word]:
        return load_section(self.t, self.layout, self.linear.matrix.words, record, section)


@dataclass(frozen=True)
class Output:
    """Where each thread's value goes, and the residual that is there."""

    place: Word
    valid: jax.Array
    residual: jax.Array | None


@dataclass(frozen=True)
class Segment:
    """The matrices that give a range of the output's columns: one, or the two of a gate."""

    t: Threads
    call: Projection  # holding refs
    sources: list[Source]
    first_column: int

    def locate(self, y_row: Any, row: Word, valid: Any) -> Output:
        """No load can pass an earlier store, so locate several outputs before storing any."""
        valid &= row < self.sources[0].linear.matrix.rows
        place = y_row * sum(self.call.outputs) + self.first_column + row
        if self.call.residual is None:
            return Output(place, valid, None)
        (residual,) = self.t.load(self.call.residual, jnp.where(valid, place, 0))
        return Output(place, valid, as_float(residual))

    def store(self, y: Ref, output: Output, products: Sequence[jax.Array]) -> None:
        value = products[0]
        if self.call.gate:
            value = self.call.gate(value, products[1], jnp.exp, jnp.maximum, jnp.minimum)
        if output.residual is not None:
            value += output.residual
        if self.call.as_hidden:
            value *= 1 / HEADROOM
            self.t.store(y, output.place, [self.t.pair(value, value)], where=output.valid, bits=16)
        else:
            self.t.store(y, output.place, [as_word(value)], where=output.valid)


def for_own_segment(
    t: Threads,
    call: Projection,
    grids: Sequence[Ref],
    compute: Callable[[Segment, jax.Array], None],
    *,
    expert: Any,
    block: jax.Array,
    rows: int,
) -> None:
    """Calls compute(segment, first 16-row tile) for the block, which covers `rows` rows."""
    sources = [Source(t, *each, expert) for each in zip(call.linears, grids, strict=True)]
    first_block = first_column = 0
    for i, width in enumerate(call.outputs):
        segment = Segment(t, call, sources if call.gate else [sources[i]], first_column)
        own, blocks = block - first_block, -(-width // rows)
        pl.when((own >= 0) & (own < blocks))(partial(compute, segment, own * (rows // TILE_ROWS)))
        first_block += blocks
        first_column += width
