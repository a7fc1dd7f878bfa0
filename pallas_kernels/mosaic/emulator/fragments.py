"""Which thread holds which element of a matrix, as Mosaic's own layouts have it."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import numpy as np

from pallas_kernels.gpu_sizes import THREADS, WARPS


@cache
def holders(layout: Any, shape: tuple[int, ...]) -> np.ndarray:
    """[thread, value]: the flat index of each element that a thread holds, in register order."""
    tiled = np.arange(math.prod(shape)).reshape(shape)
    for tile in layout.tiling.tiles:
        lead = tiled.ndim - len(tile)
        sizes = [
            n for whole, t in zip(tiled.shape[lead:], tile, strict=True) for n in (whole // t, t)
        ]
        axes = range(lead, lead + len(sizes))
        tiled = tiled.reshape(*tiled.shape[:lead], *sizes).transpose(
            *range(lead), *axes[::2], *axes[1::2]
        )
    owners = [d for d in (*layout.warp_dims, *layout.lane_dims) if isinstance(d, int)]
    ordered = np.moveaxis(tiled, [*owners, layout.vector_dim], [*range(len(owners)), -1])
    held = ordered.reshape(math.prod(ordered.shape[: len(owners)]), -1)
    return np.tile(held, (THREADS // len(held), 1))  # warps that are not named hold copies


def values_of(words: Any, dtype: Any) -> np.ndarray:
    """float64 [thread, value] from each thread's registers."""
    return np.stack(words, 1).view(dtype).astype(np.float64)


@cache
def _mma_holders(dtype: Any) -> list[np.ndarray]:
    """Of the first warp, for the left operand, the right one and the result."""
    layouts, depth = mgpu.MMALayouts(dtype), 32 // np.dtype(dtype).itemsize
    operands = (layouts.lhs, (64, depth)), (layouts.rhs, (depth, 8)), (layouts.acc, (64, 8))
    return [holders(*operand)[:32] for operand in operands]


def mma(a: Any, b: Any, dtype: Any) -> np.ndarray:
    """[register, thread]: each warp's product. Half as many registers are the first half of k."""
    left_holders, right_holders, result_holders = _mma_holders(dtype)

    def assemble(words: Any, places: np.ndarray) -> np.ndarray:
        values = values_of(words, dtype).reshape(WARPS, 32, -1)
        matrices = np.zeros((WARPS, places.size))
        matrices[:, places[:, : values.shape[2]]] = values
        return matrices

    left = assemble(a, left_holders).reshape(WARPS, 16, -1)
    right = assemble(b, right_holders).reshape(WARPS, -1, 8)
    return (left @ right).reshape(WARPS, -1)[:, result_holders].reshape(THREADS, 4).T
