"""Matmul for large steps: the `dequantize` kernel writes float16 weights, and cuBLAS multiplies.

The kernel turns quantized matrices [rows, columns] into one float16 array [all rows, columns].

    grid    (tiles of 16 rows, ranges of columns)
    warp    takes up to 256 columns of the block's 16 rows. It dequantizes them into `mma`
            fragments, and transposes those within each quad, so that it can store 16 bytes at once.

The biases, the gated activation and the residual are left to XLA.
"""

from dataclasses import replace
from itertools import accumulate, product
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.fragments import K_STEP, TILE_ROWS
from pallas_kernels.gpu_sizes import WARPS, largest_divisor
from pallas_kernels.mosaic.activations import HEADROOM
from pallas_kernels.mosaic.half2 import MINUS_ZERO, half2_constant
from pallas_kernels.mosaic.launch import KernelConfig, launch
from pallas_kernels.mosaic.projection import Projection, Segment, dispatch_on_segment
from pallas_kernels.mosaic.threads import Ref, Threads, Word
from pallas_kernels.mosaic.token_tiles import DenseTiling
from pallas_kernels.reference import join_products

_MAX_WARP_COLUMNS = 256


def dequantize_and_gemm(config: KernelConfig, projection: Projection) -> jax.Array:
    """Returns [tokens, output_size]. cuBLAS multiplies the step's padding tokens too."""
    num_tokens = len(projection.x.values)
    float16_config = replace(config, tile=replace(config.tile, int8=False, tokens=8))
    x = DenseTiling(num_tokens).round_activations(float16_config, projection.x, projection.live)

    # cuBLAS always accumulates in float32, but the type in which it stores the products is free.
    product_dtype: Any = jnp.float32
    weight_scale = 1.0
    # A matrix with a scale of its own has large weights, whose products need float32's range.
    if all(linear.scale is None for linear in projection.linears):
        if projection.is_intermediate and x.scale == HEADROOM:
            product_dtype = jnp.float16  # the gate reads them again, so half the bytes pay off
        else:
            weight_scale = x.scale  # folded into the weights, it saves a pass over the result

    matrices = replace(projection, x=x, gate=None, residual=None)
    weights = _dequantize(config.threads, matrices, weight_scale)
    contract_columns = (((1,), (1,)), ((), ()))
    y = lax.dot_general(x.values, weights, contract_columns, preferred_element_type=product_dtype)
    y = y[:num_tokens].astype(jnp.float32) * (x.scale / weight_scale)

    products = jnp.split(y, list(accumulate(matrices.segment_sizes[:-1])), axis=1)
    y = join_products(products, projection.linears, projection.gate, routes=None)
    if projection.residual is not None:
        y += projection.residual
    if projection.is_intermediate:
        return (y * (1 / HEADROOM)).astype(jnp.float16)
    return y


def _dequantize(threads: Threads, projection: Projection, scale: float) -> jax.Array:
    """The projection's matrices times `scale`, one below the other, as float16.

    The kernel never reads x. Having it as an operand keeps XLA from dequantizing the weights of
    every layer at the start of the step.
    """
    columns, record_columns = projection.x.columns, projection.record_columns
    warp_records = largest_divisor(columns // record_columns, _MAX_WARP_COLUMNS // record_columns)
    warp_columns = warp_records * record_columns

    def body(refs: Any, y: Ref) -> None:
        projection, codebooks = refs
        thread = threads.index()
        first_column = (lax.axis_index("columns") * WARPS + (thread >> 5)) * warp_columns

        def store_k_step(
            segment: Segment, row_tile: jax.Array, k_step: int, pairs: list[Word]
        ) -> None:
            num_rows = segment.loaders[0].linear.matrix.rows
            for row_half in range(2):
                row = row_tile * TILE_ROWS + row_half * 8 + (thread >> 2 & 7)
                in_bounds = (row < num_rows) & (first_column < columns)
                start = (segment.output_offset + row) * (columns // 2) + (first_column >> 1)
                row_pairs = pairs[row_half::2]  # one from each run of eight columns
                for octet in (0, 4):
                    index = start + k_step * (K_STEP // 2) + 4 * (octet + (thread & 3))
                    words = _transpose_in_quad(threads, row_pairs[octet : octet + 4])
                    threads.store(y, index, words, where=in_bounds)

        def compute(segment: Segment, row_tile: jax.Array) -> None:
            (loader,) = segment.loaders
            dequantizers = map(
                loader.dequantizer, loader.load(row_tile, first_column, warp_columns)
            )
            k_steps = product(dequantizers, range(loader.layout.k_steps_per_record))
            for k_step, (dequantizer, index_in_record) in enumerate(k_steps):
                pairs = dequantizer.float16_fragments(index_in_record)
                if scale != 1:
                    pairs = [threads.half2_fma(x, half2_constant(scale), MINUS_ZERO) for x in pairs]
                store_k_step(segment, row_tile, k_step, pairs)

        dispatch_on_segment(
            threads,
            projection,
            codebooks,
            compute,
            expert=0,
            row_block=lax.axis_index("rows"),
            block_rows=TILE_ROWS,
        )

    return launch(
        threads,
        body,
        "dequantize",
        (projection, projection.codebooks()),
        out_type=jax.ShapeDtypeStruct((projection.output_size, columns), jnp.float16),
        grid={
            "rows": projection.num_row_blocks(TILE_ROWS),
            "columns": ceil_div(columns, warp_columns * WARPS),
        },
    )


def _transpose_in_quad(threads: Threads, words: list[Word]) -> list[Word]:
    """Gives lane q of a quad word q from each of its four lanes: eight neighbouring weights."""
    words = list(words)
    for lane_mask in (1, 2):
        is_upper_lane = (threads.index() & lane_mask) != 0
        for low in range(4):
            if low & lane_mask:
                continue
            high = low | lane_mask
            sent = jnp.where(is_upper_lane, words[low], words[high])
            received = threads.shuffle_xor(sent, lane_mask)
            words[low] = jnp.where(is_upper_lane, received, words[low])
            words[high] = jnp.where(is_upper_lane, words[high], received)
    return words
