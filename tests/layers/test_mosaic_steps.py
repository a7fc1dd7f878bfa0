"""Whole steps on the GPU kernels, against the float64 reference."""

from dataclasses import replace
from functools import partial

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

# The emulator runs one block at a time, so these are smaller still than the tiny models.
SMALL = {"layers": 2, "dim": 64, "heads": 2, "kv_heads": 1, "ff": 96, "expert_ff": 32}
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


@pytest.mark.parametrize("name", MODELS)
def test_a_prompt_and_a_decoded_token(name, mosaic, monkeypatch, tmp_path):
    tiny, (options, sizes) = make_gguf.TINY[name], MODELS[name]
    small = replace(
        tiny, build=partial(tiny.build, **options), dims=replace(tiny.dims, **SMALL | sizes)
    )
    monkeypatch.setitem(make_gguf.MODELS, name, small)
    make_gguf.write(name, path := tmp_path / "small.gguf")
    plan = llmdeploy.plan(
        {
            "model": {"source": path},
            "profile": "rtx-3090",
            "serving": {"context": 64, "parallel": 1},
        }
    )
    steps = (
        StepShape(tokens=1, sequences=1, logit_rows=1),
        StepShape(tokens=16, sequences=1, logit_rows=16),
    )
    plan = plan.model_copy(update={"capacity": plan.capacity.model_copy(update={"steps": steps})})
    ops, prompt, reference = mosaic(), list(range(40, 52)), Reference(path)
    weights = load_weights(
        Sites(plan, Devices(jax.devices("cpu")[0], jax.devices())),
        (plan.source.folder(), plan.source.header()),
    )
    state, logits = jax.tree.map(jnp.zeros_like, state_specs(plan)), []
    for shape, start, end in ((steps[1], 0, 11), (steps[0], 11, 12)):
        run = batch.SequenceChunk(
            tokens=prompt[start:end],
            start_position=start,
            slot=0,
            pages=[0],
            logit_rows=end - start,
        )
        traced = jax.jit(partial(step, plan, lambda site: ops, shape))
        rows, state = traced(weights, state, batch.pack([run], shape, 1), np.zeros(16, np.int32))
        logits.append(rows[: end - start])
    assert np.abs(np.concatenate(logits) - reference.logits(prompt)).max() < 0.05
