"""Which indices of a tensor belong to a device, and which rows to a fused projection."""

import numpy as np
import pytest

from llmdeploy.arch.tensors import FusedRows, Shard

pytestmark = pytest.mark.quick


def test_a_plain_shard_gives_each_rank_one_contiguous_part():
    indices = [Shard(axis=0).indices(6, rank, tp_size=3).tolist() for rank in range(3)]
    assert indices == [[0, 1], [2, 3], [4, 5]]


def test_a_segmented_shard_gives_each_rank_a_part_of_every_segment():
    qkv = Shard(axis=0, segments=(2, 1, 1))
    assert qkv.segment_lengths(16) == [8, 4, 4]
    assert qkv.indices(16, rank=0, tp_size=2).tolist() == [0, 1, 2, 3, 8, 9, 12, 13]
    assert qkv.indices(16, rank=1, tp_size=2).tolist() == [4, 5, 6, 7, 10, 11, 14, 15]


@pytest.mark.parametrize("tp_size", [1, 2, 3, 8])
def test_the_ranks_hold_equal_shares_and_every_index_once(tp_size):
    rng = np.random.default_rng(tp_size)
    for _ in range(25):
        segments = tuple(rng.integers(1, 6, size=rng.integers(1, 5)).tolist())
        length = sum(segments) * tp_size * int(rng.integers(1, 9))
        shard = Shard(axis=0, segments=segments)
        shares = [shard.indices(length, rank, tp_size) for rank in range(tp_size)]
        assert {len(share) for share in shares} == {length // tp_size}
        assert sorted(np.concatenate(shares)) == list(range(length))


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (FusedRows(start=3, count=4), [3, 4, 5, 6]),
        (FusedRows(start=3, count=8, period=4, runs=(range(2),)), [3, 4, 7, 8]),
        (FusedRows(start=3, count=8, period=4, runs=(range(2, 3), range(3, 4))), [5, 9, 6, 10]),
    ],
    ids=["stacked", "first of two alternating", "second of two alternating"],
)
def test_fused_rows(rows, expected):
    assert rows.indices().tolist() == expected
    assert rows.size == len(expected)
