"""The first block of a vision encoder. Its metadata is the result of `position_lookup`."""

from typing import Any

import jax
import numpy as np

from llmdeploy.arch.blocks.patch_embedding import (
    POSITION_TABLE,
    SECOND_FRAME,
    TABLE_ROWS_PER_PATCH,
    AxialPatchEmbedding,
    InterpolatedPatchEmbedding,
    PatchEmbedding,
)
from llmdeploy.layers.scope import Scope
from pallas_kernels.operands import Linear


def interpolated_forward(
    block: InterpolatedPatchEmbedding, scope: Scope, pixels: jax.Array, residual: None
) -> jax.Array:
    """A still image counts as two equal video frames, each of which has its own matrix."""
    x = _normalized(block, pixels)
    second_frame = Linear(scope.weights[SECOND_FRAME])
    y = scope.ops.project(x, [second_frame], scope.live, residual=_position_embedding(scope))
    return scope.project(x, "v.patch_embd", residual=y)


def axial_forward(
    block: AxialPatchEmbedding, scope: Scope, pixels: jax.Array, residual: None
) -> jax.Array:
    x = 2 * _normalized(block, pixels) - 1
    return scope.project(x, "v.patch_embd", residual=_position_embedding(scope))


def _normalized(block: PatchEmbedding, pixels: jax.Array) -> jax.Array:
    """From uint8 [patches, 3, pixels of a patch] to float32 [patches, values]."""
    mean = np.array(block.image_mean, np.float32)[:, None]
    std = np.array(block.image_std, np.float32)[:, None]
    return ((pixels / 255 - mean) / std).reshape(len(pixels), -1)


def _position_embedding(scope: Scope) -> Any:
    rows, weights = scope.metadata
    table = scope.weights[POSITION_TABLE]
    table = table.reshape(-1, table.shape[-1])
    return sum(table[rows[:, i]] * weights[:, i, None] for i in range(TABLE_ROWS_PER_PATCH))
