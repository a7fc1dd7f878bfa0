"""Compiles the gemm kernels for an absent CUDA card, and prints a JSON line for each program.

python -m tests.kit.gemm_on_card PROFILE [MODEL.gguf ...]

First each weight type's fused product alone, then each model's smallest and largest step.
"""

import math
import sys
from json import dumps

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
from tests.kit.compile_for_card import gemm_types, launches_of, whole_step


def fused_products(card):
    for name, fmt in FORMATS.items():
        for tokens, stack in ((1, ()), (4, ()), (4, (16,))):
            if tokens > 1 and not stack and name not in ("Q4_K", "Q6_K", "Q8_0", "F16"):
                continue
            shape = (*stack, 8192, 4096)
            words = card.spec(packed_shape(lanes(fmt), shape), jnp.int32)
            x, experts = card.spec((tokens, 4096), jnp.float32), card.spec((tokens,), jnp.int32)
            lowered = jax.jit(matvec).lower(
                x, Matrix(words, lanes(fmt), shape), experts if stack else None
            )
            compiled = lowered.compile(GemmOps.compiler_options)
            yield {
                "name": name,
                "tokens": tokens,
                "weights": math.prod(shape[-2:]),
                "temporary_bytes": compiled.memory_analysis().temp_size_in_bytes,
                "launches": len(launches_of(compiled.as_text())),
                "gemms": gemm_types(compiled.as_text()),
            }


def reports(profile, *models):
    gpu = load_profile(profile)[0].gpu
    card = AbsentGpu(gpu.architecture, 1, gpu.processors, gpu.bandwidth.value)
    yield from fused_products(card)
    for model in models:
        plan = llmdeploy.plan(
            {"model": {"source": model}, "profile": profile, "kernels": "gemm"},
            ["serving.context=8k"],
        )
        for shape in (plan.capacity.steps[0], plan.capacity.steps[-1]):
            name = model.rpartition("/")[2].removesuffix(".gguf")
            yield {"name": name, "tokens": shape.tokens} | whole_step(card, plan, shape)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    for report in reports(*sys.argv[1:]):
        print(dumps(report), flush=True)
