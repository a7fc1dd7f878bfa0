"""Matrix products in the vendor's GEMM, with float16 operands and float32 accumulation.

Operands carry a scale for each row, so that float16's narrow range limits nothing.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.lanes import Lanes
from pallas_kernels.matrix import Matrix, dequantize_tiles
from pallas_kernels.reference import row_major

_SCALED_MAX = 2.0**15  # the largest magnitude in a scaled row
_MIN_ABSMAX = 1e-30  # keeps a row of zeros from being divided by zero


class Operand(NamedTuple):
    """The matrix values * scale. The scale is constant along the axis that is summed over."""

    values: jax.Array
    scale: jax.Array | None = None


def to_operand(x: jax.Array, dtype: str, axis: int = -1) -> Operand:
    """Scales x into float16's range, by its absolute maximum along `axis`. Infinity becomes NaN."""
    if dtype == "float32":
        return Operand(x)
    scale = jnp.maximum(jnp.abs(x).max(axis, keepdims=True), _MIN_ABSMAX) / _SCALED_MAX
    return Operand((x / scale).astype(dtype), scale)


def dequantize_to_operand(matrix: Matrix, dtype: str) -> Operand:
    """The weights as [..., rows, columns], with the rows padded to whole tiles."""
    assert isinstance(matrix.layout, Lanes)
    tiles = dequantize_tiles(matrix.layout, matrix.words)  # [..., tiles, columns, rows of a tile]
    if matrix.format.scale.encoding in ("float32", "bfloat16"):  # these can exceed float16's range
        values, scale = to_operand(tiles, dtype, axis=-2)
    else:
        values = tiles.astype(dtype)
        scale = None

    def tiles_to_rows(x: jax.Array) -> jax.Array:
        rows = row_major(x).swapaxes(-1, -2).reshape(*x.shape[:-3], -1, x.shape[-2])
        return row_major(rows)

    return Operand(tiles_to_rows(values), None if scale is None else tiles_to_rows(scale))


def gemm(left: Operand, right: Operand, *, transposed: bool = True) -> jax.Array:
    """left [..., m, k] times right, which is [..., n, k] if `transposed`, and else [..., k, n]."""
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
