"""The first block of a vision encoder: a projection of each patch, plus a learned position."""

from dataclasses import dataclass

import numpy as np

from llmdeploy.arch.block import Block
from llmdeploy.arch.tensor_list import TensorList
from llmdeploy.arch.tensors import Role

POSITION_TABLE = "v.position_embd.weight"
FIRST_FRAME = "v.patch_embd.weight"
SECOND_FRAME = "v.patch_embd.weight.1"
TABLE_ROWS_PER_PATCH = 4


@dataclass(frozen=True, kw_only=True)
class PatchEmbedding(Block):
    role = Role.EMBEDDING

    patch_size: int
    image_mean: tuple[float, ...]  # of each colour
    image_std: tuple[float, ...]
    table_side: int  # learned positions along one side of an image

    @property
    def anchor(self) -> str:
        return FIRST_FRAME

    def kernel_shape(self, hidden_size: int) -> tuple[int, ...]:
        return hidden_size, 3, self.patch_size, self.patch_size

    def position_lookup(self, grid_positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each patch's row and column, which rows of the table to add, and their weights."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class InterpolatedPatchEmbedding(PatchEmbedding):
    """Qwen's. It embeds two video frames at once, and stretches a square table over the image."""

    def declare_tensors(self, tensors: TensorList) -> None:
        hidden_size = tensors.hidden_size
        tensors.patch_matrix(FIRST_FRAME, self.kernel_shape(hidden_size))
        tensors.patch_matrix(SECOND_FRAME, self.kernel_shape(hidden_size))
        tensors.vector("v.patch_embd.bias", (hidden_size,))
        tensors.vector(POSITION_TABLE, (self.table_side**2, hidden_size))

    def position_lookup(self, grid_positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Bilinear interpolation, with the image's corners at the table's corners."""
        side = self.table_side
        exact = grid_positions * (side - 1) / np.maximum(grid_positions.max(0), 1)
        low = np.floor(exact).astype(np.int32)
        # Both are [patches, row or column, the neighbour below or above].
        neighbours = np.stack([low, np.minimum(low + 1, side - 1)], 2)
        fractions = np.stack([1 + low - exact, exact - low], 2)
        rows = neighbours[:, 0, :, None] * side + neighbours[:, 1, None, :]
        weights = fractions[:, 0, :, None] * fractions[:, 1, None, :]
        shape = (-1, TABLE_ROWS_PER_PATCH)
        return rows.reshape(shape), weights.reshape(shape).astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class AxialPatchEmbedding(PatchEmbedding):
    """Gemma's. It has one table for columns and one for rows."""

    def declare_tensors(self, tensors: TensorList) -> None:
        tensors.patch_matrix(FIRST_FRAME, self.kernel_shape(tensors.hidden_size))
        tensors.vector(POSITION_TABLE, (2, self.table_side, tensors.hidden_size))

    def position_lookup(self, grid_positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        row, column = np.minimum(grid_positions, self.table_side - 1).T
        rows = np.stack([column, self.table_side + row, column, column], 1)
        weights = np.array([1, 1, 0, 0], np.float32)  # the last two rows are only padding
        return rows, np.tile(weights, (len(rows), 1))
