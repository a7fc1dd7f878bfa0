"""Products in the vendor's GEMM: 16-bit operands, float32 sums, and no limit on the range."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.lanes import Lanes
from pallas_kernels.matrix import Matrix, decode_tiles
from pallas_kernels.reference import row_major

_LARGEST_OPERAND = 2.0**15


class Operand(NamedTuple):
    """Stands for values * scale. The scale is the same all along the axis that is summed over."""

    values: jax.Array
    scale: jax.Array | None = None


def to_operand(x: jax.Array, dtype: str, axis: int = -1) -> Operand:
    """Scales each line along `axis` into float16's range. Infinity becomes NaN."""
    if dtype == "float32":
        return Operand(x)
    scale = jnp.maximum(jnp.abs(x).max(axis, keepdims=True), 1e-30) / _LARGEST_OPERAND
    return Operand((x / scale).astype(dtype), scale)


def decoded(matrix: Matrix, dtype: str) -> Operand:
    """The weights [..., rows, columns]."""
    assert isinstance(matrix.layout, Lanes)
    tiles = decode_tiles(matrix.layout, matrix.words)
    if matrix.format.scale.encoding in ("float32", "bfloat16"):
        values, scale = to_operand(tiles, dtype, axis=-2)
    else:
        values, scale = tiles.astype(dtype), None

    def by_rows(x: jax.Array) -> jax.Array:
        rows = row_major(x).swapaxes(-1, -2).reshape(*x.shape[:-3], -1, x.shape[-2])
        return row_major(rows)

    return Operand(by_rows(values), None if scale is None else by_rows(scale))


def gemm(left: Operand, right: Operand, *, transposed: bool = True) -> jax.Array:
    """left [..., m, k] times right: [..., n, k] if it is `transposed`, or else [..., k, n]."""
    y = jnp.einsum(
        "...mk,...nk->...mn" if transposed else "...mk,...kn->...mn",
        left.values,
        right.values,
        precision=lax.Precision.HIGHEST if left.values.dtype == jnp.float32 else None,
        preferred_element_type=jnp.float32,
    )
    if left.scale is not None:
        y *= left.scale
    if right.scale is not None:
        y *= right.scale.swapaxes(-1, -2) if transposed else right.scale
    return y
