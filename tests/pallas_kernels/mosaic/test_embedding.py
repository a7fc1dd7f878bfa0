"""Rows read back from the fragments layout. This is plain XLA, so it runs on any JAX."""

import jax
import numpy as np
import pytest

from pallas_kernels.formats import FORMATS
from pallas_kernels.fragments import fragments
from pallas_kernels.matrix import Matrix
from pallas_kernels.mosaic.embedding import take_rows
from tests.kit.blocks import random_matrix

WEIGHT_TYPES = [
    pytest.param(name, marks=pytest.mark.quick) if name == "Q4_K" else name for name in FORMATS
]


@pytest.mark.parametrize("name", WEIGHT_TYPES)
def test_repacking_keeps_the_values_and_the_size(name):
    raw, expected = random_matrix(name, (32, 512), np.random.default_rng(0))
    matrix = Matrix.from_gguf(fragments(FORMATS[name]), raw, expected.shape)
    np.testing.assert_array_equal(jax.jit(take_rows)(matrix, np.arange(32)), expected)
    assert matrix.words.nbytes <= 1.1 * raw.nbytes
