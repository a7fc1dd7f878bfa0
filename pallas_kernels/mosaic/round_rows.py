"""The `round_rows` kernel, which prepares activations for the tensor cores.

It computes y[i] = norm(x[source_row(i)]), for x of float32 or float16 [any rows, columns]. The
result is float16 [rows, columns], or int8 with a scale for each 32 columns, as llama.cpp's
quantize_q8_1 makes it. Choosing the source rows lets it gather tokens into the order of experts.

Each block takes one row, and its threads stride over the columns.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.fragments import K_STEP
from pallas_kernels.gpu_sizes import WARPS
from pallas_kernels.mosaic.activations import (
    FLOAT16_K_STEP_WORDS,
    INT8_CODE_WORDS,
    INT8_K_STEP_WORDS,
    Activations,
    RowReader,
)
from pallas_kernels.mosaic.half2 import FLOAT32_ROUNDING_BIAS
from pallas_kernels.mosaic.launch import launch, shared_array
from pallas_kernels.mosaic.loops import block_strided_loop
from pallas_kernels.mosaic.threads import Ref, Threads, Word, as_word, as_words

_INT8_MAX = 127
_MIN_MAGNITUDE = 1e-30  # a block of smaller values is quantized to zeros


def round_rows(
    threads: Threads,
    x: Activations,
    *,
    num_rows: int,
    find_source: Callable[[Any, jax.Array], tuple[Any, Any]],
    tables: Any,
    int8: bool,
) -> Activations:
    """Inside the kernel, find_source(tables, i) gives the row of x, and whether row i is needed.

    `tables` is any pytree of arrays. Rows that are not needed are left uninitialized.
    """
    row_words = x.columns // K_STEP * (INT8_K_STEP_WORDS if int8 else FLOAT16_K_STEP_WORDS)

    def body(refs: Any, y: Ref, norm_scratch: Ref) -> None:
        x, tables = refs
        row = lax.axis_index("row")
        source_row, is_needed = find_source(tables, row)

        @pl.when(is_needed)
        def _() -> None:
            reader = RowReader(threads, x, source_row, scratch=norm_scratch, scratch_slot=0)
            row_start = row * row_words
            write_row = _write_int8_row if int8 else _write_float16_row
            write_row(threads, reader, x.columns, y, row_start)

    if int8:
        out_type = jax.ShapeDtypeStruct((num_rows, row_words), jnp.int32)
    else:
        out_type = jax.ShapeDtypeStruct((num_rows, x.columns), jnp.float16)
    rounded = launch(
        threads,
        body,
        "round_rows",
        (x, tables),
        out_type=out_type,
        scratch_types=[shared_array(WARPS)],
        grid={"row": num_rows},
    )
    return Activations(rounded, scale=x.scale if int8 else x.float16_scale)


def _write_float16_row(
    threads: Threads, reader: RowReader, columns: int, y: Ref, row_start: Any
) -> None:
    def write(vector: Word, pairs: Sequence[Word], in_bounds: Any) -> None:
        threads.store(y, row_start + 4 * vector, pairs, where=in_bounds)

    block_strided_loop(threads, columns // 8, reader.read_half2, write)


def _write_int8_row(
    threads: Threads, reader: RowReader, columns: int, y: Ref, row_start: Any
) -> None:
    """A thread takes a chunk of 16 columns, so two neighbouring lanes share a block of 32.

    Word q of a chunk holds columns 2q, 2q + 1, 2q + 8 and 2q + 9, in the order of the weights.
    """

    def read(chunk: Word) -> list[jax.Array]:
        return reader.read_floats(2 * chunk) + reader.read_floats(2 * chunk + 1)

    def write(chunk: Word, values: list[jax.Array], in_bounds: Any) -> None:
        absmax = threads.reduce_lanes(reduce(jnp.maximum, map(jnp.abs, values)), jnp.maximum, 2)
        scale = absmax * (1 / _INT8_MAX)
        inverse_scale = jnp.where(absmax > _MIN_MAGNITUDE, _INT8_MAX / absmax, 0)
        biased = [value * inverse_scale + FLOAT32_ROUNDING_BIAS for value in values]
        code_sum = sum(value - FLOAT32_ROUNDING_BIAS for value in biased)
        block_sum = threads.reduce_lanes(code_sum, jnp.add, 2) * scale

        # Each code is the low byte of its float. They are packed in twos, and then in fours.
        codes = as_words(biased)
        code_pairs = [threads.byte_perm(codes[i], codes[i + 1], 0x0040) for i in range(0, 16, 2)]
        k_step_start = row_start + (chunk >> 2) * INT8_K_STEP_WORDS
        quarter = chunk & 3  # of the k-step
        words = [threads.byte_perm(code_pairs[q], code_pairs[q + 4], 0x5410) for q in range(4)]
        threads.store(y, k_step_start + 4 * quarter, words, where=in_bounds)

        # Quarters 0 and 2 store the two scales, and quarters 1 and 3 the two sums.
        factor = as_word(jnp.where((quarter & 1) == 0, scale, block_sum))
        factor_index = k_step_start + INT8_CODE_WORDS + (quarter & 1) * 2 + (quarter >> 1)
        threads.store(y, factor_index, [factor], where=in_bounds)

    block_strided_loop(threads, columns // 16, read, write, unroll=2)
