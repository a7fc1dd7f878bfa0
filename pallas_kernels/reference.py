"""Matmul and attention in plain XLA and float32: what every fast kernel is checked against."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from pallas_kernels.gate import Gate
from pallas_kernels.heads import CACHE_BLOCK, PAGE, Heads
from pallas_kernels.lanes import TILE_ROWS, Lanes
from pallas_kernels.matrix import Matrix, decode_tiles
from pallas_kernels.operands import (
    Cache,
    HeadNorms,
    Linear,
    Norm,
    Positions,
    group_by_expert,
)
from pallas_kernels.reference_sizes import DECODED_AT_ONCE, EXPERT_TILE, FUSED_ROWS, PAGES_AT_ONCE

_EXACT = lax.Precision.HIGHEST


def take_rows(matrix: Matrix, rows: jax.Array) -> jax.Array:
    assert isinstance(matrix.layout, Lanes)
    return decode_tiles(matrix.layout, matrix.words, rows)[..., 0]


def project(
    x: jax.Array,
    linears: Sequence[Linear],
    live: jax.Array,
    *,
    norm: Norm | None = None,
    gate: Gate | None = None,
    residual: jax.Array | None = None,
    routes: jax.Array | None = None,
) -> jax.Array:
    """norm(x) times each matrix, side by side or joined by `gate`, plus `residual`.

    Only the first live[0] tokens need a result. With routes [tokens, used] the matrices are stacks
    of experts, the result is [tokens, used, rows], and x may have that `used` axis too. A
    route past the last expert needs no result. Matrices may be in pinned host memory.
    """
    x = norm(x) if norm else x
    products = []
    for linear in linears:
        if routes is None:
            y = _multiply(x, linear.matrix)
        else:
            y = _multiply_routed(x, linear.matrix, routes, live[0])
        if linear.scale is not None:
            y *= linear.scale[... if routes is None else (routes, None)]
        if linear.bias is not None:
            y += linear.bias[... if routes is None else routes]
        products.append(y)
    if gate:
        y = gate(products[0], products[1], jnp.exp, jnp.maximum, jnp.minimum)
    else:
        y = jnp.concatenate(products, -1)
    return y if residual is None else y + residual


def _multiply(x: jax.Array, matrix: Matrix) -> jax.Array:
    layout, tiles = matrix.layout, len(matrix.words)
    assert isinstance(layout, Lanes)
    # Keeps XLA from decoding matrices long before they are needed, all at once.
    if not matrix.pinned:
        x, matrix = lax.optimization_barrier((x, matrix))

    def product(words: jax.Array) -> jax.Array:
        weights = decode_tiles(layout, words)
        if len(x) > 1:
            return jnp.einsum("mk,tkr->mtr", x, weights, precision=_EXACT)
        # Left to choose the order itself, a GPU would first transpose the whole matrix.
        return with_layout_constraint(x[:, None, :, None] * weights, Layout((0, 1, 2, 3))).sum(2)

    def in_pieces(weights_at_once: float) -> jax.Array:
        size = int(min(tiles, max(1, weights_at_once / (matrix.columns * TILE_ROWS))))
        if size == tiles:
            return product(matrix.fetch(0, size)).reshape(len(x), -1)[:, : matrix.rows]

        def add_piece(i: jax.Array, y: jax.Array) -> jax.Array:
            # Both slices stop at the end, so the last piece overlaps the one before.
            piece = product(matrix.fetch(i * size, size))
            return lax.dynamic_update_slice_in_dim(y, piece, i * size, 1)

        empty = _zeros_after(x, (len(x), tiles, TILE_ROWS))
        y = lax.fori_loop(0, -(-tiles // size), add_piece, empty)
        return y.reshape(len(x), -1)[:, : matrix.rows]

    def on_gpu() -> jax.Array:
        # For one row a GPU decodes inside the sum and stores only the scales, which beats
        # storing the weights even if each of a few rows has to read them again.
        if 1 < len(x) <= FUSED_ROWS and not matrix.pinned:
            return jnp.concatenate([_multiply(row[None], matrix) for row in x])
        return in_pieces(DECODED_AT_ONCE["gpu"] * (32 if len(x) == 1 else 1))

    return lax.platform_dependent(cpu=partial(in_pieces, DECODED_AT_ONCE["cpu"]), default=on_gpu)


def _zeros_after(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Zeros that wait for x. XLA would make those of every layer when the step starts."""
    return jnp.broadcast_to(jnp.minimum(jnp.isnan(x.ravel()[0]).astype(jnp.float32), 0), shape)


def _multiply_routed(x: jax.Array, matrix: Matrix, routes: jax.Array, live: jax.Array) -> jax.Array:
    x = jnp.broadcast_to(x.reshape(len(x), -1, x.shape[-1]), (*routes.shape, x.shape[-1]))
    x = x.reshape(routes.size, -1)

    def one(expert: jax.Array) -> Matrix:
        return Matrix(matrix.fetch(expert, 1)[0], matrix.layout, matrix.shape[1:])

    if len(routes) == 1 and routes.size <= EXPERT_TILE // 2:
        rows = [_multiply(x[i : i + 1], one(e)) for i, e in enumerate(routes[0])]
        return jnp.concatenate(rows)[None]
    size = 1 if routes.size <= matrix.shape[0] else EXPERT_TILE
    expert, count, pairs = group_by_expert(routes, matrix.shape[0], live, size)

    def add_expert(carried: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        """All the tiles of one expert, so that it crosses the link once."""
        first, y = carried
        own, end = (
            one(expert[first]),
            first + ((expert == expert[first]) & (count > 0)).sum(),
        )

        def add_tile(i: jax.Array, y: jax.Array) -> jax.Array:
            product = _multiply(x.at[pairs[i]].get(mode="clip"), own)
            return y.at[pairs[i]].set(product, mode="drop")

        return end, lax.fori_loop(first, end, add_tile, y)

    start, tiles = (jnp.int32(0), _zeros_after(x, (routes.size, matrix.rows))), (count > 0).sum()
    _, y = lax.while_loop(lambda carried: carried[0] < tiles, add_expert, start)
    return y.reshape(*routes.shape, -1)


def attend(
    qkv: jax.Array,
    cache: Cache,
    heads: Heads,
    at: Positions,
    sinks: jax.Array | None = None,
    norms: HeadNorms | None = None,
) -> tuple[jax.Array, Cache]:
    """Norms and turns the heads, caches keys and values, and attends: [tokens, features]."""
    split = qkv.reshape(len(qkv), -1, heads.size)
    queries, keys, values = jnp.split(split, [heads.queries, heads.queries + heads.keys], 1)
    if norms:
        queries, keys = norms[0](queries), norms[1](keys)
        values = Norm(jnp.ones(1), norms[1].epsilon)(values) if heads.normed_values else values
    cos, sin, partners = at.cos[:, None], at.sin[:, None], np.array(heads.partners)
    queries, keys = (x * cos + x[..., partners] * sin for x in (queries, keys))
    cache = _write(cache, jnp.stack([keys, values][: heads.planes], 2), at)

    first, count, position, sequence = at.tiles.T
    offsets = jnp.arange(at.tile_tokens)
    tokens = jnp.where(offsets < count[:, None], first[:, None] + offsets, len(qkv))
    queries = queries.at[tokens].get(mode="clip").reshape(*tokens.shape, heads.keys, -1, heads.size)
    horizon = 0 * position if at.horizons is None else at.horizons[sequence]
    out = _attend_tiles(queries, cache, heads, position, count, horizon, at.pages[sequence], sinks)
    result = _zeros_after(out, (len(qkv), heads.queries * heads.value_size))
    return result.at[tokens].set(out.reshape(*tokens.shape, -1), mode="drop"), cache


def _attend_tiles(
    queries: jax.Array,
    cache: Cache,
    heads: Heads,
    position: jax.Array,
    count: jax.Array,
    horizon: jax.Array,
    pages: jax.Array,
    sinks: jax.Array | None,
) -> jax.Array:
    """Online softmax over a few pages at a time, for only as many as the sequences hold."""
    lead, own = queries.shape[:-1], position[:, None] + jnp.arange(queries.shape[1])
    first_page = jnp.maximum(position - heads.window + 1, 0) // PAGE * bool(heads.window)
    last = jnp.maximum(position + count - 1, horizon)
    needed = jnp.where(count > 0, last // PAGE + 1 - first_page, 0).max()

    def absorb(i: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        top, total, out = state
        index = first_page[:, None] + i * PAGES_AT_ONCE + jnp.arange(PAGES_AT_ONCE)
        held = _read(cache, jnp.take_along_axis(pages, index, 1, mode="clip"))
        held = jnp.moveaxis(held, 1, 3).reshape(
            len(index), heads.keys, heads.planes, -1, heads.size
        )
        seen = (index[..., None] * PAGE + jnp.arange(PAGE)).reshape(len(index), 1, -1)
        age = (own[..., None] - seen)[:, :, None, None]
        scores = jnp.einsum("ntkgd,nksd->ntkgs", queries, held[:, :, 0], precision=_EXACT)
        reach = (jnp.maximum(own, horizon[:, None])[..., None] >= seen)[:, :, None, None]
        visible = reach & (age < (heads.window or 2**30))
        scores = jnp.where(visible, scores * heads.scale, -jnp.inf)
        # What earlier sequences left in these pages may be anything.
        written = (seen <= last[:, None, None])[..., None]
        values = jnp.where(written, held[:, :, -1, :, -heads.value_size :], 0)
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
        _zeros_after(queries, (*lead, heads.value_size)),
    )
    _, total, out = lax.fori_loop(0, -(-needed // PAGES_AT_ONCE), absorb, start)
    return out / total[..., None]


def _write(cache: Cache, rows: jax.Array, at: Positions) -> Cache:
    """Stores rows [tokens, key heads, planes, size]."""
    page = jnp.where(jnp.arange(len(rows)) < at.live[0], at.slots // PAGE, len(cache.data))
    offset = at.slots % PAGE
    if cache.scales is not None:
        blocks, half = rows.reshape(*rows.shape[:-1], -1, CACHE_BLOCK), 1 << cache.kind.bits - 1
        low, high = blocks.min(-1), blocks.max(-1)
        scale = (jnp.where(high > -low, high, low) / -half).astype(jnp.float16)
        divisor = jnp.where(scale == 0, 1, scale)[..., None]
        codes = jnp.clip(jnp.round(blocks / divisor), -half, half - 1).astype(jnp.int8)
        if cache.kind.bits == 4:
            codes = codes[..., : CACHE_BLOCK // 2] & 15 | codes[..., CACHE_BLOCK // 2 :] << 4
        rows = codes.reshape(*rows.shape[:-1], -1)
        cache = replace(cache, scales=cache.scales.at[page, ..., offset].set(scale, mode="drop"))
    else:
        largest = float(jnp.finfo(cache.data.dtype).max)
        rows = jnp.clip(rows, -largest, largest).astype(cache.data.dtype)
    return replace(cache, data=cache.data.at[page, :, :, offset].set(rows, mode="drop"))


def _read(cache: Cache, pages: jax.Array) -> jax.Array:
    """float32 [*pages.shape, key heads, planes, PAGE, size]."""
    data = cache.data[pages]
    if cache.scales is None:
        return data.astype(jnp.float32)
    scales = cache.scales[pages].swapaxes(-1, -2).astype(jnp.float32)
    codes = data.reshape(*scales.shape, -1)
    if cache.kind.bits == 4:
        codes = jnp.concatenate([codes << 4 >> 4, codes >> 4], -1)
    return (codes * scales[..., None]).reshape(*data.shape[:-1], math.prod(codes.shape[-2:]))
