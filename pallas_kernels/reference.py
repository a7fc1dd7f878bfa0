"""The matmul in plain XLA and float32, which every fast kernel is checked against."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from pallas_kernels.activation import GatedActivation
from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.lanes import TILE_ROWS, Lanes
from pallas_kernels.matrix import Matrix, dequantize_tiles
from pallas_kernels.operands import Linear, RMSNorm, group_by_expert
from pallas_kernels.reference_sizes import DEQUANTIZED_AT_ONCE, EXPERT_TILE

# For one token, a GPU dequantizes inside the sum and stores only the scales, so it can take this
# many times more weights at once.
_GPU_MATVEC_FACTOR = 32


def take_rows(matrix: Matrix, rows: jax.Array) -> jax.Array:
    """Dequantizes the rows int32 [n] of a matrix, and returns float32 [n, columns]."""
    assert isinstance(matrix.layout, Lanes)
    return dequantize_tiles(matrix.layout, matrix.words, rows)[..., 0]


def project(
    x: jax.Array,
    linears: Sequence[Linear],
    live: jax.Array,
    *,
    norm: RMSNorm | None = None,
    gate: GatedActivation | None = None,
    residual: jax.Array | None = None,
    routes: jax.Array | None = None,
) -> jax.Array:
    """Multiplies x by quantized matrices. `ComposedOps.project` describes the arguments."""
    if norm:
        x = norm(x)
    if routes is None:
        products = [_multiply(x, linear.matrix) for linear in linears]
    else:
        products = [
            multiply_by_experts(
                _multiply, x, linear.matrix, routes, live=live[0], tile_rows=EXPERT_TILE
            )
            for linear in linears
        ]
    y = join_products(products, linears, gate, routes)
    return y if residual is None else y + residual


def join_products(
    products: Sequence[jax.Array],
    linears: Sequence[Linear],
    gate: GatedActivation | None,
    routes: jax.Array | None,
) -> jax.Array:
    """Applies each layer's scale and bias to its product, then gates or concatenates them."""
    results = []
    for y, linear in zip(products, linears, strict=True):
        if linear.scale is not None:
            y *= linear.scale if routes is None else linear.scale[routes, None]
        if linear.bias is not None:
            y += linear.bias if routes is None else linear.bias[routes]
        results.append(y)
    if gate:
        return gate.combine(results, jnp.exp, jnp.maximum, jnp.minimum)
    return jnp.concatenate(results, -1)


def _multiply(x: jax.Array, matrix: Matrix) -> jax.Array:
    """Multiplies x [tokens, columns] by a dense matrix, and returns [tokens, rows]."""

    def product(x: jax.Array, piece: Matrix) -> jax.Array:
        assert isinstance(piece.layout, Lanes)
        weights = dequantize_tiles(piece.layout, piece.words)
        if len(x) > 1:
            y = jnp.einsum("mk,tkr->mtr", x, weights, precision=lax.Precision.HIGHEST)
            return y.reshape(len(x), -1)
        return row_major(x[:, None, :, None] * weights).sum(2).reshape(1, -1)

    def on_cpu() -> jax.Array:
        return multiply_in_pieces(product, x, matrix, DEQUANTIZED_AT_ONCE["cpu"])

    def on_gpu() -> jax.Array:
        weights_at_once = DEQUANTIZED_AT_ONCE["gpu"]
        if len(x) == 1:
            weights_at_once *= _GPU_MATVEC_FACTOR
        return multiply_in_pieces(product, x, matrix, weights_at_once)

    return lax.platform_dependent(cpu=on_cpu, default=on_gpu)


def multiply_in_pieces(
    product: Callable[[jax.Array, Matrix], jax.Array],
    x: jax.Array,
    matrix: Matrix,
    weights_at_once: int,
) -> jax.Array:
    """Multiplies by a matrix a few tiles at a time, to bound the memory for dequantized weights.

    `product(x, piece)` returns [len(x), piece.rows].
    """
    # The barrier keeps XLA from dequantizing all matrices at once, long before they are needed.
    if not matrix.pinned:
        x, matrix = lax.optimization_barrier((x, matrix))
    num_tiles = len(matrix.words)
    max_piece_tiles = max(1, weights_at_once // (matrix.columns * TILE_ROWS))
    num_pieces = ceil_div(num_tiles, max_piece_tiles)
    piece_tiles = ceil_div(num_tiles, num_pieces)

    def piece(first_tile: jax.Array | int) -> Matrix:
        shape = (piece_tiles * TILE_ROWS, matrix.columns)
        return Matrix(matrix.fetch(first_tile, piece_tiles), matrix.layout, shape)

    def multiply_piece(i: jax.Array, y: jax.Array) -> jax.Array:
        # Both slices are clamped to the end, so the last piece overlaps the one before.
        part = product(x, piece(i * piece_tiles))
        return lax.dynamic_update_slice_in_dim(y, part, i * piece_tiles * TILE_ROWS, 1)

    if num_pieces == 1:
        return product(x, piece(0))[:, : matrix.rows]
    zeros = zeros_after(x, (len(x), num_tiles * TILE_ROWS))
    return lax.fori_loop(0, num_pieces, multiply_piece, zeros)[:, : matrix.rows]


def row_major(x: jax.Array) -> jax.Array:
    """Fixes x's order in memory. Left to choose, XLA would transpose a whole matrix on a GPU."""
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


def zeros_after(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Zeros that depend on x. XLA would allocate every layer's plain zeros as the step starts."""
    return jnp.broadcast_to(jnp.minimum(jnp.isnan(x.ravel()[0]).astype(jnp.float32), 0), shape)


def multiply_by_experts(
    multiply: Callable[[jax.Array, Matrix], jax.Array],
    x: jax.Array,
    matrix: Matrix,
    routes: jax.Array,
    live: jax.Array,
    tile_rows: int,
) -> jax.Array:
    """Multiplies by one expert after another, each for up to `tile_rows` of its tokens at a time.

    `multiply` is the product with a dense matrix, and `live` is the number of tokens that are not
    padding. Returns [tokens, top_k, rows].
    """
    num_experts = matrix.shape[0]
    x = jnp.broadcast_to(x.reshape(len(x), -1, x.shape[-1]), (*routes.shape, x.shape[-1]))
    x = x.reshape(routes.size, -1)  # a row for each (token, expert) pair

    def fetch_expert(expert: jax.Array) -> Matrix:
        return Matrix(matrix.fetch(expert, 1)[0], matrix.layout, matrix.shape[1:])

    if len(routes) == 1 and routes.size <= EXPERT_TILE // 2:  # one token needs no sorting
        rows = [multiply(x[i : i + 1], fetch_expert(expert)) for i, expert in enumerate(routes[0])]
        return jnp.concatenate(rows)[None]
    tile_size = 1 if routes.size <= num_experts else tile_rows
    experts, counts, pairs = group_by_expert(routes, num_experts, live, tile_size)

    def multiply_expert(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        """Does all the tiles of one expert, so that a pinned expert is copied only once."""
        first_tile, y = carry
        weights = fetch_expert(experts[first_tile])
        end_tile = first_tile + ((experts == experts[first_tile]) & (counts > 0)).sum()

        def multiply_tile(tile: jax.Array, y: jax.Array) -> jax.Array:
            product = multiply(x.at[pairs[tile]].get(mode="clip"), weights)
            return y.at[pairs[tile]].set(product, mode="drop")

        return end_tile, lax.fori_loop(first_tile, end_tile, multiply_tile, y)

    initial = (jnp.int32(0), zeros_after(x, (routes.size, matrix.rows)))
    num_tiles = (counts > 0).sum()
    _, y = lax.while_loop(lambda carry: carry[0] < num_tiles, multiply_expert, initial)
    return y.reshape(*routes.shape, -1)
