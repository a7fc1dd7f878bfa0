"""Whole steps on the GPU kernels, against the float64 reference."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import llmdeploy
from llmdeploy.plans.capacity import StepShape
from llmdeploy.runner import batch
from llmdeploy.runner.array_specs import state_specs
from llmdeploy.runner.loader import load_weights
from llmdeploy.runner.sites import Devices, Sites
from llmdeploy.runner.step import step
from tests.kit import make_gguf
from tests.kit.reference import Reference

pytestmark = pytest.mark.gpu_kernels

# The emulator runs one thread block at a time, so these models are smaller than the tiny ones.
SMALL_DIMS = {"layers": 2, "dim": 64, "heads": 2, "kv_heads": 1, "ff": 96, "expert_ff": 32}
# For each model, these are the options of its blueprint, and its changes to SMALL_DIMS.
MODELS = {
    "tiny-gpt-oss": ({}, {}),
    "tiny-gemma4": ({"period": 2}, {}),
    "tiny-deepseek2": (
        {"q_rank": 64, "kv_rank": 64, "dense_layers": 1},
        {"experts": 8, "experts_used": 2},
    ),
    "tiny-qwen35moe": (
        {"k_heads": 1, "v_heads": 2, "state": 32, "shared_ff": 32},
        {"layers": 4, "head_dim": 64, "experts_used": 1},
    ),
}
DECODE = StepShape(tokens=1, sequences=1, logit_rows=1)
PREFILL = StepShape(tokens=16, sequences=1, logit_rows=16)


def write_small_model(name, path):
    options, dims = MODELS[name]
    tiny = make_gguf.TINY[name]
    small = replace(
        tiny, build=partial(tiny.build, **options), dims=replace(tiny.dims, **(SMALL_DIMS | dims))
    )
    with patch.dict(make_gguf.MODELS, {name: small}):
        make_gguf.write(name, path)


def plan_with_small_steps(path):
    serving = {"context": 64, "parallel": 1}
    plan = llmdeploy.plan({"model": {"source": path}, "profile": "rtx-3090", "serving": serving})
    capacity = plan.capacity.model_copy(update={"steps": (DECODE, PREFILL)})
    return plan.model_copy(update={"capacity": capacity})


def mosaic_logits(path, ops, tokens):
    """Prefills 11 tokens, and decodes a twelfth."""
    plan = plan_with_small_steps(path)
    sites = Sites(plan, Devices(jax.devices("cpu")[0], jax.devices()))
    weights = load_weights(sites, (plan.source.folder(), plan.source.header()))
    state = jax.tree.map(jnp.zeros_like, state_specs(plan))
    logits = []
    for shape, start, end in ((PREFILL, 0, 11), (DECODE, 11, 12)):
        num_tokens = end - start
        chunk = batch.SequenceChunk(
            tokens=tokens[start:end], start_position=start, slot=0, pages=[0], logit_rows=num_tokens
        )
        run_step = jax.jit(partial(step, plan, lambda site: ops, shape))
        inputs = batch.pack([chunk], shape, 1)
        step_logits, state = run_step(weights, state, inputs, np.zeros(16, np.int32))
        logits.append(step_logits[:num_tokens])
    return np.concatenate(logits)


@pytest.mark.parametrize("name", MODELS)
def test_prefill_and_decode_match_the_reference(name, mosaic, tmp_path):
    path = tmp_path / "small.gguf"
    write_small_model(name, path)
    tokens = list(range(40, 52))
    assert (
        np.abs(mosaic_logits(path, mosaic(), tokens) - Reference(path).logits(tokens)).max() < 0.05
    )
