"""What all matmul kernels share: their operands, the choice of a block's matrices, the epilogue."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.activation import GatedActivation
from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.fragments import TILE_ROWS, fragments
from pallas_kernels.mosaic.activations import HEADROOM, Activations
from pallas_kernels.mosaic.dequantize import codebook_for
from pallas_kernels.mosaic.threads import Ref, Threads, Word, as_word
from pallas_kernels.mosaic.weight_loader import WeightLoader
from pallas_kernels.operands import Linear


def common_record_columns(linears: Sequence[Linear]) -> int:
    """The fewest columns that are whole records in each of these matrices."""
    return max(fragments(linear.matrix.format).record_columns for linear in linears)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Projection:
    """The operands of a fused matmul: y = combine(x @ W.T * scale + bias for each W) + residual.

    Without `gate`, the products are concatenated, as for Q, K and V, and each is one *segment* of
    the output. With it, the gate and up products are combined into a single segment, or the
    one product of an ungated network is activated.
    """

    x: Activations
    linears: Sequence[Linear]
    live: jax.Array
    residual: jax.Array | None = None
    gate: GatedActivation | None = field(default=None, metadata={"static": True})
    # The result only feeds the down projection, so it is stored as float16, divided by HEADROOM.
    is_intermediate: bool = field(default=False, metadata={"static": True})

    @property
    def segment_sizes(self) -> list[int]:
        linears = self.linears[:1] if self.gate else self.linears
        return [linear.matrix.rows for linear in linears]

    @property
    def matrices_per_segment(self) -> int:
        return len(self.linears) if self.gate else 1

    @property
    def output_size(self) -> int:
        return sum(self.segment_sizes)

    @property
    def record_columns(self) -> int:
        return common_record_columns(self.linears)

    def num_row_blocks(self, block_rows: int) -> int:
        """The blocks that cover the output. No block spans two segments."""
        return sum(ceil_div(size, block_rows) for size in self.segment_sizes)

    def output_type(self, *leading_shape: int) -> jax.ShapeDtypeStruct:
        dtype = jnp.float16 if self.is_intermediate else jnp.float32
        return jax.ShapeDtypeStruct((*leading_shape, self.output_size), dtype)

    def codebooks(self) -> list[jax.Array | None]:
        return [codebook_for(linear.matrix.format) for linear in self.linears]


@dataclass(frozen=True)
class ScaleAndBias:
    """Turns the accumulator of one weight row into that row's product."""

    scale: Any
    bias: jax.Array | None

    def apply(self, acc: jax.Array) -> jax.Array:
        scaled = acc * self.scale
        return scaled if self.bias is None else scaled + self.bias


@dataclass(frozen=True)
class OutputElement:
    """The element of y that each thread writes, and the residual to add to it."""

    index: Word
    is_valid: jax.Array
    residual: jax.Array | None


@dataclass(frozen=True)
class Segment:
    """One segment of the output inside a kernel: its one or two matrices, and its epilogue."""

    threads: Threads
    projection: Projection  # holds refs
    loaders: list[WeightLoader]
    output_offset: int  # the segment's first feature in a row of y

    def load_scales_and_biases(self, row: Word, x_scale: float) -> list[ScaleAndBias]:
        """One for each matrix. `x_scale` is what the activations still have to be multiplied by."""
        results = []
        for loader in self.loaders:
            linear, num_rows = loader.linear, loader.linear.matrix.rows
            scale: Any = x_scale
            if linear.scale is not None:
                scale *= self.threads.load_float(linear.scale, loader.expert)
            bias = None
            if linear.bias is not None:
                index = loader.expert * num_rows + jnp.minimum(row, num_rows - 1)
                bias = self.threads.load_float(linear.bias, index)
            results.append(ScaleAndBias(scale, bias))
        return results

    def prepare_output(self, y_row: Any, row: Word, is_valid: Any) -> OutputElement:
        """Finds the element for a row of y and a weight row, and loads its residual.

        The compiler moves no load above a store, so prepare several elements before storing any.
        """
        is_valid &= row < self.loaders[0].linear.matrix.rows
        index = y_row * self.projection.output_size + self.output_offset + row
        if self.projection.residual is None:
            return OutputElement(index, is_valid, None)
        residual = self.threads.load_float(self.projection.residual, jnp.where(is_valid, index, 0))
        return OutputElement(index, is_valid, residual)

    def store(self, y: Ref, output: OutputElement, products: Sequence[jax.Array]) -> None:
        """Applies the gate and the residual to the matrices' products, and writes the element."""
        threads, projection = self.threads, self.projection
        value = products[0]
        if projection.gate:
            value = projection.gate.combine(products, jnp.exp, jnp.maximum, jnp.minimum)
        if output.residual is not None:
            value += output.residual
        if projection.is_intermediate:
            value *= 1 / HEADROOM
            rounded = threads.pack_half2(value, value)
            threads.store(y, output.index, [rounded], where=output.is_valid, bits=16)
        else:
            threads.store(y, output.index, [as_word(value)], where=output.is_valid)


def apply_scales_and_biases(
    factors: Sequence[ScaleAndBias], accs: Sequence[jax.Array]
) -> list[jax.Array]:
    return [factor.apply(acc) for factor, acc in zip(factors, accs, strict=True)]


def dispatch_on_segment(
    threads: Threads,
    projection: Projection,
    codebooks: Sequence[Ref],
    compute: Callable[[Segment, jax.Array], None],
    *,
    expert: Any,
    row_block: jax.Array,
    block_rows: int,
) -> None:
    """Calls compute(segment, first 16-row tile) for the segment that this block belongs to.

    Matrices may differ in weight type, so the kernel gets a separate branch for each segment.
    """
    loaders = [
        WeightLoader(threads, linear, codebook, expert)
        for linear, codebook in zip(projection.linears, codebooks, strict=True)
    ]
    first_block = 0
    output_offset = 0
    for i, size in enumerate(projection.segment_sizes):
        segment_loaders = loaders if projection.gate else [loaders[i]]
        segment = Segment(threads, projection, segment_loaders, output_offset)
        num_blocks = ceil_div(size, block_rows)
        block_in_segment = row_block - first_block
        is_in_segment = (block_in_segment >= 0) & (block_in_segment < num_blocks)
        first_row_tile = block_in_segment * (block_rows // TILE_ROWS)
        pl.when(is_in_segment)(partial(compute, segment, first_row_tile))
        first_block += num_blocks
        output_offset += size
