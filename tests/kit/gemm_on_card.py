"""Compiles the gemm kernels for an absent CUDA card, and prints a JSON line for each program.

python -m tests.kit.gemm_on_card PROFILE [MODEL.gguf ...]

It compiles each weight type's fused matvec alone, then each model's smallest and largest step.
"""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp

import llmdeploy
from llmdeploy.ops.gemm import GemmOps
from llmdeploy.spec.loading import load_profile
from pallas_kernels.formats import FORMATS
from pallas_kernels.gemm.matvec import matvec
from pallas_kernels.lanes import lanes
from pallas_kernels.layout import packed_shape
from pallas_kernels.matrix import Matrix
from tests.kit.absent_gpu import AbsentGpu
from tests.kit.compile_for_card import gemm_types, kernel_launches, step_report

_ROWS = 8192
_COLUMNS = 4096
_COMMON_TYPES = ("Q4_K", "Q6_K", "Q8_0", "F16")


def matvec_report(card, type_name, num_tokens, num_experts=0):
    layout = lanes(FORMATS[type_name])
    shape = (num_experts, _ROWS, _COLUMNS) if num_experts else (_ROWS, _COLUMNS)
    matrix = Matrix(card.spec(packed_shape(layout, shape), jnp.int32), layout, shape)
    x = card.spec((num_tokens, _COLUMNS), jnp.float32)
    experts = card.spec((num_tokens,), jnp.int32) if num_experts else None
    compiled = jax.jit(matvec).lower(x, matrix, experts).compile(GemmOps.compiler_options)
    return {
        "name": type_name,
        "tokens": num_tokens,
        "weights": _ROWS * _COLUMNS,
        "temporary_bytes": compiled.memory_analysis().temp_size_in_bytes,
        "launches": len(kernel_launches(compiled.as_text())),
        "gemms": gemm_types(compiled.as_text()),
    }


def reports(profile, *models):
    gpu = load_profile(profile)[0].gpu
    card = AbsentGpu(gpu.architecture, processors=gpu.processors, bandwidth=gpu.bandwidth.value)
    for type_name in FORMATS:
        yield matvec_report(card, type_name, num_tokens=1)
        if type_name in _COMMON_TYPES:
            yield matvec_report(card, type_name, num_tokens=4)
        yield matvec_report(card, type_name, num_tokens=4, num_experts=16)
    for model in models:
        recipe = {"model": {"source": model}, "profile": profile, "kernels": "gemm"}
        plan = llmdeploy.plan(recipe, ["serving.context=8k"])
        for shape in (plan.capacity.steps[0], plan.capacity.steps[-1]):
            title = {"name": Path(model).stem, "tokens": shape.tokens}
            yield title | step_report(card, plan, shape)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    for report in reports(*sys.argv[1:]):
        print(json.dumps(report), flush=True)
