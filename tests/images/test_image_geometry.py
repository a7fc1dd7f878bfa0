"""From an image's size to its grid of tokens, and to its patches' position embeddings."""

from dataclasses import replace

import jax.scipy.ndimage
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.kit.projectors import GEMMA, QWEN

pytestmark = pytest.mark.quick


def test_learned_positions_are_interpolated_from_corner_to_corner(vision):
    table = np.random.default_rng(0).random((6, 6))
    y, x = np.indices((4, 10)).reshape(2, -1)
    rows, weights = vision.embedding.position_lookup(np.stack([y, x], axis=1))
    interpolated = (table.ravel()[rows] * weights).sum(axis=1)
    coordinates = [y * 5 / 3, x * 5 / 9]  # The last patch of each axis falls on the table's last.
    expected = jax.scipy.ndimage.map_coordinates(table, coordinates, order=1, mode="nearest")
    assert np.allclose(interpolated, expected, atol=1e-5)


@given(
    width=st.integers(1, 60_000),
    height=st.integers(1, 60_000),
    max_tokens=st.integers(1, 300),
    kind=st.sampled_from([QWEN, GEMMA]),
)
def test_any_size_stays_within_the_token_limit(vision_configs, width, height, max_tokens, kind):
    vision = replace(vision_configs[kind], max_image_tokens=max_tokens)
    columns, rows = vision.token_grid(width, height)
    assert 1 <= columns * rows <= max_tokens
