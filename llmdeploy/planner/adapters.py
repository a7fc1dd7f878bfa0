"""Adds a recipe's LoRA adapters to a model's header, to be placed and counted with it."""

from collections import Counter
from dataclasses import replace

from llmdeploy.arch.block import SHARD_MULTIPLE
from llmdeploy.arch.lora import lora_names
from llmdeploy.checkpoint.adapters import Adapter, locate_adapter, read_lora_pairs
from llmdeploy.checkpoint.header import Header, TensorInfo
from llmdeploy.errors import InputError, RecipeError
from llmdeploy.spec.recipe import Model
from pallas_kernels.arithmetic import round_up

_LORA_TYPE = "F16"


def with_adapters(header: Header, model: Model) -> tuple[Header, tuple[Adapter, ...]]:
    """All adapters of one matrix are joined into one pair, whose rank is the sum of theirs."""
    adapters = []
    ranks: Counter[str] = Counter()
    for i, stated in enumerate(model.adapters):
        try:
            adapter = Adapter(locate_adapter(stated.source, stated.revision), stated.scale)
            pairs = read_lora_pairs(adapter, header)
        except InputError as error:
            raise RecipeError(("model", "adapters", i, "source"), str(error)) from None
        adapters.append(adapter)
        for matrix, pair in pairs:
            ranks[matrix] += pair.rank
    tensors = dict(header.tensors)
    for matrix, rank in ranks.items():
        *stack, rows, columns = header.tensors[matrix].shape
        rank = round_up(rank, SHARD_MULTIPLE)
        shapes = (*stack, rank, columns), (*stack, rows, rank)
        for name, shape in zip(lora_names(matrix), shapes, strict=True):
            tensors[name] = TensorInfo(shape, _LORA_TYPE, file="", offset=0)
    return replace(header, tensors=tensors), tuple(adapters)
