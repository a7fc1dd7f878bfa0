"""A few rows times a quantized matrix, as one fusion that stores no weights.

XLA fuses by a cost model, and tends to store whatever several elements share. So nothing that comes
from the weights is broadcast: each use of a word gathers it again, and the compiler merges those
loads later. A thread takes one group of one row, and a warp's threads read neighbouring words.
"""

from __future__ import annotations

import operator
from functools import reduce

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.lanes import TILE_ROWS, Lanes
from pallas_kernels.matrix import Matrix, read_records, unpack_blocks
from pallas_kernels.reference import row_major

_UNROLLED = 8  # XLA fuses one sum into another only if it has fewer than 16 terms
# Blocks of threads, each for one tile of rows. With fewer on a large card, XLA stores the terms.
_BLOCKS_WANTED = 4096
_MOST_SPLITS = 16
_SHORTEST_SPLIT = 32  # terms


def matvec(x: jax.Array, matrix: Matrix, experts: jax.Array | None = None) -> jax.Array:
    """x [m, columns] to [m, rows], in float32. Row i of x takes experts[i] of a stack."""
    if experts is None:
        # A tile's products with all rows run side by side, so its words come from memory once.
        tiles = lax.broadcasted_iota(jnp.int32, (len(matrix.words), len(x)), 0)
        sums = _sum_terms(_terms(x, matrix, tiles)).swapaxes(0, 1)
    else:
        sums = _sum_terms(_terms(x[:, None], matrix, jnp.minimum(experts, len(matrix.words) - 1)))
    return sums.reshape(len(x), -1)[:, : matrix.rows]


def _terms(x: jax.Array, matrix: Matrix, index: jax.Array) -> jax.Array:
    """Each group's share of each product with words[index]: [..., blocks, groups, 32 rows]."""
    layout = matrix.layout
    assert isinstance(layout, Lanes)

    def read(start: int, stop: int, size: int, uses: int) -> jax.Array:
        # XLA would turn a broadcast into a copy of these bytes, and broadcast that.
        repeated = jnp.broadcast_to(index[..., None], (*index.shape, uses))
        words = matrix.words.at[repeated].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return read_records(jnp.moveaxis(words, index.ndim, -2), start, stop, size)

    levels, factors = unpack_blocks(layout, read)
    if levels is None:
        return factors[0] * lax.optimization_barrier(x)[..., None, None]
    x = x.reshape(*x.shape[:-1], *levels.shape[-4:-1], 1)
    # Stored first, or every thread would repeat whatever made x.
    x, group_sums = lax.optimization_barrier((x, x.sum(-2) if layout.format.minimum else None))
    parts = layout.format.group // _UNROLLED
    pairs = zip(jnp.split(levels, parts, -2), jnp.split(x, parts, -2), strict=True)
    terms = reduce(operator.add, (a * b for a, b in pairs)).sum(-2) * factors[0]
    return terms if group_sums is None else terms + factors[1] * group_sums


def _sum_terms(terms: jax.Array) -> jax.Array:
    """Splits the columns too, where the rows alone would leave most of a GPU idle."""
    *lead, blocks, groups, _ = terms.shape
    count, busy = blocks * groups, lead[0] * lead[1]
    most = max(1, min(_MOST_SPLITS, count // _SHORTEST_SPLIT, _BLOCKS_WANTED // busy))
    splits = max(n for n in range(1, most + 1) if count % n == 0)
    sums = row_major(terms.reshape(*lead, splits, -1, TILE_ROWS)).sum(-2)
    # Whatever uses the product adds the splits up, so that takes no launch of its own.
    sums = lax.optimization_barrier(row_major(sums))
    return reduce(operator.add, (sums[:, :, i] for i in range(splits)))
