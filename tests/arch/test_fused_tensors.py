"""Projections that llama.cpp's converter stacks in one tensor give what they give apart."""

import numpy as np
import pytest

import llmdeploy
from llmdeploy import InputError
from llmdeploy.quantize.convert import prepare_gguf
from tests.kit.editing import rewrite, stored_tensors
from tests.kit.logits import random_tokens, recipe
from tests.kit.reference import Reference

FUSIONS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),  # always, for dense Qwen3.5
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),  # with --fuse-qkv
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),  # with --fuse-gate-up-exps
}
TWO_GPUS = {"profile": {"extends": "emulated", "gpus": {"0": {"count": 2}}}}


def fuse(source, target, fusions=tuple(FUSIONS)):
    tensors, changes = stored_tensors(source), {}
    for layer in range(16):
        for fused in fusions:
            for suffix, axis in (("weight", -2), ("bias", -1)):
                names = [f"blk.{layer}.{stem}.{suffix}" for stem in FUSIONS[fused]]
                if all(name in tensors for name in names):
                    stacked = np.concatenate([tensors[name] for name in names], axis)
                    changes |= dict.fromkeys(names) | {f"blk.{layer}.{fused}.{suffix}": stacked}
    assert changes
    return rewrite(source, target, tensors=changes)


@pytest.mark.parametrize(
    ("name", "fusions", "keys"),
    [
        ("tiny-qwen35", FUSIONS, {}),
        ("tiny-qwen35moe", FUSIONS, TWO_GPUS | {"split": "tensor"}),
        ("tiny-gpt-oss", ["attn_qkv"], TWO_GPUS | {"split": "tensor", "kernels": "xla"}),
        (
            "tiny-qwen35",
            FUSIONS,
            {
                "profile": "emulated",
                "placement": [
                    {"match": "*.attn_qkv_gate.*", "to": "cpu"},
                    {"regex": "ssm_beta_alpha|attn_qkv", "to": "host"},
                ],
            },
        ),
    ],
    ids=["cpu", "tensor split", "biases under a tensor split", "placement rules"],
)
def test_logits_and_memory(model_file, tmp_path, name, fusions, keys):
    source, tokens = model_file(name), random_tokens(16)
    path = fuse(source, tmp_path / "fused.gguf", fusions)
    with llmdeploy.load(recipe(path, "cpu", context=16, parallel=1) | keys) as llm:
        assert np.abs(llm.logits(tokens) - Reference(source).logits(tokens)).max() < 2e-3
        for pool, held in llm.memory().items():
            assert held["weights"] == llm.plan.memory[pool].weights
    if "split" in keys:
        assert all(layer.blocks[0].tp_size == 2 for layer in llm.plan.model.layers)


def test_quantized_they_give_the_logits_of_the_separate_tensors(model_file, tmp_path):
    source, logits = model_file("tiny-qwen35"), []
    for path in (source, fuse(source, tmp_path / "fused.gguf")):
        settings = recipe(path, "cpu", context=4, parallel=1)
        with llmdeploy.load(settings, ["quantization.weights=Q4_0"]) as llm:
            logits.append(llm.logits(random_tokens(4)))
    np.testing.assert_allclose(*logits, atol=1e-4)


def test_a_fused_tensor_gets_the_bits_of_its_value_projection(model_file, tmp_path):
    source = model_file("tiny-qwen35")
    apart, fused = (
        prepare_gguf(llmdeploy.plan(recipe(path), ["quantization.weights=Q4_K_M"]))[1].tensors
        for path in (source, fuse(source, tmp_path / "fused.gguf"))
    )
    types = [fused[f"blk.{i}.attn_qkv_gate.weight"].type for i in range(3)]
    assert types == [apart[f"blk.{i}.attn_qkv.weight"].type for i in range(3)]
    assert "Q6_K" in types


def test_a_projection_that_is_stored_twice_is_refused(model_file, tmp_path):
    source = model_file("tiny-qwen35")
    name = "blk.0.ssm_alpha.weight"
    fused = fuse(source, tmp_path / "fused.gguf")
    both = rewrite(fused, tmp_path / "both.gguf", tensors={name: stored_tensors(source)[name]})
    with pytest.raises(InputError, match=name):
        llmdeploy.plan(recipe(both))
