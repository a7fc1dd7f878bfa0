"""Whole models on the gemm kernels: their logits, and what the planner says of them."""

import numpy as np
import pytest

import llmdeploy
from llmdeploy.planner import kernel_choice
from llmdeploy.planner.speed import StepCosts
from tests.kit.logits import generate_greedy, kl_divergence, random_tokens, recipe
from tests.kit.reference import Reference

HOST_EXPERTS = {"placement": [{"regex": "exps|attn_q", "to": "host"}]}
TWO_GPUS = {"profile": {"extends": "emulated", "gpus": {"0": {"count": 2}}}, "split": "expert"}


@pytest.mark.parametrize(
    ("name", "layers", "recipe_keys"),
    [
        ("tiny-llama", 1, {}),
        ("tiny-qwen3moe", 1, TWO_GPUS),
        ("tiny-qwen3moe", 1, HOST_EXPERTS),
        ("tiny-gpt-oss", 2, {}),
        ("tiny-deepseek2", 3, {}),
        ("tiny-qwen35", 4, {}),
        ("tiny-gemma4", 3, {}),
    ],
    ids=["llama", "split", "host", "gpt-oss", "deepseek2", "qwen35", "gemma4"],
)
@pytest.mark.usefixtures("unchecked_kernels")
def test_every_architecture_prefills_and_decodes(
    model_file, name, layers, recipe_keys, monkeypatch
):
    monkeypatch.setitem(
        kernel_choice._STEP_TOKENS, "gemm", (1, 128)
    )  # the fused matvec, and the GEMM
    path = model_file(name, layers)
    prompt = random_tokens(150)
    settings = recipe(path, "gemm", "f16", context=256, parallel=1) | {"profile": "emulated"}
    with llmdeploy.load(settings | recipe_keys) as llm:
        assert llm.plan.kernels.family == "gemm" and "cpu" not in llm.plan.sites
        request = generate_greedy(llm, prompt, 5)
    expected = Reference(path).logits(request.tokens)[len(prompt) - 1 : -1]
    # This takes the median, since rounding may tip a close choice of experts.
    assert abs(kl_divergence(expected, np.array(request.logits), np.median)) < 2e-5


def test_gemm_needs_a_gpu(tiny):
    with pytest.raises(llmdeploy.InputError, match="gemm needs a GPU"):
        llmdeploy.plan(recipe(tiny, "gemm") | {"profile": "cpu"})


def test_predictions_follow_the_route(model_file):
    model = {"source": model_file("llama-3-8b")}
    radeon = StepCosts(llmdeploy.plan({"model": model, "profile": "rx-7900-xtx"}))

    def seconds(tokens, depth=0):
        return sum(radeon.seconds(tokens, 1, depth).values())

    weights = 7e9  # in the layers
    assert 2 * weights * 2048 / 123e12 < seconds(2048) < 1
    assert seconds(9) > 4 * weights / 960e9  # written as float16, and read back
    assert seconds(1) < 3 * radeon.bytes_read(1, 0) / 960e9
    assert seconds(600) > 0.9 * seconds(1024)  # the padding is computed
    assert seconds(1, 32768) > seconds(1) + 3 * 32768 * 131072 / 960e9
