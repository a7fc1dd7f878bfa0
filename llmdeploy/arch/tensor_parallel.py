"""Splits a model's blocks among devices, for tensor parallelism and expert parallelism.

A block is split only if every device gets whole heads and whole quantization blocks. Otherwise
every device computes all of it.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from llmdeploy.arch.block import SHARD_MULTIPLE, TensorParallel
from llmdeploy.arch.config import ModelConfig
from llmdeploy.arch.tensors import Weight
from llmdeploy.checkpoint.header import TensorInfo, block_size


def shard_model(
    model: ModelConfig, tp_size: int, expert_parallel: bool, allowed: Collection[str]
) -> ModelConfig:
    """Splits each block whose output matrix is among `allowed`, if its sizes divide."""

    def split_within(*prefixes: str) -> TensorParallel:
        def allows(name: str) -> bool:
            return all(prefix + name in allowed for prefix in prefixes)

        return TensorParallel(tp_size, expert_parallel, allows)

    # Layers that share a KV cache must be split alike.
    prefixes_by_cache = defaultdict(list)
    for i in range(len(model.layers)):
        prefixes_by_cache[model.layer_anchor(i)].append(model.layer_prefix(i))
    layers = []
    for i, layer in enumerate(model.layers):
        split = split_within(*prefixes_by_cache[model.layer_anchor(i)])
        layers.append(replace(layer, blocks=tuple(block.sharded(split) for block in layer.blocks)))
    head = model.head.sharded(split_within(""))
    return replace(model, layers=tuple(layers), head=head, tp_size=tp_size)


def shard_where_possible(
    model: ModelConfig, tp_size: int, expert_parallel: bool, in_file: Mapping[str, TensorInfo]
) -> ModelConfig:
    ignoring_types = shard_model(model, tp_size, expert_parallel, allowed=model.tensors)
    forbidden = {
        name
        for name, spec in ignoring_types.tensors.items()
        if spec.is_matrix and any(_cuts_a_block(w, in_file[name].type) for w in spec.weights)
    }
    if not forbidden:
        return ignoring_types
    return shard_model(model, tp_size, expert_parallel, allowed=model.tensors.keys() - forbidden)


def sharded_outputs(model: ModelConfig) -> list[str]:
    """The output matrix of each block that is split. `shard_model` makes the same model of them."""
    return [
        name
        for name, spec in model.tensors.items()
        if spec.weights[0].shard and (spec.is_output or name == model.head.anchor)
    ]


def _cuts_a_block(matrix: Weight, type_name: str) -> bool:
    """Quantization blocks run along the inputs, so only a row-parallel matrix can cut one."""
    if not matrix.shard or matrix.shard.axis != len(matrix.shape) - 1:
        return False
    multiple = max(SHARD_MULTIPLE, block_size(type_name)[0])
    return any(length % multiple for length in matrix.shard.segment_lengths(matrix.shape[-1]))
