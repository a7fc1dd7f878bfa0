"""Cuts an image into the patches that a vision encoder takes."""

import numpy as np

from llmdeploy.arch.vision import VisionConfig
from llmdeploy.images.loading import PromptImage


def cut_into_patches(image: PromptImage, vision: VisionConfig) -> tuple[np.ndarray, np.ndarray]:
    """uint8 [patches, 3, pixels of a patch], and int32 [patches, 2] with their rows and columns.

    The patches that will be merged into one token come next to each other.
    """
    merge = vision.head.merge_size
    patch = vision.embedding.patch_size
    token_row, token_column, row_in_token, column_in_token = np.indices(
        (image.rows, image.columns, merge, merge)
    ).reshape(4, -1)
    rows = token_row * merge + row_in_token
    columns = token_column * merge + column_in_token
    pixels = image.pixels.reshape(image.rows, merge, patch, image.columns, merge, patch, 3)
    pixels = pixels.transpose(0, 3, 1, 4, 6, 2, 5).reshape(len(rows), 3, -1)
    return pixels, np.stack([rows, columns], 1).astype(np.int32)
