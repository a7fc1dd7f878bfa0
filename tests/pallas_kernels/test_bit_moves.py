"""The compiled loop that repacks weights, against moving one bit at a time."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pallas_kernels.bit_moves import BitMoves
from pallas_kernels.planes import UNUSED

pytestmark = pytest.mark.quick


def to_words(bits):
    return (bits.astype(np.int64) << np.arange(32)).sum(-1)


@given(record_bytes=st.integers(1, 40), words=st.integers(1, 4), seed=st.integers(0, 2**32))
def test_bits_are_moved_inverted_or_left_out(record_bytes, words, seed):
    rng = np.random.default_rng(seed)
    sources = rng.integers(UNUSED, 8 * record_bytes, (words, 32))
    inverted = rng.integers(0, 8 * record_bytes, 3)
    records = rng.integers(0, 256, (5, record_bytes), np.uint8)
    moved = np.unpackbits(records, axis=1, bitorder="little")[:, sources]
    bits = np.where(sources == UNUSED, 0, moved ^ np.isin(sources, inverted))
    actual = BitMoves(sources, inverted, record_bytes)(records)
    np.testing.assert_array_equal(actual, to_words(bits).T)


@given(
    record_bytes=st.integers(1, 150),
    rows=st.integers(1, 4),
    records=st.integers(1, 20),
    seed=st.integers(0, 2**32),
)
def test_records_are_gathered_from_rows_and_nothing_else_is_written(
    record_bytes, rows, records, seed
):
    rng = np.random.default_rng(seed)
    words = 1 + seed % 40
    guard_records = 20
    sources = rng.integers(0, 8 * record_bytes * rows, (words, 32))
    tiles = rng.integers(0, 256, (2, rows, records, record_bytes), np.uint8)
    bits = np.unpackbits(tiles.swapaxes(1, 2).reshape(2 * records, -1), axis=1, bitorder="little")
    expected = np.pad(to_words(bits[:, sources]), ((0, guard_records), (0, 0)))
    out = np.zeros((2 * records + guard_records, words), np.uint32)
    moves = BitMoves(sources, inverted=[], record_bytes=record_bytes, rows=rows)
    moves.repack(tiles.reshape(2, rows, -1), out[:-guard_records])
    np.testing.assert_array_equal(out, expected)
