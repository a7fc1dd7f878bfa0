"""Placements and splits on emulated GPUs give the same logits as one device."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import pytest

import llmdeploy
from tests.kit.logits import generate_greedy, greedy_ids, random_tokens, recipe
from tests.kit.reference import Reference

PROMPT = random_tokens(70)


@dataclass(frozen=True)
class Case:
    model: str
    num_gpus: int
    kernels: str = "cpu"
    split: str | None = None
    placement: dict[str, str] = field(default_factory=dict)  # from a regex to a place

    def recipe(self, path):
        keys = recipe(path, self.kernels, context=128, parallel=1)
        keys["profile"] = {"extends": "emulated", "gpus": {"0": {"count": self.num_gpus}}}
        if self.split:
            keys["split"] = self.split
        if self.placement:
            keys["placement"] = [{"regex": regex, "to": to} for regex, to in self.placement.items()]
        return keys


CASES = {
    "pinned host memory": Case(
        "tiny-gpt-oss", num_gpus=1, kernels="xla", placement={"exps|token_embd|0.attn": "host"}
    ),
    "experts on the cpu": Case("tiny-deepseek2", num_gpus=1, placement={"(up|down)_exps": "cpu"}),
    "tensors of one block in several places": Case(
        "tiny-qwen35moe",
        num_gpus=2,
        placement={"attn_k|ssm_beta|0.ssm_conv|norm": "cpu", r"\.1\.": "gpu:1", "_up": "host"},
    ),
    "layer split": Case("tiny-gemma4", num_gpus=4, split="layer"),
    "tensor split": Case("tiny-qwen35moe", num_gpus=2, split="tensor"),
    "tensor split with sandwich norms": Case("tiny-gemma4", num_gpus=2, split="tensor"),
    "tensor split with biases": Case(
        "tiny-gpt-oss", num_gpus=2, kernels="xla", split="tensor", placement={"exps": "host"}
    ),
    "expert split": Case("tiny-deepseek2", num_gpus=4, split="expert"),
}


def is_packed_matrix(array):
    return array.dtype == np.int32 and array.ndim > 2


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_logits_match_the_reference_and_memory_is_as_planned(model_file, case):
    path = model_file(case.model)
    plan = llmdeploy.plan(case.recipe(path))
    assert all(plan.memory[f"gpu:{index}"].weights for index in range(case.num_gpus))
    if plan.model.tp_size > 1:
        assert plan.model.layers[0].blocks[0].tp_size == case.num_gpus

    reference = Reference(path)
    with llmdeploy.load(plan) as llm:
        assert np.abs(llm.logits(PROMPT) - reference.logits(PROMPT)).max() < 2e-3
        output = greedy_ids(llm, PROMPT, 4)
        expected_logits = reference.logits(PROMPT + output)[len(PROMPT) - 1 : -1]
        assert output == expected_logits.argmax(axis=1).tolist()
        assert greedy_ids(llm, PROMPT, 4) == output  # This one hits the prefix cache.

        # Activations move between sites, and no matrix does.
        for step in llm.engine.runner.steps.values():
            assert bool(step.transferred_arrays) == (len(plan.sites) > 1)
            assert not any(is_packed_matrix(array) for array in step.transferred_arrays)

        for pool, allocated in llm.memory().items():
            planned = plan.memory[pool]
            assert allocated["weights"] == planned.weights
            assert allocated["cache"] == planned.cache
            assert allocated["scratch"] <= planned.scratch


def test_a_plan_that_just_fits_serves_every_stream_at_full_context(model_file):
    keys = recipe(model_file("tiny-gpt-oss"), "cpu", context=512, parallel=3, cache_tokens=1536)
    keys |= {"profile": "emulated", "placement": [{"regex": ".", "to": "gpu:0"}]}
    needed = llmdeploy.plan(keys).memory["gpu:0"].total
    assert not llmdeploy.plan(keys, [f"gpu_memory={needed - 1} B"]).fits

    prompts = [random_tokens(400, seed) for seed in range(3)]
    with llmdeploy.load(keys, [f"gpu_memory={needed} B"]) as llm, ThreadPoolExecutor(3) as clients:
        results = clients.map(lambda prompt: generate_greedy(llm, prompt, 112), prompts)
        assert [len(result.tokens) for result in results] == [512] * 3
        assert llm.memory()["gpu:0"].total() <= needed
