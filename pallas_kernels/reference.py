"""Matmul and attention in plain XLA and float32: what every fast kernel is checked against."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from pallas_kernels.activation import GatedActivation
from pallas_kernels.heads import PAGE_SIZE, Heads
from pallas_kernels.lanes import TILE_ROWS, Lanes
from pallas_kernels.matrix import Matrix, decode_tiles
from pallas_kernels.operands import (
    AttentionMetadata,
    HeadNorms,
    KVCache,
    Linear,
    RMSNorm,
    group_by_expert,
)
from pallas_kernels.reference_cache import first_page_seen, is_visible, read_pages, rotate_and_cache
from pallas_kernels.reference_sizes import DECODED_AT_ONCE, EXPERT_TILE, PAGES_AT_ONCE

_EXACT = lax.Precision.HIGHEST


def take_rows(matrix: Matrix, rows: jax.Array) -> jax.Array:
    assert isinstance(matrix.layout, Lanes)
    return decode_tiles(matrix.layout, matrix.words, rows)[..., 0]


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
    """norm(x) times each matrix, side by side or joined by `gate`, plus `residual`.

    Only the first live[0] tokens need a result. With routes [tokens, used] the matrices are stacks
    of experts, the result is [tokens, used, rows], and x may have that `used` axis too. A
    route past the last expert needs no result. Matrices may be in pinned host memory.
    """
    x = norm(x) if norm else x
    if routes is None:
        products = [_multiply(x, linear.matrix) for linear in linears]
    else:
        products = [
            multiply_by_experts(_multiply, x, linear.matrix, routes, live[0], EXPERT_TILE)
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
    """Applies each matrix's scale and bias, then the gate if there is one."""
    results = []
    for y, linear in zip(products, linears, strict=True):
        if linear.scale is not None:
            y *= linear.scale[... if routes is None else (routes, None)]
        if linear.bias is not None:
            y += linear.bias[... if routes is None else routes]
        results.append(y)
    if gate:
        return gate(results[0], results[1], jnp.exp, jnp.maximum, jnp.minimum)
    return jnp.concatenate(results, -1)


def _multiply(x: jax.Array, matrix: Matrix) -> jax.Array:
    def product(x: jax.Array, piece: Matrix) -> jax.Array:
        assert isinstance(piece.layout, Lanes)
        weights = decode_tiles(piece.layout, piece.words)
        if len(x) > 1:
            return jnp.einsum("mk,tkr->mtr", x, weights, precision=_EXACT).reshape(len(x), -1)
        return row_major(x[:, None, :, None] * weights).sum(2).reshape(1, -1)

    def on_cpu() -> jax.Array:
        return in_pieces(product, x, matrix, DECODED_AT_ONCE["cpu"])

    def on_gpu() -> jax.Array:
        # For one row a GPU decodes inside the sum, and stores only the scales.
        return in_pieces(product, x, matrix, DECODED_AT_ONCE["gpu"] * (32 if len(x) == 1 else 1))

    return lax.platform_dependent(cpu=on_cpu, default=on_gpu)


def in_pieces(
    product: Callable[[jax.Array, Matrix], jax.Array],
    x: jax.Array,
    matrix: Matrix,
    weights_at_once: int,
) -> jax.Array:
    """Joins product(x, piece), which is [len(x), piece.rows], over runs of the matrix's tiles."""
    # Keeps XLA from decoding matrices long before they are needed, all at once.
    if not matrix.pinned:
        x, matrix = lax.optimization_barrier((x, matrix))
    tiles = len(matrix.words)
    pieces = -(-tiles // max(1, weights_at_once // (matrix.columns * TILE_ROWS)))
    size = -(-tiles // pieces)

    def piece(first: jax.Array | int) -> Matrix:
        return Matrix(matrix.fetch(first, size), matrix.layout, (size * TILE_ROWS, matrix.columns))

    def add_piece(i: jax.Array, y: jax.Array) -> jax.Array:
        # Both slices stop at the end, so the last piece overlaps the one before.
        part = product(x, piece(i * size))
        return lax.dynamic_update_slice_in_dim(y, part, i * size * TILE_ROWS, 1)

    if pieces == 1:
        return product(x, piece(0))[:, : matrix.rows]
    empty = zeros_after(x, (len(x), tiles * TILE_ROWS))
    return lax.fori_loop(0, pieces, add_piece, empty)[:, : matrix.rows]


def row_major(x: jax.Array) -> jax.Array:
    """Left to choose the order itself, a GPU would first transpose a whole matrix."""
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


def zeros_after(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Zeros that wait for x. XLA would make those of every layer when the step starts."""
    return jnp.broadcast_to(jnp.minimum(jnp.isnan(x.ravel()[0]).astype(jnp.float32), 0), shape)


def multiply_by_experts(
    multiply: Callable[[jax.Array, Matrix], jax.Array],
    x: jax.Array,
    matrix: Matrix,
    routes: jax.Array,
    live: jax.Array,
    tile_rows: int,
) -> jax.Array:
    """One expert after another, each for up to `tile_rows` of its tokens at a time."""
    x = jnp.broadcast_to(x.reshape(len(x), -1, x.shape[-1]), (*routes.shape, x.shape[-1]))
    x = x.reshape(routes.size, -1)

    def one(expert: jax.Array) -> Matrix:
        return Matrix(matrix.fetch(expert, 1)[0], matrix.layout, matrix.shape[1:])

    if len(routes) == 1 and routes.size <= EXPERT_TILE // 2:
        rows = [multiply(x[i : i + 1], one(e)) for i, e in enumerate(routes[0])]
        return jnp.concatenate(rows)[None]
    size = 1 if routes.size <= matrix.shape[0] else tile_rows
    expert, count, pairs = group_by_expert(routes, matrix.shape[0], live, size)

    def add_expert(carried: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        """All the tiles of one expert, so that it crosses the link once."""
        first, y = carried
        own, end = (
            one(expert[first]),
            first + ((expert == expert[first]) & (count > 0)).sum(),
        )

        def add_tile(i: jax.Array, y: jax.Array) -> jax.Array:
            product = multiply(x.at[pairs[i]].get(mode="clip"), own)
            return y.at[pairs[i]].set(product, mode="drop")

        return end, lax.fori_loop(first, end, add_tile, y)

    start, tiles = (jnp.int32(0), zeros_after(x, (routes.size, matrix.rows))), (count > 0).sum()
    _, y = lax.while_loop(lambda carried: carried[0] < tiles, add_expert, start)
    return y.reshape(*routes.shape, -1)


def attend(
    qkv: jax.Array,
    cache: KVCache,
    heads: Heads,
    at: AttentionMetadata,
    sinks: jax.Array | None = None,
    norms: HeadNorms | None = None,
) -> tuple[jax.Array, KVCache]:
    """Norms and turns the heads, caches keys and values, and attends: [tokens, features]."""
    queries, cache = rotate_and_cache(qkv, cache, heads, at, norms)
    first, count, position, sequence = at.tiles.T
    offsets = jnp.arange(at.tile_tokens)
    tokens = jnp.where(offsets < count[:, None], first[:, None] + offsets, len(qkv))
    queries = (
        queries.at[tokens]
        .get(mode="clip")
        .reshape(*tokens.shape, heads.num_kv_heads, -1, heads.head_dim)
    )
    horizon = 0 * position if at.horizons is None else at.horizons[sequence]
    out = _attend_tiles(queries, cache, heads, position, count, horizon, at.pages[sequence], sinks)
    result = zeros_after(out, (len(qkv), heads.num_heads * heads.v_head_dim))
    return result.at[tokens].set(out.reshape(*tokens.shape, -1), mode="drop"), cache


def _attend_tiles(
    queries: jax.Array,
    cache: KVCache,
    heads: Heads,
    position: jax.Array,
    count: jax.Array,
    horizon: jax.Array,
    pages: jax.Array,
    sinks: jax.Array | None,
) -> jax.Array:
    """Online softmax over a few pages at a time, for only as many as the sequences hold."""
    lead, own = queries.shape[:-1], position[:, None] + jnp.arange(queries.shape[1])
    first_page = first_page_seen(position, heads)
    last = jnp.maximum(position + count - 1, horizon)
    needed = jnp.where(count > 0, last // PAGE_SIZE + 1 - first_page, 0).max()

    def absorb(i: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        top, total, out = state
        index = first_page[:, None] + i * PAGES_AT_ONCE + jnp.arange(PAGES_AT_ONCE)
        held = read_pages(cache, jnp.take_along_axis(pages, index, 1, mode="clip"))
        held = jnp.moveaxis(held, 1, 3).reshape(
            len(index), heads.num_kv_heads, heads.planes, -1, heads.head_dim
        )
        seen = (index[..., None] * PAGE_SIZE + jnp.arange(PAGE_SIZE)).reshape(len(index), 1, -1)
        scores = jnp.einsum("ntkgd,nksd->ntkgs", queries, held[:, :, 0], precision=_EXACT)
        visible = is_visible(seen, own[..., None], horizon[:, None, None], heads)[:, :, None, None]
        scores = jnp.where(visible, scores * heads.scale, -jnp.inf)
        # What earlier sequences left in these pages may be anything.
        written = (seen <= last[:, None, None])[..., None]
        values = jnp.where(written, held[:, :, -1, :, -heads.v_head_dim :], 0)
        new_top = jnp.maximum(top, scores.max(-1))
        weights, fade = jnp.exp(scores - new_top[..., None]), jnp.exp(top - new_top)
        mixed = jnp.einsum("ntkgs,nksd->ntkgd", weights, values, precision=_EXACT)
        return new_top, total * fade + weights.sum(-1), out * fade[..., None] + mixed

    top = (
        jnp.full(lead, -1e30) if sinks is None else jnp.broadcast_to(sinks.reshape(lead[2:]), lead)
    )
    start = (
        top,
        jnp.full(lead, float(sinks is not None)),
        zeros_after(queries, (*lead, heads.v_head_dim)),
    )
    _, total, out = lax.fori_loop(0, -(-needed // PAGES_AT_ONCE), absorb, start)
    return out / total[..., None]
