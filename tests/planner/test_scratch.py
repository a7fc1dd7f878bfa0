"""The planned scratch memory, compared with what XLA needs for a compiled step."""

from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

import llmdeploy
from llmdeploy.runner.model_runner import stage_step
from llmdeploy.runner.sites import Devices, Sites


@pytest.mark.parametrize(
    ("name", "kernels"), [("qwen3.6-27b", "cpu"), ("qwen3.6-27b", "xla"), ("llama-3-8b", "xla")]
)
def test_scratch_does_not_grow_with_the_layers(model_file, name, kernels):
    recipe = {
        "model": {"source": model_file(name, layers=24)},
        "kernels": kernels,
        "serving": {"context": 1024, "parallel": 8, "speculative": {"type": "ngram"}},
    }
    plan = llmdeploy.plan(recipe, ["profile.host.memory=64GiB"])
    largest_step = stage_step(Sites(plan, Devices(jax.devices()[0])), plan.capacity.steps[-1])
    with ThreadPoolExecutor(1) as pool:
        largest_step.compile(pool)
    needed = max(largest_step.scratch_bytes().values())
    assert 0 <= plan.memory["host"].scratch_bytes - needed < 100 << 20
