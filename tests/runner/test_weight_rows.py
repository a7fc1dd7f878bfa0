"""Each device reads its own share of a tensor, and all the shares together are the whole tensor."""

import math

import gguf
import numpy as np
import pytest

from llmdeploy.arch.tensor_list import COLUMN_PARALLEL, EXPERT_PARALLEL, ROW_PARALLEL, TensorList
from llmdeploy.arch.tensors import FusedRows, Role, Shard
from llmdeploy.checkpoint.folders import LocalFolder
from llmdeploy.checkpoint.header import Header, TensorInfo
from llmdeploy.checkpoint.tensor_data import TensorReader, dequantize_to_float32
from llmdeploy.runner.weight_rows import stored_rows

pytestmark = pytest.mark.quick

ROWS_PER_READ = 5  # The reads then begin and end inside experts and segments.
DATA_OFFSET = 64


class StoredTensor:
    """A file that holds one random tensor, which `tp_size` devices load."""

    def __init__(self, folder, shape, type_name, tp_size):
        floats = np.random.default_rng(0).standard_normal(shape, np.float32)
        ggml_type = gguf.GGMLQuantizationType[type_name]
        data = gguf.quantize(floats, ggml_type)
        (folder / "data").write_bytes(bytes(DATA_OFFSET) + data.tobytes())
        self.values = gguf.dequantize(data, ggml_type)
        self._folder = LocalFolder(folder)
        self._info = TensorInfo(shape=shape, type=type_name, file="data", offset=DATA_OFFSET)
        self._tensors = TensorList(
            hidden_size=shape[-1],
            names_in_file=(),
            role=Role.FEED_FORWARD,
            anchor="",
            model_wide_anchor="",
            tp_size=tp_size,
        )

    def shares(self, shard, load_as=None):
        """Returns each rank's values, if a block declares this as one matrix."""
        self._tensors.matrix("matrix.weight", self._info.shape, shard)
        (weight,) = self._tensors.specs[-1].weights
        return self._read_shares(weight, load_as or self._info.type)

    def fused_shares(self, projections):
        """Returns each rank's values of each projection, if a block declares this as fused."""
        self._tensors.fused_linear("fused", self._info.shape, projections)
        weights = self._tensors.specs[-1].weights
        return [self._read_shares(weight, self._info.type) for weight in weights]

    def _read_shares(self, weight, type_name):
        header = Header(name="test", metadata={}, tensors={}, files=("data",))
        num_rows = math.prod(weight.shape[:-1])
        shares = []
        with TensorReader(self._folder, header) as reader:
            for rank in range(self._tensors.tp_size):
                read = stored_rows(reader, self._info, weight, rank, type_name)
                chunks = [read(first, ROWS_PER_READ) for first in range(0, num_rows, ROWS_PER_READ)]
                values = dequantize_to_float32(np.vstack(chunks), type_name)
                shares.append(values.reshape(weight.matrix_shape(type_name)))
        return shares


@pytest.fixture(params=[("F32", 2), ("Q8_0", 2), ("Q4_0", 4)], ids=lambda p: f"{p[0]} on {p[1]}")
def store(request, tmp_path):
    type_name, tp_size = request.param
    return lambda *shape: StoredTensor(tmp_path, shape, type_name, tp_size)


def test_every_rank_reads_all_of_a_tensor_that_is_not_split(store):
    tensor = store(12, 64)
    for share in tensor.shares(shard=None):
        np.testing.assert_array_equal(share, tensor.values)


@pytest.mark.parametrize(
    ("shape", "shard"),
    [
        pytest.param((24, 128), COLUMN_PARALLEL, id="column-parallel"),
        pytest.param((24, 128), ROW_PARALLEL, id="row-parallel"),
        pytest.param((4, 24, 128), COLUMN_PARALLEL, id="column-parallel experts"),
        pytest.param((4, 24, 128), ROW_PARALLEL, id="row-parallel experts"),
        pytest.param((4, 24, 128), EXPERT_PARALLEL, id="expert-parallel"),
    ],
)
def test_the_shares_in_rank_order_are_the_whole_tensor(store, shape, shard):
    tensor = store(*shape)
    np.testing.assert_array_equal(np.concatenate(tensor.shares(shard), shard.axis), tensor.values)


@pytest.mark.parametrize(
    ("shape", "axis"), [((32, 64), -2), ((6, 512), -1)], ids=["column-parallel", "row-parallel"]
)
def test_each_share_holds_a_part_of_every_segment(store, shape, axis):
    def segments_of(values):
        length = values.shape[axis]
        return np.split(values, [length // 2, 3 * length // 4], axis)

    tensor = store(*shape)
    by_rank = [segments_of(share) for share in tensor.shares(Shard(axis, segments=(2, 1, 1)))]
    for index, expected in enumerate(segments_of(tensor.values)):
        joined = np.concatenate([segments[index] for segments in by_rank], axis)
        np.testing.assert_array_equal(joined, expected)


@pytest.mark.parametrize(
    "shard", [COLUMN_PARALLEL, EXPERT_PARALLEL], ids=["column-parallel", "expert-parallel"]
)
def test_stacked_projections_are_split_one_by_one(store, shard):
    tensor = store(4, 24, 64)
    gate, up = tensor.fused_shares(
        {"gate": (FusedRows(0, 8), shard), "up": (FusedRows(8, 16), shard)}
    )
    np.testing.assert_array_equal(np.concatenate(gate, shard.axis), tensor.values[:, :8])
    np.testing.assert_array_equal(np.concatenate(up, shard.axis), tensor.values[:, 8:])


def test_alternating_projections_are_split_by_heads(store):
    num_heads, head_dim = 4, 3
    num_rows = 2 * num_heads * head_dim
    tensor = store(num_rows, 64)
    query_rows = FusedRows(0, num_rows, 2 * head_dim, (range(head_dim),))
    gate_rows = FusedRows(0, num_rows, 2 * head_dim, (range(head_dim, 2 * head_dim),))
    query, gate = tensor.fused_shares(
        {"query": (query_rows, COLUMN_PARALLEL), "gate": (gate_rows, COLUMN_PARALLEL)}
    )
    by_head = tensor.values.reshape(num_heads, 2 * head_dim, 64)
    np.testing.assert_array_equal(np.vstack(query), np.vstack(by_head[:, :head_dim]))
    np.testing.assert_array_equal(np.vstack(gate), np.vstack(by_head[:, head_dim:]))


def test_quantizing_on_loading_pads_rows_to_whole_blocks_with_zeros(tmp_path):
    tensor = StoredTensor(tmp_path, (12, 48), "F32", tp_size=2)
    loaded = np.vstack(tensor.shares(COLUMN_PARALLEL, load_as="Q8_0"))
    assert loaded.shape == (12, 64)
    np.testing.assert_allclose(loaded[:, :48], tensor.values, atol=0.02)
    assert not loaded[:, 48:].any()
