"""Reads single rows of a matrix in the fragments layout, exactly, in plain XLA."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.fragments import TILE_ROWS, Fragments
from pallas_kernels.matrix import Matrix, decode_number, dequantize
from pallas_kernels.planes import UNUSED, Packing


def take_rows(matrix: Matrix, rows: jax.Array) -> jax.Array:
    layout, fmt = matrix.layout, matrix.format
    assert isinstance(layout, Fragments)
    sources = layout.sources.reshape(-1)
    places = np.zeros(sources.max() + 1, np.int32)
    places[sources[sources != UNUSED]] = np.flatnonzero(sources != UNUSED)
    tile, units = (rows // TILE_ROWS)[:, None, None], np.arange(matrix.words.shape[1])[:, None]

    def read(addresses: np.ndarray) -> jax.Array:
        """A field, as [rows, blocks, count]."""
        bits, total = addresses.shape[1], jnp.int32(0)
        runs = (
            [(0, 32)]
            if bits == 32
            else [(p.position, p.width) for p in Packing(1, bits, 16).planes]
        )
        for position, width in runs:
            place = jnp.asarray(places[layout.addresses(addresses)[..., position]])[
                rows % TILE_ROWS, None
            ]
            part = matrix.words[tile, units, place // 32] >> place % 32
            total = total | (part if width == 32 else (part & (1 << width) - 1) << position)
        return total.reshape(len(rows), -1, len(addresses))

    numbers = [
        decode_number(n, read(bits[None]))
        for n, bits in zip(fmt.numbers, layout.number_bits, strict=True)
    ]
    if not fmt.codes:
        return numbers[0].reshape(len(rows), -1)
    codes = read(fmt.codes.addresses).reshape(len(rows), -1, fmt.block // fmt.group, fmt.group)
    groups = [read(f.addresses)[..., None] for f in (fmt.group_scales, fmt.group_minimums) if f]
    return dequantize(fmt, codes, groups, [n[..., None] for n in numbers]).reshape(len(rows), -1)
