import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from hypothesis import given
from hypothesis import strategies as st

from pallas_kernels import reference
from pallas_kernels.bit_moves import BitMoves
from pallas_kernels.formats import FORMATS
from pallas_kernels.lanes import lanes
from pallas_kernels.matrix import Matrix
from pallas_kernels.planes import UNUSED
from tests.kit.blocks import random_matrix


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_accounts_for_every_bit_of_its_block(name):
    fmt = FORMATS[name]
    assert (fmt.block, fmt.nbytes) == GGML_QUANT_SIZES[GGMLQuantizationType[name]]
    fields = [field.addresses for field in (fmt.codes, *fmt.group_fields) if field]
    numbers = [8 * n.offset + np.arange(8 * n.nbytes) for n in fmt.numbers]
    parts = [*fields, *numbers, *([fmt.grid.indices] if fmt.grid else []), fmt.derived]
    named = {bit for part in parts if part is not None for bit in part.flat}
    assert named >= set(range(8 * fmt.nbytes))


@pytest.mark.parametrize("name", FORMATS)
def test_repacking_keeps_the_values_and_the_size(name):
    raw, expected = random_matrix(name, (70, 512), np.random.default_rng(0))
    matrix = Matrix.from_gguf(lanes(FORMATS[name]), raw, expected.shape)
    rows = np.random.default_rng(1).permutation(70)
    np.testing.assert_array_equal(reference.take_rows(matrix, rows), expected[rows])
    assert matrix.words.nbytes / 96 <= 1.1 * raw.nbytes / 70


@given(st.integers(1, 40), st.integers(1, 4), st.integers(0, 2**32))
def test_bit_moves_equal_moving_each_bit_alone(record_bytes, words, seed):
    rng = np.random.default_rng(seed)
    sources = rng.integers(UNUSED, 8 * record_bytes, (words, 32))
    inverted = rng.integers(0, 8 * record_bytes, 3)
    records = rng.integers(0, 256, (5, record_bytes), np.uint8)
    bits = np.unpackbits(records, axis=1, bitorder="little")[:, sources] ^ np.isin(
        sources, inverted
    )
    expected = ((bits * (sources != UNUSED)).astype(np.int64) << np.arange(32)).sum(-1).T
    np.testing.assert_array_equal(BitMoves(sources, inverted, record_bytes)(records), expected)


@given(st.integers(1, 150), st.integers(1, 4), st.integers(1, 20), st.integers(0, 2**32))
def test_records_are_gathered_from_rows_and_nothing_else_is_written(size, rows, count, seed):
    rng, words = np.random.default_rng(seed), 1 + seed % 40
    sources = rng.integers(0, 8 * size * rows, (words, 32))
    tiles = rng.integers(0, 256, (2, rows, count, size), np.uint8)
    bits = np.unpackbits(tiles.swapaxes(1, 2).reshape(2 * count, -1), axis=1, bitorder="little")
    expected = (bits[:, sources].astype(np.int64) << np.arange(32)).sum(-1)
    out = np.zeros((2 * count + 20, words), np.uint32)
    BitMoves(sources, [], size, rows).repack(tiles.reshape(2, rows, -1), out[:-20])
    np.testing.assert_array_equal(out, np.pad(expected, ((0, 20), (0, 0))))
