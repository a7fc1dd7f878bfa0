"""Features that published files have and the tiny models lack, compared with llama.cpp.

Each variant is a function that returns the settings and the tensors to change in a tiny model.
"""

import gguf
import numpy as np
import pytest

import llmdeploy
from tests.kit import oracle
from tests.kit.editing import rewrite, stored_tensors
from tests.kit.logits import random_tokens, recipe

LLAMA_LAYERS = range(3)


def as_architecture(path, old, new):
    """Returns the settings that relabel a file of the architecture `old` as one of `new`."""
    settings = {"general.architecture": new}
    for key, field in gguf.GGUFReader(path).fields.items():
        if key.startswith(f"{old}."):
            settings[key.replace(old, new, 1)] = field.contents()
    return settings


def removing(tensors, *name_parts):
    """Returns the changes that remove each tensor whose name holds one of `name_parts`."""
    return {name: None for name in tensors if any(part in name for part in name_parts)}


def random_vector(size, rng, mean=0.0):
    return np.float32(rng.normal(mean, 0.2, size))


def qwen2(path, tensors, rng):
    changes = removing(tensors, "rope_freqs")
    for layer in LLAMA_LAYERS:
        for projection, size in (("attn_q", 256), ("attn_k", 128), ("attn_v", 128)):
            changes[f"blk.{layer}.{projection}.bias"] = random_vector(size, rng)
    return as_architecture(path, "llama", "qwen2"), changes


def mixtral(path, tensors, rng):
    settings = as_architecture(path, "qwen3moe", "llama") | {"llama.feed_forward_length": 256}
    return settings, removing(tensors, "q_norm", "k_norm")


def llama_with_yarn_and_scales(path, tensors, rng):
    settings = {
        "llama.rope.scaling.type": "yarn",
        "llama.rope.scaling.factor": 4.0,
        "llama.rope.scaling.original_context_length": 64,
    }
    scales = {
        f"blk.{layer}.{projection}.scale": random_vector(1, rng, mean=1)
        for layer in LLAMA_LAYERS
        for projection in ("attn_v", "ffn_up")
    }
    return settings, scales


def llama_with_fused_qkv(path, tensors, rng):
    changes = removing(tensors, "attn_q.", "attn_k.", "attn_v.")
    for layer in LLAMA_LAYERS:
        qkv = [tensors[f"blk.{layer}.attn_{part}.weight"] for part in "qkv"]
        changes[f"blk.{layer}.attn_qkv.weight"] = np.vstack(qkv)
    return {"llama.rope.scaling.factor": 2.0}, changes


def qwen35_with_scales(path, tensors, rng):
    projections = ("blk.3.attn_q", "blk.0.attn_qkv", "blk.1.ssm_out")
    scales = {f"{projection}.scale": random_vector(1, rng, mean=2) for projection in projections}
    return {}, scales


def dense_gemma4(path, tensors, rng):
    settings = {"gemma4.expert_count": 0, "gemma4.expert_used_count": 0}
    return settings, removing(tensors, "_exps", "gate_inp", "_norm_1", "_norm_2")


def deepseek_with_fused_experts_and_softmax(path, tensors, rng):
    settings = {
        "deepseek2.expert_gating_func": 1,
        "deepseek2.expert_weights_norm": False,
        "deepseek2.rope.scaling.yarn_log_multiplier": 0.0707,
    }
    changes = removing(tensors, "gate_exps", "ffn_up_exps")
    for layer in (2, 3):
        gate_and_up = [tensors[f"blk.{layer}.ffn_{part}_exps.weight"] for part in ("gate", "up")]
        changes[f"blk.{layer}.ffn_gate_up_exps.weight"] = np.concatenate(gate_and_up, axis=1)
    return settings, changes


@pytest.mark.parametrize(
    ("base", "variant"),
    [
        ("tiny-llama", qwen2),
        ("tiny-llama", llama_with_yarn_and_scales),
        ("tiny-llama", llama_with_fused_qkv),
        ("tiny-qwen3moe", mixtral),
        ("tiny-qwen35", qwen35_with_scales),
        ("tiny-gemma4", dense_gemma4),
        ("tiny-deepseek2", deepseek_with_fused_experts_and_softmax),
    ],
)
def test_a_variant_gives_the_logits_of_llama_cpp(model_file, llama_cpp, tmp_path, base, variant):
    llama_cpp("llama-results")
    source = model_file(base)
    settings, tensors = variant(source, stored_tensors(source), np.random.default_rng(0))
    path = rewrite(source, tmp_path / "variant.gguf", settings, tensors)
    tokens = random_tokens(40)
    with llmdeploy.load(recipe(path, "cpu", context=64, parallel=1)) as llm:
        difference = np.abs(llm.logits(tokens) - oracle.logits(path, tokens)).max()
    tolerance = 0.01 if "gemma" in base else 1e-3  # llama.cpp's GELU goes through float16.
    assert difference < tolerance
