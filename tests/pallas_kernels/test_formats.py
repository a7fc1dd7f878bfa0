"""The table of weight types agrees with the gguf package."""

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from pallas_kernels import reference
from pallas_kernels.formats import FORMATS
from pallas_kernels.lanes import lanes
from pallas_kernels.matrix import Matrix
from tests.kit.blocks import random_matrix


@pytest.mark.quick
@pytest.mark.parametrize("name", FORMATS)
def test_a_format_accounts_for_every_bit_of_its_block(name):
    fmt = FORMATS[name]
    assert (fmt.block, fmt.nbytes) == GGML_QUANT_SIZES[GGMLQuantizationType[name]]
    addresses = [field.addresses for field in (fmt.codes, *fmt.group_fields) if field]
    addresses += [8 * number.offset + np.arange(8 * number.nbytes) for number in fmt.numbers]
    if fmt.grid:
        addresses.append(fmt.grid.indices)
    if fmt.derived is not None:
        addresses.append(fmt.derived)
    described_bits = {bit for array in addresses for bit in array.flat}
    assert described_bits >= set(range(8 * fmt.nbytes))


@pytest.mark.parametrize("name", FORMATS)
def test_repacking_keeps_the_values_and_the_size(name):
    num_rows = 70
    padded_rows = 96
    raw, expected = random_matrix(name, (num_rows, 512), np.random.default_rng(0))
    matrix = Matrix.from_gguf(lanes(FORMATS[name]), raw, expected.shape)
    rows = np.random.default_rng(1).permutation(num_rows)
    np.testing.assert_array_equal(reference.take_rows(matrix, rows), expected[rows])
    assert matrix.words.nbytes / padded_rows <= 1.1 * raw.nbytes / num_rows
