"""The planned scratch memory, compared with what XLA needs for a compiled step."""

from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

import llmdeploy
from llmdeploy.runner.cache_copier import CacheCopier
from llmdeploy.runner.model_runner import stage_step
from llmdeploy.runner.sites import Devices, Sites


@pytest.mark.parametrize(
    ("name", "kernels"), [("qwen3.6-27b", "cpu"), ("qwen3.6-27b", "xla"), ("llama-3-8b", "xla")]
)
def test_scratch_does_not_grow_with_the_layers(model_file, name, kernels):
    recipe = {
        "model": {"source": model_file(name, layers=20)},
        "kernels": kernels,
        "serving": {"context": 1024, "parallel": 8, "speculative": {"type": "ngram"}},
    }
    plan = llmdeploy.plan(recipe, ["profile.host.memory=64GiB"])
    largest_step = stage_step(Sites(plan, Devices(jax.devices()[0])), plan.capacity.steps[-1])
    with ThreadPoolExecutor(1) as pool:
        largest_step.compile(pool)
    needed = max(largest_step.scratch_bytes().values())
    assert 0 <= plan.memory["host"].scratch - needed < 100 << 20


@pytest.mark.parametrize("name", ["qwen3.6-27b", "gpt-oss-20b"])
def test_saving_and_restoring_a_checkpoint_fit_the_scratch(model_file, name):
    recipe = {"model": {"source": model_file(name)}, "serving": {"context": 4096}}
    plan = llmdeploy.plan(recipe, ["profile.host.memory=64GiB"])
    with ThreadPoolExecutor(1) as pool:
        copier = CacheCopier(Sites(plan, Devices(jax.devices()[0])), pool)
    for function in copier.functions:
        assert max(function.scratch_bytes().values()) <= plan.memory["host"].scratch
