"""The embedding look-up from a matrix in the fragments layout, in plain XLA.

Reading that layout lets a tied output head and the embedding share one copy of the weights.
"""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.fragments import TILE_ROWS, Fragments
from pallas_kernels.matrix import Matrix, decode_number, dequantize
from pallas_kernels.planes import UNUSED


def take_rows(matrix: Matrix, rows: jax.Array) -> jax.Array:
    """Dequantizes the given rows exactly, to float32 [len(rows), columns]."""
    layout, fmt = matrix.layout, matrix.format
    assert isinstance(layout, Fragments)
    record_bit_of = _invert(layout.source_bits.reshape(-1))
    tiles = (rows // TILE_ROWS)[:, None, None]
    records = np.arange(matrix.words.shape[1])[:, None]

    def read_field(addresses: np.ndarray) -> jax.Array:
        """Gathers a field by its bit addresses in a GGUF block, as [rows, blocks, count, 1]."""
        addresses = addresses[:, (addresses != UNUSED).all(0)]
        record_bits = record_bit_of[layout.record_addresses(addresses)]
        values = jnp.zeros((len(rows), len(records), record_bits.shape[1]), jnp.int32)
        for first, end in _contiguous_runs(record_bits):
            position = jnp.asarray(record_bits[..., first])[rows % TILE_ROWS, None]
            bits = matrix.words[tiles, records, position // 32] >> (position % 32)
            if end - first < 32:
                mask = (1 << (end - first)) - 1
                bits = (bits & mask) << first
            values |= bits
        return values.reshape(len(rows), -1, len(addresses), 1)

    scales = [
        decode_number(number, read_field(layout.block_scale_addresses[i, None]))
        for i, number in enumerate(fmt.numbers)
    ]
    if fmt.codes:
        codes = read_field(fmt.codes.addresses)
        group_scales = [read_field(field.addresses) for field in fmt.group_fields]
        grid_indices = read_field(fmt.grid.indices) if fmt.grid else codes
        weights = dequantize(fmt, codes, grid_indices, group_scales, scales)
    else:  # a float type's block is one weight, which is stored as its scale
        weights = scales[0]
    return weights.reshape(len(rows), -1)[:, : matrix.columns]


def _invert(source_bits: np.ndarray) -> np.ndarray:
    """Maps the address of each GGUF bit to its position in a record."""
    is_used = source_bits != UNUSED
    positions = np.zeros(source_bits.max() + 1, np.int32)
    positions[source_bits[is_used]] = np.flatnonzero(is_used)
    return positions


def _contiguous_runs(record_bits: np.ndarray) -> list[tuple[int, int]]:
    """The ranges of a field's bits that lie side by side in one word, and so need only one read.

    `record_bits` is [rows, values, bits], and a range must be contiguous for every row and value.
    """
    num_bits = record_bits.shape[-1]
    if not num_bits:
        return []
    is_break = (np.diff(record_bits) != 1) | (record_bits[..., 1:] % 32 == 0)
    breaks = np.flatnonzero(is_break.any((0, 1))) + 1
    return list(pairwise([0, *breaks.tolist(), num_bits]))
