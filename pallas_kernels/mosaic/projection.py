"""What the two matmul kernels share: their operands, a block's matrices, and the epilogue."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.fragments import TILE_ROWS, Fragments, fragments
from pallas_kernels.gate import Gate
from pallas_kernels.mosaic.decoding import Record, grid_pairs, load_section
from pallas_kernels.mosaic.threads import Ref, Threads, Word, as_float, as_word
from pallas_kernels.operands import Linear

Loaded = list[list[list[Word]]]  # [record][section][word]
Weights = list[tuple[Linear, Any]]  # each with the table of its grid, if it has one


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
        sections = range(len(self.layout.sections))
        return [
            [self._section(record, i) for i in sections]
            for record in self._records(tile, column, span)
        ]

    def decode(self, loaded: Loaded, tile: Any, next_column: Any) -> Iterator[list[Word]]:
        """Yields the operands of each 64 columns in `loaded`.

        As soon as words are used up, it loads those from `next_column` on in their place.
        """
        following = self._records(tile, next_column, len(loaded) * self.layout.unit)
        for sections, next_record in zip(loaded, following, strict=True):
            record = Record(self.t, self.layout, sections, self.grid)
            sections[0] = self._section(next_record, 0)
            for step in range(len(sections) - 1):
                operands = record.operands(step)
                sections[step + 1] = self._section(next_record, step + 1)
                yield operands

    def _records(self, tile: Any, column: Any, span: int) -> list[Word]:
        """Past the matrix's end, its last tile or its last columns stand in."""
        tiles, units, _ = self.linear.matrix.words.shape[-3:]
        count, unit = span // self.layout.unit, column >> self.layout.unit.bit_length() - 1
        start = (self.expert * tiles + jnp.minimum(tile, tiles - 1)) * units
        first = self.t.each(start + jnp.minimum(unit, units - count))
        return [first + i for i in range(count)]

    def _section(self, record: Word, section: int) -> list[Word]:
        return load_section(self.t, self.layout, self.linear.matrix.words, record, section)

    def finisher(self, row: Word, with_bias: Any = 1) -> Callable[[jax.Array], jax.Array]:
        """Loads what turns a row's sums into its products: the scale and the bias."""
        t, linear, rows = self.t, self.linear, self.linear.matrix.rows
        scale = 1.0 if linear.scale is None else as_float(t.load(linear.scale, self.expert)[0])
        if linear.bias is None:
            return lambda total: total * scale
        bias = as_float(t.load(linear.bias, self.expert * rows + jnp.minimum(row, rows - 1))[0])
        return lambda total: total * scale + bias * with_bias


@dataclass(frozen=True)
class Segment:
    """The matrices that give a range of the output's columns: one, or the two of a gate."""

    sources: list[Source]
    gate: Gate | None
    first_column: int

    @property
    def rows(self) -> int:
        return self.sources[0].linear.matrix.rows

    def finish(
        self, sums: Sequence[jax.Array], y: Ref, residual: Ref, y_row: Any, row: Word, valid: Any
    ) -> None:
        """Stores one output for each thread, from the sums of each matrix with their biases."""
        t = self.sources[0].t
        value = sums[0]
        if self.gate:
            value = self.gate(value, sums[1], jnp.exp, jnp.maximum, jnp.minimum)
        valid &= row < self.rows
        place = y_row * y.shape[-1] + self.first_column + row
        if residual is not None:
            value += as_float(t.load(residual, jnp.where(valid, place, 0))[0])
        if y.dtype == jnp.float16:
            t.store(y, place, [t.pair(value, value)], where=valid, bits=16)
        else:
            t.store(y, place, [as_word(value)], where=valid)


def with_grids(linears: Sequence[Linear]) -> Weights:
    return [(linear, grid_pairs(linear.matrix.format)) for linear in linears]


def output_type(linears: Sequence[Linear], gate: Gate | None) -> tuple[int, Any]:
    """The output's width and dtype. A gate's goes into another matmul, which wants float16."""
    if gate:
        return linears[0].matrix.rows, jnp.float16
    return sum(linear.matrix.rows for linear in linears), jnp.float32


def largest_unit(linears: Sequence[Linear]) -> int:
    return max(fragments(linear.matrix.format).unit for linear in linears)


def block_counts(linears: Sequence[Linear], gate: Gate | None, rows: int) -> list[int]:
    return [-(-linear.matrix.rows // rows) for linear in linears[: 1 if gate else None]]


def for_own_segment(
    t: Threads,
    weights: Weights,
    gate: Gate | None,
    expert: Any,
    block: jax.Array,
    rows: int,
    compute: Callable[[Segment, jax.Array], None],
) -> None:
    """Calls compute(segment, first 16-row tile) for the block, which covers `rows` rows."""
    sources, linears = [Source(t, *each, expert) for each in weights], [each[0] for each in weights]
    first_block = first_column = 0
    for i, blocks in enumerate(block_counts(linears, gate, rows)):
        segment = Segment(sources if gate else [sources[i]], gate, first_column)
        own = block - first_block
        pl.when((own >= 0) & (own < blocks))(partial(compute, segment, own * (rows // TILE_ROWS)))
        first_block, first_column = first_block + blocks, first_column + segment.rows


def run_with(
    t: Threads, body: Callable[..., None], name: str, operands: Any, **options: Any
) -> Any:
    """Launches body(operands as refs, *outputs, *scratch). `operands` may be any pytree."""
    leaves, tree = jax.tree.flatten(operands)

    def flat(*refs: Ref) -> None:
        body(jax.tree.unflatten(tree, refs[: len(leaves)]), *refs[len(leaves) :])

    return t.kernel(flat, name, **options)(*leaves)
