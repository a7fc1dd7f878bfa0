"""A few tokens times a quantized matrix, written so that XLA makes one kernel of it.

It computes x [tokens, columns] times weights [rows, columns], in float32, and never stores a
dequantized weight. In the kernel that XLA generates, a block takes one tile of 32 rows, a thread
takes one quantization group of one row at a time, and a warp's lanes read neighbouring words.

XLA fuses by a cost model, and tends to store whatever several elements share. So nothing that comes
from the weights is broadcast: each use of a word gathers it again, and the compiler merges those
loads later.
"""

import operator
from functools import reduce

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gpu_sizes import largest_divisor
from pallas_kernels.lanes import TILE_ROWS, Lanes
from pallas_kernels.matrix import Matrix, read_records, unpack_blocks
from pallas_kernels.reference import row_major

_INNER_SUM_TERMS = 8  # XLA fuses one reduction into another only if it has fewer than 16 terms
# With fewer blocks than this on a large GPU, XLA stores the groups' products instead of fusing.
_TARGET_BLOCKS = 4096
_MAX_SPLIT_K = 16
_MIN_GROUPS_PER_SPLIT = 32


def matvec(x: jax.Array, matrix: Matrix, experts: jax.Array | None = None) -> jax.Array:
    """Returns [tokens, rows]. With a stack of matrices, token i takes matrix experts[i]."""
    if experts is None:
        # A tile's products with all tokens run side by side, so its words come from memory once.
        tiles = lax.broadcasted_iota(jnp.int32, (len(matrix.words), len(x)), 0)
        y = _sum_groups(_group_products(x, matrix, tiles)).swapaxes(0, 1)
    else:
        for_all_tiles = x[:, None]
        clamped_experts = jnp.minimum(experts, len(matrix.words) - 1)
        y = _sum_groups(_group_products(for_all_tiles, matrix, clamped_experts))
    return y.reshape(len(x), -1)[:, : matrix.rows]


def _group_products(x: jax.Array, matrix: Matrix, index: jax.Array) -> jax.Array:
    """The dot product of x with each group of words[index]: [..., blocks, groups, 32 rows]."""
    layout = matrix.layout
    assert isinstance(layout, Lanes)

    def read(start: int, stop: int, size: int, uses: int) -> jax.Array:
        # The index is repeated, not the words: XLA would copy these bytes, and broadcast the copy.
        repeated = jnp.broadcast_to(index[..., None], (*index.shape, uses))
        words = matrix.words.at[repeated].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return read_records(jnp.moveaxis(words, index.ndim, -2), start, stop, size)

    levels, factors = unpack_blocks(layout, read)
    if levels is None:  # a float type, whose only factor is the weight itself
        return factors[0] * lax.optimization_barrier(x)[..., None, None]
    x = x.reshape(*x.shape[:-1], *levels.shape[-4:-1], 1)
    group_sums = x.sum(-2) if layout.format.minimum else None
    # The barrier stores them. Otherwise every thread would repeat the computation that made x.
    x, group_sums = lax.optimization_barrier((x, group_sums))
    num_parts = layout.format.group // _INNER_SUM_TERMS
    parts = zip(jnp.split(levels, num_parts, -2), jnp.split(x, num_parts, -2), strict=True)
    unscaled = reduce(operator.add, (level * value for level, value in parts)).sum(-2)
    products = unscaled * factors[0]
    return products if group_sums is None else products + factors[1] * group_sums


def _sum_groups(products: jax.Array) -> jax.Array:
    """Sums over the columns, with split-K where the rows alone would leave most of a GPU idle."""
    *leading_shape, blocks_per_row, groups_per_block, _ = products.shape
    num_groups = blocks_per_row * groups_per_block
    splits_to_fill_gpu = _TARGET_BLOCKS // (leading_shape[0] * leading_shape[1])
    max_splits = min(_MAX_SPLIT_K, num_groups // _MIN_GROUPS_PER_SPLIT, splits_to_fill_gpu)
    num_splits = largest_divisor(num_groups, max_splits)
    partial_sums = row_major(products.reshape(*leading_shape, num_splits, -1, TILE_ROWS)).sum(-2)
    # The additions after the barrier fuse into whatever uses the result, so they need no launch.
    partial_sums = lax.optimization_barrier(row_major(partial_sums))
    return reduce(operator.add, (partial_sums[:, :, i] for i in range(num_splits)))
