"""Which thread holds which element of a tensor core's operands.

The layouts come from Mosaic's own tables, so they check the kernels' index arithmetic against an
independent source.
"""

import math
from functools import cache
from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import numpy as np

from pallas_kernels.gpu_sizes import THREADS, WARP_SIZE, WARPS


@cache
def thread_elements(layout: Any, shape: tuple[int, ...]) -> np.ndarray:
    """[thread, value]: the flat index of each element that a thread holds, in register order."""
    elements = np.arange(math.prod(shape)).reshape(shape)
    for tile in layout.tiling.tiles:
        elements = _tile_last_axes(elements, tile)
    thread_axes = [axis for axis in (*layout.warp_dims, *layout.lane_dims) if isinstance(axis, int)]
    elements = np.moveaxis(
        elements, [*thread_axes, layout.vector_dim], [*range(len(thread_axes)), -1]
    )
    by_thread = elements.reshape(math.prod(elements.shape[: len(thread_axes)]), -1)
    # If the layout has no axis for the warps, each warp holds a copy.
    return np.tile(by_thread, (THREADS // len(by_thread), 1))


def unpack_registers(words: Any, dtype: Any) -> np.ndarray:
    """float64 [thread, value], from a list of registers that are packed with `dtype` values."""
    return np.stack(words, 1).view(dtype).astype(np.float64)


def mma_product(a: Any, b: Any, dtype: Any) -> np.ndarray:
    """[register, thread]: each warp's a times b. Half the registers give the first half of k."""
    a_elements, b_elements, acc_elements = _mma_elements(dtype)

    def assemble(words: Any, elements: np.ndarray) -> np.ndarray:
        values = unpack_registers(words, dtype).reshape(WARPS, WARP_SIZE, -1)
        matrices = np.zeros((WARPS, elements.size))
        matrices[:, elements[:, : values.shape[2]]] = values
        return matrices

    left = assemble(a, a_elements).reshape(WARPS, 16, -1)
    right = assemble(b, b_elements).reshape(WARPS, -1, 8)
    return (left @ right).reshape(WARPS, -1)[:, acc_elements].reshape(THREADS, 4).T


def _tile_last_axes(array: np.ndarray, tile: tuple[int, ...]) -> np.ndarray:
    """From [..., m, n] to [..., m / tile_m, n / tile_n, tile_m, tile_n], for any rank of tile."""
    num_leading = array.ndim - len(tile)
    shape = list(array.shape[:num_leading])
    for size, tile_size in zip(array.shape[num_leading:], tile, strict=True):
        shape += [size // tile_size, tile_size]
    split_axes = range(num_leading, len(shape))
    return array.reshape(shape).transpose(*range(num_leading), *split_axes[::2], *split_axes[1::2])


@cache
def _mma_elements(dtype: Any) -> list[np.ndarray]:
    """The first warp's `thread_elements` for A, B and the accumulator."""
    layouts = mgpu.MMALayouts(dtype)
    k = 32 // np.dtype(dtype).itemsize
    operands = [(layouts.lhs, (64, k)), (layouts.rhs, (k, 8)), (layouts.acc, (64, 8))]
    return [thread_elements(layout, shape)[:WARP_SIZE] for layout, shape in operands]
