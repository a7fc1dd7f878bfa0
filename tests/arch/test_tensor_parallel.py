"""Which blocks tensor parallelism splits, and which every device computes whole."""

from dataclasses import replace

import pytest

from llmdeploy.arch.from_header import read_model_config
from llmdeploy.arch.tensor_parallel import shard_model, shard_where_possible, sharded_outputs
from tests.kit.editing import header_of
from tests.kit.make_gguf import TINY

pytestmark = pytest.mark.quick


def shard(header, tp_size=2, expert_parallel=False, types=None):
    """Splits a model as if its file held the tensors in `types` in those types."""
    in_file = dict(header.tensors)
    for name, type_name in (types or {}).items():
        in_file[name] = replace(in_file[name], type=type_name)
    return shard_where_possible(read_model_config(header), tp_size, expert_parallel, in_file)


def tp_sizes(model):
    return [[block.tp_size for block in layer.blocks] for layer in model.layers]


# Each of two devices would read 384 of ffn_down's 768 inputs, and 128 of attn_output's 256.
# Those are whole blocks of Q8_0, which has 32 weights in one, but not of Q4_K, which has 256.
@pytest.mark.parametrize(
    ("matrix", "type_name", "expected"),
    [
        ("ffn_down", "Q8_0", [2, 2]),
        ("ffn_down", "Q4_K", [2, 1]),
        ("attn_output", "Q4_K", [1, 2]),
        ("ffn_up", "Q4_K", [2, 2]),  # A column-parallel matrix is split between its rows.
    ],
)
def test_a_block_stays_whole_if_a_quantization_block_would_be_cut(
    tiny, matrix, type_name, expected
):
    model = shard(header_of(tiny), types={f"blk.1.{matrix}.weight": type_name})
    assert tp_sizes(model) == [[2, 2], expected, [2, 2]]


def test_no_tensor_of_a_block_that_stays_whole_is_split(tiny):
    model = shard(header_of(tiny), types={"blk.1.ffn_down.weight": "Q4_K"})
    for projection in ("ffn_gate", "ffn_up", "ffn_down"):
        spec = model.tensors[f"blk.1.{projection}.weight"]
        (weight,) = spec.weights
        assert weight.shard is None
        assert weight.shape == spec.shape


def test_attention_stays_whole_with_fewer_kv_heads_than_devices(tiny):
    assert tp_sizes(shard(header_of(tiny), tp_size=4)) == [[1, 4]] * 3


def test_each_segment_must_hold_whole_quantization_blocks(model_file):
    """A device reads 256 of ssm_out's inputs, but as four separate runs of 64."""
    header = header_of(model_file("tiny-qwen35moe"))
    types = {"blk.0.ssm_out.weight": "Q4_K", "blk.1.ssm_out.weight": "Q8_0"}
    first, second, *_ = shard(header, types=types).layers
    assert first.blocks[0].tp_size == 1
    assert second.blocks[0].tp_size == 2


@pytest.mark.parametrize(("expert_parallel", "expected"), [(False, 1), (True, 2)])
def test_expert_parallelism_cuts_no_quantization_block(model_file, expert_parallel, expected):
    header = header_of(model_file("tiny-qwen35moe"))
    types = {"blk.0.ffn_down_exps.weight": "Q4_K"}
    _, moe = shard(header, expert_parallel=expert_parallel, types=types).layers[0].blocks
    assert moe.tp_size == expected
    assert moe.shared_expert.tp_size == 2


@pytest.mark.parametrize("name", TINY)
def test_sharded_outputs_are_enough_to_split_a_model_the_same_way_again(model_file, name):
    """A saved plan holds only those names."""
    header = header_of(model_file(name))
    whole = read_model_config(header)
    assert sharded_outputs(whole) == []
    layer_0_quantized = {
        spec.name: "Q4_K" for spec in whole.tensors.values() if spec.is_output and spec.layer == 0
    }
    for tp_size, expert_parallel in ((2, False), (4, False), (2, True)):
        for types in ({}, layer_0_quantized):
            split = shard(header, tp_size, expert_parallel, types)
            restored = shard_model(whole, tp_size, expert_parallel, sharded_outputs(split))
            assert restored == split
    assert sharded_outputs(shard(header))
