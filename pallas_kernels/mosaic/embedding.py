"""Reads single rows of a matrix in the fragments layout, exactly, in plain XLA."""

from __future__ import annotations

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.fragments import TILE_ROWS, Fragments
from pallas_kernels.matrix import Matrix, decode_number, dequantize
from pallas_kernels.planes import UNUSED


def take_rows(matrix: Matrix, rows: jax.Array) -> jax.Array:
    layout, fmt = matrix.layout, matrix.format
    assert isinstance(layout, Fragments)
    sources = layout.sources.reshape(-1)
    places = np.zeros(sources.max() + 1, np.int32)
    places[sources[sources != UNUSED]] = np.flatnonzero(sources != UNUSED)
    tile, units = (rows // TILE_ROWS)[:, None, None], np.arange(matrix.words.shape[1])[:, None]

    def read(addresses: np.ndarray) -> jax.Array:
        """A field, as [rows, blocks, count, 1]. Bits that stayed together take one read."""
        addresses = addresses[:, (addresses != UNUSED).all(0)]
        where, width = places[layout.addresses(addresses)], addresses.shape[1]
        total = jnp.zeros((len(rows), len(units), where.shape[1]), jnp.int32)
        apart = ((np.diff(where) != 1) | (where[..., 1:] % 32 == 0)).any((0, 1))
        for first, end in pairwise(
            [0, *(np.flatnonzero(apart) + 1).tolist(), width] if width else []
        ):
            place = jnp.asarray(where[..., first])[rows % TILE_ROWS, None]
            part = matrix.words[tile, units, place // 32] >> place % 32
            total |= part if end - first == 32 else (part & (1 << end - first) - 1) << first
        return total.reshape(len(rows), -1, len(addresses), 1)

    numbers = [
        decode_number(n, read(layout.number_bits[i, None])) for i, n in enumerate(fmt.numbers)
    ]
    weights = numbers[0]
    if fmt.codes:
        codes, groups = read(fmt.codes.addresses), [read(f.addresses) for f in fmt.group_fields]
        weights = dequantize(
            fmt, codes, read(fmt.grid.indices) if fmt.grid else codes, groups, numbers
        )
    return weights.reshape(len(rows), -1)[:, : matrix.columns]
