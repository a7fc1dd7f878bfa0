"""Placements and splits on emulated GPUs give the logits of one device."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import llmdeploy
from tests.kit.logits import generate_greedy, greedy_ids, random_tokens, recipe
from tests.kit.reference import Reference

TOKENS = random_tokens(70)


def rule(regex, to):
    return {"regex": regex, "to": to}


CASES = {
    "pinned": ("tiny-gpt-oss", 1, "xla", {"placement": [rule("exps|token_embd|0.attn", "host")]}),
    "experts on the cpu": (
        "tiny-deepseek2",
        1,
        "cpu",
        {"placement": [rule("(up|down)_exps", "cpu")]},
    ),
    "anything anywhere": (
        "tiny-qwen35moe",
        2,
        "cpu",
        {
            "placement": [
                rule("attn_k|ssm_beta|0.ssm_conv|norm", "cpu"),
                rule(r"\.1\.", "gpu:1"),
                rule("_up", "host"),
            ]
        },
    ),
    "layers on 4": ("tiny-gemma4", 4, "cpu", {"split": "layer"}),
    "tensors on 2": ("tiny-qwen35moe", 2, "cpu", {"split": "tensor"}),
    "sandwiched tensors": ("tiny-gemma4", 2, "cpu", {"split": "tensor"}),
    "biased tensors": (
        "tiny-gpt-oss",
        2,
        "xla",
        {"split": "tensor", "placement": [rule("exps", "host")]},
    ),
    "experts on 4": ("tiny-deepseek2", 4, "cpu", {"split": "expert"}),
}


@pytest.mark.parametrize(("name", "gpus", "kernels", "keys"), CASES.values(), ids=CASES)
def test_results_and_memory_are_as_planned(model_file, name, gpus, kernels, keys):
    path, profile = model_file(name), {"extends": "emulated", "gpus": {"0": {"count": gpus}}}
    plan = llmdeploy.plan(
        recipe(path, kernels, context=128, parallel=1) | keys | {"profile": profile}
    )
    assert all(plan.memory[f"gpu:{n}"].weights for n in range(gpus))
    reference = Reference(path)
    with llmdeploy.load(plan) as llm:
        assert np.abs(llm.logits(TOKENS) - reference.logits(TOKENS)).max() < 2e-3
        answer = greedy_ids(llm, TOKENS, 4)
        assert reference.logits(TOKENS + answer)[69:-1].argmax(1).tolist() == answer
        assert greedy_ids(llm, TOKENS, 4) == answer  # from the prefix cache
        for staged in llm.engine.runner.steps.values():  # activations move, and no matrix does
            assert bool(staged.transferred_arrays) == (len(plan.sites) > 1)
            assert not [x for x in staged.transferred_arrays if x.dtype == np.int32 and x.ndim > 2]
        for pool, held in llm.memory().items():
            planned = plan.memory[pool]
            assert (held["weights"], held["cache"]) == (planned.weights, planned.cache)
            assert held["scratch"] <= planned.scratch
    if plan.model.tp_size > 1:
        assert plan.model.layers[0].blocks[0].tp_size == gpus


def test_a_plan_that_just_fits_serves_every_stream_at_full_context(model_file):
    keys = recipe(model_file("tiny-gpt-oss"), "cpu", context=512) | {"profile": "emulated"}
    keys |= {"placement": [rule(".", "gpu:0")]}
    needed = llmdeploy.plan(keys).memory["gpu:0"].total
    assert not llmdeploy.plan(keys, [f"gpu_memory={needed - 1} B"]).fits
    with llmdeploy.load(keys, [f"gpu_memory={needed} B"]) as llm, ThreadPoolExecutor(3) as clients:
        answers = clients.map(lambda n: generate_greedy(llm, random_tokens(400, n), 112), range(3))
        assert [len(request.tokens) for request in answers] == [512] * 3
        assert llm.memory()["gpu:0"].total() <= needed
