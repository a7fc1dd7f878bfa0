"""Refuses a model whose types or sizes a family of kernels cannot compute."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from llmdeploy.arch.config import BlockModel
from llmdeploy.checkpoint.header import TensorInfo
from llmdeploy.errors import InputError, RecipeError
from llmdeploy.ops.cpu import sizes as cpu_sizes
from llmdeploy.plans.model_plan import ModelPlan, PlacedTensor
from llmdeploy.plans.sites import CPU
from llmdeploy.spec.recipe import KernelFamily
from llmdeploy.units import format_bytes
from pallas_kernels import gpu_sizes
from pallas_kernels.format_limits import unmet_requirement
from pallas_kernels.formats import FORMATS
from pallas_kernels.heads import CACHE_BLOCK, CACHE_TYPES


class Multiples(NamedTuple):
    """What a model's sizes must be multiples of."""

    columns: int = 1
    head_dim: int = 1
    v_head_dim: int = 1
    rotary_dim: int = 2


_MULTIPLES = {
    "cpu": Multiples(
        columns=cpu_sizes.COLUMN_MULTIPLE,
        head_dim=cpu_sizes.HEAD_DIM_MULTIPLE,
        v_head_dim=cpu_sizes.V_HEAD_DIM_MULTIPLE,
    ),
    "pallas": Multiples(
        columns=gpu_sizes.COLUMN_MULTIPLE,
        head_dim=gpu_sizes.HEAD_DIM_MULTIPLE,
        v_head_dim=gpu_sizes.V_HEAD_DIM_MULTIPLE,
        rotary_dim=gpu_sizes.ROTARY_DIM_MULTIPLE,
    ),
    "gemm": Multiples(),
    "xla": Multiples(),
}


def head_dim_multiple(family: KernelFamily) -> int:
    """What a vision encoder pads its heads to. Plain XLA gains from the CPU's alignment too."""
    return max(_MULTIPLES[family].v_head_dim, _MULTIPLES["cpu"].v_head_dim)


def weight_type_problem(type_name: str, plan: ModelPlan) -> str | None:
    """The end of a message, or None. The planner may move any tensor to the CPU's kernels."""
    if type_name not in FORMATS:
        return f"which is not supported; llmdeploy runs {', '.join(FORMATS)}"
    weight_format = FORMATS[type_name]
    for family in (plan.kernels.family, plan.cpu_kernels.family):
        if need := unmet_requirement(weight_format, family):
            problem = f"which the {family} kernels cannot run: they need {need}"
            if unmet_requirement(weight_format, "xla"):
                return problem
            return f"{problem}. Set `kernels: xla` to run it slowly"
    return None


def check_sizes(
    family: KernelFamily,
    model: BlockModel,
    tensors: Mapping[str, TensorInfo | PlacedTensor],
    cache_type: str,
) -> None:
    for heads in model.attention_heads:
        if CACHE_TYPES[cache_type].quantized and heads.head_dim % CACHE_BLOCK:
            raise RecipeError(
                ("quantization", "kv_cache"),
                f"{cache_type} needs a head size that is a multiple of "
                f"{CACHE_BLOCK}, and this model's is {heads.head_dim}",
            )
    for what, size, multiple in _size_requirements(_MULTIPLES[family], model, tensors):
        if size % multiple:
            raise InputError(
                f"the {family} kernels need {what} in multiples of {multiple}, and this model "
                f"has {size}. Set `kernels: xla` to run it on the slower reference kernels"
            )


def _size_requirements(
    multiples: Multiples, model: BlockModel, tensors: Mapping[str, TensorInfo | PlacedTensor]
) -> Iterator[tuple[str, int, int]]:
    """What each size is called, the size, and what it must be a multiple of."""
    yield "widths", model.hidden_size, multiples.columns
    for layer in dict.fromkeys(model.layers):
        for work in layer.work(model.hidden_size):
            if work.recurrence:
                for length in work.recurrence.run_lengths:
                    yield "states", length, multiples.head_dim
                yield "states", work.recurrence.head_dim, multiples.columns
            if work.attention:
                yield "heads", work.attention.head_dim, multiples.head_dim
                if (
                    work.attention.latent_dim
                    or work.attention.head_dim > gpu_sizes.MAX_HEAD_DIM_PER_WARP
                ):
                    yield "values", work.attention.v_head_dim, multiples.v_head_dim
                yield "rotary parts", work.attention.rotary_dim, multiples.rotary_dim
            if work.indexer:
                yield "heads", work.indexer.head_dim, multiples.head_dim
    for name, spec in model.tensors.items():
        for weight in spec.weights if spec.is_matrix else ():
            *stack, rows, columns = weight.matrix_shape(tensors[name].type)
            yield "widths", columns, multiples.columns
            if stack:  # the results of a stack's matrices lie side by side
                yield "widths", rows, multiples.columns


def addressing_problem(plan: ModelPlan) -> str | None:
    """The Pallas kernels index an array with 32 bits."""
    if plan.kernels.family != "pallas":
        return None
    sizes = {
        name: tensor.total_bytes // plan.model.tp_size
        for name, tensor in plan.tensors.items()
        if tensor.site != CPU
    }
    layers_on_gpus = {layer for layer, site in plan.layers_with_state if site != CPU}
    sizes["one layer's cache"] = max(map(plan.state_bytes, layers_on_gpus), default=0)
    name = max(sizes, key=sizes.__getitem__)
    if sizes[name] > gpu_sizes.MAX_ARRAY_BYTES:
        limit = format_bytes(gpu_sizes.MAX_ARRAY_BYTES)
        return f"{name} takes {format_bytes(sizes[name])}, past the GPU kernels' {limit}"
    return None
