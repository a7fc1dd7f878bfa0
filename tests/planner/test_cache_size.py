"""How large the planner makes the KV cache and the host cache."""

import pytest

import llmdeploy
from llmdeploy.planner.planner import make_plan
from llmdeploy.plans.saved import read_plan, save_plan
from llmdeploy.spec.loading import load_recipe


def places(plan):
    return {name: tensor.place for name, tensor in plan.tensors.items()}


@pytest.mark.parametrize("context", ["8k", "32k", "64k", "128k"])
@pytest.mark.parametrize("name", ["qwen3.6-27b", "gpt-oss-20b", "llama-3-8b"])
def test_the_pool_grows_into_free_memory_and_moves_no_weights(plan_for, name, context):
    plan = plan_for(name, "rtx-4090", f"serving.context={context}")
    smallest = plan_for(
        name, "rtx-4090", f"serving.context={context}", f"serving.cache_tokens={context}"
    )
    assert plan.fits and places(plan) == places(smallest)
    capacity = plan.capacity
    gpu = plan.memory["gpu:0"]
    assert capacity.context <= capacity.cache_tokens <= 4 * capacity.context
    assert capacity.cache_tokens == 4 * capacity.context or gpu.total > 0.97 * gpu.capacity


def test_the_plan_says_where_a_q8_0_cache_would_keep_the_model_on_the_gpu(plan_for):
    plan = plan_for("qwen3.6-27b", "rtx-4090", "serving.context=128k")
    with_q8 = plan_for(
        "qwen3.6-27b", "rtx-4090", "serving.context=128k", "quantization.kv_cache=q8_0"
    )
    (notice,) = plan.notices
    speeds = (
        f"{with_q8.predicted.decode_tps:.1f} tokens/s instead of {plan.predicted.decode_tps:.1f}"
    )
    assert speeds in notice and "quantization.kv_cache=q8_0" in notice
    assert not with_q8.notices


def test_a_host_cache_is_planned_counted_and_saved(plan_for, tmp_path):
    plan = plan_for("llama-3-8b", "gh200-144g", "serving.context=8k")
    without = plan_for(
        "llama-3-8b", "gh200-144g", "serving.context=8k", "serving.host_cache_tokens=0"
    )
    assert plan.capacity.host_cache_tokens == 4 * plan.capacity.cache_tokens
    assert plan.memory["host"].cache == 4 * plan.memory["gpu:0"].cache
    assert without.memory["host"].cache == 0
    save_plan(plan, tmp_path / "plan.json")
    assert read_plan(tmp_path / "plan.json").capacity == plan.capacity


def test_a_default_host_cache_goes_by_the_memory_that_is_installed(model_file):
    keys = {"model": {"source": model_file("llama-3-8b")}, "profile": "gh200-144g"}
    plan = make_plan(load_recipe(keys, ["serving.context=8k"]), installed_host_memory=12 << 30)
    assert plan.capacity.host_cache_tokens and plan.memory["host"].total < 10 << 30


def test_a_host_cache_that_is_too_large_or_useless_is_refused(plan_for):
    plan = plan_for("llama-3-8b", "rtx-4090", "serving.context=8k", "serving.host_cache_tokens=9m")
    assert not plan.fits and plan.remedies == ("--set serving.host_cache_tokens=0",)
    with pytest.raises(llmdeploy.InputError, match="in host memory already"):
        plan_for("llama-3-8b", "cpu", "serving.host_cache_tokens=8k")
