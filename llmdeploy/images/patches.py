"""Cuts a picture into patches, those of each token together, and says where each one lies."""

from __future__ import annotations

import numpy as np

from llmdeploy.arch.vision import QWEN, VisionConfig
from llmdeploy.images.loading import PromptImage


def patches_of(picture: PromptImage, vision: VisionConfig) -> tuple[np.ndarray, np.ndarray]:
    """uint8 [patches, 3, patch x patch], and each one's row and column."""
    merge, patch = vision.family.merge, vision.patch
    blocks = picture.pixels.reshape(picture.rows, merge, patch, picture.columns, merge, patch, 3)
    y, x, dy, dx = np.indices((picture.rows, picture.columns, merge, merge)).reshape(4, -1)
    places = np.stack([y * merge + dy, x * merge + dx], 1).astype(np.int32)
    return blocks.transpose(0, 3, 1, 4, 6, 2, 5).reshape(len(places), 3, -1), places


def position_mix(places: np.ndarray, vision: VisionConfig) -> tuple[np.ndarray, np.ndarray]:
    """For each patch, four rows of the table of positions and their weights."""
    side = vision.positions
    if vision.kind != QWEN:  # a table for columns, then one for rows
        y, x = np.minimum(places, side - 1).T
        return np.stack([x, side + y, x, x], 1), np.tile(
            np.array([1, 1, 0, 0], np.float32), (len(x), 1)
        )
    exact = places * (side - 1) / np.maximum(places.max(0), 1)  # the corners stay the corners
    low = np.floor(exact).astype(np.int32)
    ends, shares = (
        np.stack([low, np.minimum(low + 1, side - 1)], 2),
        np.stack([1 + low - exact, exact - low], 2),
    )
    rows = ends[:, 0, :, None] * side + ends[:, 1, None, :]
    return rows.reshape(-1, 4), (shares[:, 0, :, None] * shares[:, 1, None, :]).reshape(
        -1, 4
    ).astype(np.float32)
