"""`reference.project` by the route that suits the number of rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.activation import GatedActivation
from pallas_kernels.gemm import sizes
from pallas_kernels.gemm.matvec import matvec
from pallas_kernels.gemm.products import Operand, decoded, gemm, to_operand
from pallas_kernels.matrix import Matrix
from pallas_kernels.operands import Linear, RMSNorm, group_by_expert
from pallas_kernels.reference import in_pieces, join_products, multiply_by_experts, zeros_after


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
    """`dtype` is that of the GEMM's operands."""
    x = norm(x) if norm else x
    if routes is None:
        products = [_multiply(dtype, x, linear.matrix) for linear in linears]
        y = join_products(products, linears, gate, None)
    else:
        y = _project_experts(dtype, x, linears, gate, routes, live[0])
    return y if residual is None else y + residual


def _multiply(dtype: str, x: jax.Array, matrix: Matrix) -> jax.Array:
    if len(x) > sizes.FUSED_ROWS:
        left = to_operand(x, dtype)
        return in_pieces(
            lambda values, piece: gemm(Operand(values, left.scale), decoded(piece, dtype)),
            left.values,
            matrix,
            sizes.DECODED_AT_ONCE,
        )
    if matrix.pinned:
        return in_pieces(matvec, x, matrix, sizes.DECODED_AT_ONCE)
    return matvec(x, matrix)


def _project_experts(
    dtype: str,
    x: jax.Array,
    linears: Sequence[Linear],
    gate: GatedActivation | None,
    routes: jax.Array,
    live: jax.Array,
) -> jax.Array:
    matrices = [linear.matrix for linear in linears]
    (tokens, used), experts = routes.shape, matrices[0].shape[0]
    is_fused = sizes.experts_are_fused(tokens, used, experts)
    tile = sizes.expert_tile(tokens, used, experts)
    if any(matrix.pinned for matrix in matrices):
        multiply = partial(_multiply, dtype)
        tile = min(tile, sizes.FUSED_ROWS // 2) if is_fused else tile
        products = [multiply_by_experts(multiply, x, m, routes, live, tile) for m in matrices]
    elif is_fused:
        rows = jnp.broadcast_to(x.reshape(tokens, -1, x.shape[-1]), (tokens, used, x.shape[-1]))
        rows = rows.reshape(routes.size, -1)
        products = [matvec(rows, m, routes.ravel()).reshape(tokens, used, -1) for m in matrices]
    else:
        return _grouped(dtype, x, linears, gate, routes, live, tile)
    return join_products(products, linears, gate, routes)


def _grouped(
    dtype: str,
    x: jax.Array,
    linears: Sequence[Linear],
    gate: GatedActivation | None,
    routes: jax.Array,
    live: jax.Array,
    tile: int,
) -> jax.Array:
    """Sorts the rows into tiles of one expert each, and runs the tiles in batched GEMMs."""
    experts, rows, columns = linears[0].matrix.shape
    all_rows = sum(linear.matrix.rows for linear in linears)
    batch = sizes.expert_tiles_at_once(experts, tile, all_rows, columns)
    expert, count, pairs = group_by_expert(routes, experts, live, tile)
    padding = -len(expert) % batch
    expert = jnp.pad(expert, (0, padding)).reshape(-1, batch)
    pairs = jnp.pad(pairs, ((0, padding), (0, 0)), constant_values=routes.size)
    pairs = pairs.reshape(-1, batch, tile)
    inputs = to_operand(x.reshape(-1, columns), dtype)
    pairs_of_an_input = routes.size // len(inputs.values)

    def add_batch(i: jax.Array, y: jax.Array) -> jax.Array:
        sources = pairs[i] // pairs_of_an_input
        left: Operand = jax.tree.map(lambda a: a.at[sources].get(mode="clip"), inputs)
        chosen = (replace(each.matrix, words=each.matrix.words[expert[i]]) for each in linears)
        products = [gemm(left, decoded(m, dtype))[..., : m.rows] for m in chosen]
        result = join_products(products, linears, gate, expert[i][:, None])
        return y.at[pairs[i]].set(result, mode="drop")

    empty = zeros_after(x, (routes.size, rows if gate else all_rows))
    y = lax.fori_loop(0, -(-(count > 0).sum() // batch), add_batch, empty)
    return y.reshape(*routes.shape, -1)
