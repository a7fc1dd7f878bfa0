"""Projections that a file fuses into one tensor give the same logits as separate ones."""

import numpy as np
import pytest

import llmdeploy
from llmdeploy import InputError
from tests.kit.editing import rewrite, stored_tensors
from tests.kit.fusing import FUSIONS, fuse
from tests.kit.logits import random_tokens, recipe
from tests.kit.reference import Reference

TENSOR_SPLIT = {"profile": {"extends": "emulated", "gpus": {"0": {"count": 2}}}, "split": "tensor"}
PLACEMENT_RULES = {
    "profile": "emulated",
    "placement": [
        {"match": "*.attn_qkv_gate.*", "to": "cpu"},
        {"regex": "ssm_beta_alpha|attn_qkv", "to": "host"},
    ],
}


@pytest.mark.parametrize(
    ("name", "fusions", "recipe_keys"),
    [
        pytest.param("tiny-qwen35", FUSIONS, {}, id="cpu"),
        pytest.param("tiny-qwen35moe", FUSIONS, TENSOR_SPLIT, id="tensor split"),
        pytest.param(
            "tiny-gpt-oss",
            ["attn_qkv"],
            TENSOR_SPLIT | {"kernels": "xla"},
            id="biases under a tensor split",
        ),
        pytest.param("tiny-qwen35", FUSIONS, PLACEMENT_RULES, id="placement rules"),
    ],
)
def test_logits_match_the_reference_and_memory_is_as_planned(
    model_file, tmp_path, name, fusions, recipe_keys
):
    separate = model_file(name)
    fused = fuse(separate, tmp_path / "fused.gguf", fusions)
    tokens = random_tokens(16)
    with llmdeploy.load(recipe(fused, "cpu", context=16, parallel=1) | recipe_keys) as llm:
        assert np.abs(llm.logits(tokens) - Reference(separate).logits(tokens)).max() < 2e-3
        for pool, allocated in llm.memory().items():
            assert allocated["weights"] == llm.plan.memory[pool].weights
    if "split" in recipe_keys:
        assert all(layer.blocks[0].tp_size == 2 for layer in llm.plan.model.layers)


def test_quantized_fused_tensors_give_the_logits_of_separate_ones(model_file, tmp_path):
    def quantized_logits(path):
        recipe_keys = recipe(path, "cpu", context=4, parallel=1)
        with llmdeploy.load(recipe_keys, ["quantization.weights=Q4_0"]) as llm:
            return llm.logits(random_tokens(4))

    separate = model_file("tiny-qwen35")
    fused = fuse(separate, tmp_path / "fused.gguf")
    np.testing.assert_allclose(quantized_logits(separate), quantized_logits(fused), atol=1e-4)


def test_a_projection_that_is_stored_twice_is_refused(model_file, tmp_path):
    separate = model_file("tiny-qwen35")
    fused = fuse(separate, tmp_path / "fused.gguf")
    name = "blk.0.ssm_alpha.weight"
    both = rewrite(fused, tmp_path / "both.gguf", tensors={name: stored_tensors(separate)[name]})
    with pytest.raises(InputError, match=name):
        llmdeploy.plan(recipe(both))
