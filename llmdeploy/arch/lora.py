"""LoRA: a matrix W acts as W + B @ A, where A has few rows and B as few columns.

The two stay apart from W, which would lose a small change in being quantized again.
"""

from dataclasses import replace

from llmdeploy.arch.tensors import TensorSpec, Weight
from llmdeploy.checkpoint.header import Header


def lora_names(matrix: str) -> tuple[str, str]:
    """The names of A and B for `NAME.weight`."""
    stem = matrix.removesuffix(".weight")
    return f"{stem}.lora_a.weight", f"{stem}.lora_b.weight"


def is_lora(name: str) -> bool:
    return name.endswith(lora_names(""))


def lora_ranks(header: Header) -> dict[str, int]:
    """The rank of each matrix that the header has a pair for."""
    b_tensors = {name: header.tensors.get(lora_names(name)[1]) for name in header.tensors}
    return {name: b.shape[-1] for name, b in b_tensors.items() if b}


def lora_specs(matrix: TensorSpec, rank: int) -> list[TensorSpec]:
    """A is split as the matrix's inputs are, and B as its outputs are. Both follow its site."""
    *stack, rows, columns = matrix.shape
    a_name, b_name = lora_names(matrix.name)
    common = replace(matrix, is_output=False, can_pad=False)
    a_weights = tuple(_a_weight(weight, rank) for weight in matrix.weights)
    b_weights = tuple(_b_weight(weight, rank) for weight in matrix.weights)
    return [
        replace(common, name=a_name, shape=(*stack, rank, columns), weights=a_weights),
        replace(common, name=b_name, shape=(*stack, rows, rank), weights=b_weights),
    ]


def _a_weight(weight: Weight, rank: int) -> Weight:
    *stack, _, columns = weight.shape
    splits_outputs = weight.shard and weight.shard.axis == len(stack)
    return replace(
        weight,
        name=lora_names(weight.name)[0],
        shape=(*stack, rank, columns),
        rows=None,
        shard=None if splits_outputs else weight.shard,
    )


def _b_weight(weight: Weight, rank: int) -> Weight:
    splits_inputs = weight.shard and weight.shard.axis == len(weight.shape) - 1
    return replace(
        weight,
        name=lora_names(weight.name)[1],
        shape=(*weight.shape[:-1], rank),
        shard=None if splits_inputs else weight.shard,
    )
