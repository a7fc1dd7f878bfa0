"""`reference.project` for the gemm kernels, by the method that suits the number of tokens.

A few tokens take the fused `matvec`. For more, pieces of the matrix are dequantized for the
vendor's GEMM. Tokens for experts are sorted into tiles of one expert each, for batched GEMMs.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.activation import GatedActivation
from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.gemm import sizes
from pallas_kernels.gemm.matvec import matvec
from pallas_kernels.gemm.products import Operand, dequantize_to_operand, gemm, to_operand
from pallas_kernels.matrix import Matrix
from pallas_kernels.operands import Linear, RMSNorm, group_by_expert
from pallas_kernels.reference import (
    join_products,
    multiply_by_experts,
    multiply_in_pieces,
    zeros_after,
)


def project(
    dtype: str,
    x: jax.Array,
    linears: Sequence[Linear],
    live: jax.Array,
    *,
    norm: RMSNorm | None = None,
    gate: GatedActivation | None = None,
    residual: jax.Array | None = None,
    routes: jax.Array | None = None,
) -> jax.Array:
    """`dtype` is the type of the GEMM's operands."""
    if norm:
        x = norm(x)
    if routes is None:
        products = [_multiply(dtype, x, linear.matrix) for linear in linears]
        y = join_products(products, linears, gate, routes=None)
    else:
        y = _project_experts(dtype, x, linears, gate=gate, routes=routes, live_tokens=live[0])
    return y if residual is None else y + residual


def _multiply(dtype: str, x: jax.Array, matrix: Matrix) -> jax.Array:
    if len(x) > sizes.MAX_FUSED_TOKENS:
        scaled_x = to_operand(x, dtype)

        def multiply_piece(values: jax.Array, piece: Matrix) -> jax.Array:
            return gemm(Operand(values, scaled_x.scale), dequantize_to_operand(piece, dtype))

        return multiply_in_pieces(
            multiply_piece, scaled_x.values, matrix, sizes.DEQUANTIZED_AT_ONCE
        )
    if matrix.pinned:  # its pieces are copied from host memory one at a time
        return multiply_in_pieces(matvec, x, matrix, sizes.DEQUANTIZED_AT_ONCE)
    return matvec(x, matrix)


def _project_experts(
    dtype: str,
    x: jax.Array,
    linears: Sequence[Linear],
    *,
    gate: GatedActivation | None,
    routes: jax.Array,
    live_tokens: jax.Array,
) -> jax.Array:
    matrices = [linear.matrix for linear in linears]
    num_tokens, top_k = routes.shape
    num_experts = matrices[0].shape[0]
    is_fused = sizes.experts_are_fused(num_tokens, top_k, num_experts)
    tile_tokens = sizes.expert_tile_tokens(num_tokens, top_k, num_experts)
    if any(matrix.pinned for matrix in matrices):
        # Experts in host memory are copied to the GPU one at a time, for one tile each.
        if is_fused:
            tile_tokens = min(tile_tokens, sizes.MAX_FUSED_TOKENS // 2)
        multiply = partial(_multiply, dtype)
        products = [
            multiply_by_experts(multiply, x, matrix, routes, live_tokens, tile_tokens)
            for matrix in matrices
        ]
    elif is_fused:
        columns = x.shape[-1]
        by_pair = jnp.broadcast_to(x.reshape(num_tokens, -1, columns), (num_tokens, top_k, columns))
        by_pair = by_pair.reshape(routes.size, -1)
        products = [
            matvec(by_pair, matrix, routes.ravel()).reshape(num_tokens, top_k, -1)
            for matrix in matrices
        ]
    else:
        return _grouped_gemm(
            dtype,
            x,
            linears,
            gate=gate,
            routes=routes,
            live_tokens=live_tokens,
            tile_tokens=tile_tokens,
        )
    return join_products(products, linears, gate, routes)


def _grouped_gemm(
    dtype: str,
    x: jax.Array,
    linears: Sequence[Linear],
    *,
    gate: GatedActivation | None,
    routes: jax.Array,
    live_tokens: jax.Array,
    tile_tokens: int,
) -> jax.Array:
    """Sorts the (token, choice) pairs into tiles of one expert each, and runs batches of tiles."""
    num_experts, rows, columns = linears[0].matrix.shape
    num_pairs = routes.size  # as a pair's number this is out of bounds, and marks padding
    total_rows = sum(linear.matrix.rows for linear in linears)
    batch_tiles = sizes.expert_tiles_per_batch(num_experts, tile_tokens, total_rows, columns)
    experts, counts, pairs = group_by_expert(routes, num_experts, live_tokens, tile_tokens)
    padding = -len(experts) % batch_tiles
    experts = jnp.pad(experts, (0, padding)).reshape(-1, batch_tiles)
    pairs = jnp.pad(pairs, ((0, padding), (0, 0)), constant_values=num_pairs)
    pairs = pairs.reshape(-1, batch_tiles, tile_tokens)
    scaled_x = to_operand(x.reshape(-1, columns), dtype)
    pairs_per_x_row = num_pairs // len(scaled_x.values)

    def run_batch(batch: jax.Array, y: jax.Array) -> jax.Array:
        x_rows = pairs[batch] // pairs_per_x_row
        inputs: Operand = jax.tree.map(lambda array: array.at[x_rows].get(mode="clip"), scaled_x)
        products = []
        for linear in linears:
            matrix = replace(linear.matrix, words=linear.matrix.words[experts[batch]])
            products.append(gemm(inputs, dequantize_to_operand(matrix, dtype))[..., : matrix.rows])
        outputs = join_products(products, linears, gate, experts[batch][:, None])
        return y.at[pairs[batch]].set(outputs, mode="drop")

    zeros = zeros_after(x, (num_pairs, rows if gate else total_rows))
    num_batches = ceil_div((counts > 0).sum(), batch_tiles)  # empty tiles come last
    return lax.fori_loop(0, num_batches, run_batch, zeros).reshape(*routes.shape, -1)
