"""Where the planner puts the tensors of published models, of which it reads only the headers."""

import pytest

import llmdeploy
from llmdeploy.spec.loading import builtin_names
from tests.kit.make_gguf import SKELETONS

BUILTIN_RECIPES = [name for name in builtin_names("recipes") if not name.startswith("smollm")]
# These recipes' GPUs are too small for all of the experts, and this is where the rest go.
OFFLOADED_EXPERTS = {
    "deepseek-v3.1-gh200": {"host"},
    "kimi-k2-gh200": {"host"},
    "gpt-oss-20b-rtx-3070": {"cpu"},
}


def weight_places(plan, name_part):
    return {
        tensor.place
        for name, tensor in plan.tensors.items()
        if name_part in name and name.endswith("weight")
    }


@pytest.mark.quick
@pytest.mark.parametrize("name", BUILTIN_RECIPES)
def test_each_builtin_recipe_fits_with_all_but_experts_on_the_gpu(model_file, name):
    skeleton = next(model for model in SKELETONS if name.startswith(model))
    plan = llmdeploy.plan(name, [f"model.source={model_file(skeleton)}"])
    assert plan.fits
    assert all(place.startswith("gpu") for place in weight_places(plan, "attn_"))
    assert weight_places(plan, "_exps") & {"host", "cpu"} == OFFLOADED_EXPERTS.get(name, set())
    has_several_gpus = "-2x-" in name or "-8x-" in name
    assert bool(plan.split) == has_several_gpus


@pytest.mark.quick
def test_deepseek_fills_the_gpu_and_beats_offloading_all_experts(plan_for):
    automatic = plan_for("deepseek-v3.1", "gh200-144g")
    manual = plan_for("deepseek-v3.1", "gh200-144g", placement=[{"regex": "exps", "to": "host"}])
    gpu = automatic.memory["gpu:0"]
    assert 0.93 <= gpu.total / gpu.capacity <= 1
    assert automatic.predicted.decode_tps > 1.3 * manual.predicted.decode_tps
    assert automatic.predicted.bottleneck == "host link"
    assert manual.rules[0].tensors == 174
    assert manual.rules[0].bytes == manual.memory["host"].weights


def test_each_suggested_remedy_makes_the_plan_fit(plan_for):
    def plan_with(*settings):
        too_large = ("serving.context=128k", "profile.host.memory=16 GiB")
        return plan_for("llama-3-8b", "rtx-3070", *too_large, *settings)

    plan = plan_with()
    assert not plan.fits
    assert len(plan.remedies) == 2
    assert plan.remedies[0] in plan.shortfall()
    for remedy in plan.remedies:
        assert plan_with(*remedy.replace("--set", "").split()).fits
    assert not plan_for("kimi-k2", "rtx-4090").remedies


def test_unified_memory_is_counted_once(plan_for):
    plan = plan_for("gpt-oss-120b", "dgx-spark", placement=[{"layers": "0-9", "to": "cpu"}])
    assert plan.fits
    assert sum(pool.capacity for pool in plan.memory.values()) == 128e9
    assert not plan_for("deepseek-v3.1", "radeon-8060s").fits


@pytest.mark.quick
def test_splits_follow_the_shares_and_the_links(plan_for):
    def on_two_gpus(*settings):
        two_gpus = ("profile.gpus.0.count=2", "serving.context=4k")
        return plan_for("qwen3.6-27b", "h100", *two_gpus, *settings)

    memory = on_two_gpus("shares=[3, 1]").memory
    first, second = memory["gpu:0"], memory["gpu:1"]
    assert 2.7 < (first.weights + first.cache) / (second.weights + second.cache) < 3.3
    assert on_two_gpus("profile.link.peers=450 GB/s").split == "tensor"
    assert on_two_gpus("profile.link.bandwidth=1 GB/s").split is None
    assert on_two_gpus("profile.link.bandwidth=1 GB/s", "gpu_memory=12 GiB").split == "layer"


@pytest.mark.quick
@pytest.mark.parametrize(("profile", "dequantizes"), [("rtx-3070", False), ("rtx-4080", True)])
def test_the_gemm_route_pushes_no_matrix_off_the_gpu(plan_for, profile, dequantizes):
    plan = plan_for("llama-3-8b", profile, "serving.context=4k", "serving.cache_tokens=16k")
    assert plan.fits
    assert bool(plan.kernels.dequantized_bytes) == dequantizes
    places = {tensor.place for name, tensor in plan.tensors.items() if name.startswith("blk.")}
    assert places == {"gpu:0"}
