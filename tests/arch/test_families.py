"""Every model family against llama.cpp, on the test kit's tiny models."""

from dataclasses import replace

import numpy as np
import pytest

import llmdeploy
from llmdeploy.arch.block import Layer
from llmdeploy.arch.models import llama
from llmdeploy.arch.registry import MODEL_FAMILIES
from tests.kit import make_gguf, oracle
from tests.kit.editing import rewrite
from tests.kit.logits import random_tokens, recipe
from tests.kit.reference import Reference

TOKENS = random_tokens(24)


def logits_of(path):
    with llmdeploy.load(recipe(path, "xla", context=32, parallel=1)) as llm:
        return llm.logits(TOKENS)


@pytest.mark.parametrize("name", make_gguf.TINY)
def test_logits_are_llama_cpps(model_file, llama_cpp, name):
    llama_cpp("llama-results")
    path = model_file(name)
    tolerance = 0.01 if "gemma" in name else 1e-3  # llama.cpp's GELU goes through float16
    assert np.abs(logits_of(path) - oracle.logits(path, TOKENS)).max() < tolerance


def test_deepseeks_attn_factor_applies_beside_its_yarn_multiplier(model_file, llama_cpp, tmp_path):
    llama_cpp("llama-results")
    settings = {"deepseek2.rope.scaling.attn_factor": 1.3}
    path = rewrite(model_file("tiny-deepseek2"), tmp_path / "model.gguf", settings)
    assert np.abs(logits_of(path) - oracle.logits(path, TOKENS)).max() < 1e-3


def test_a_layer_without_rope_is_one_whose_angles_vanish(model_file, tmp_path, monkeypatch):
    def without_rope(settings, layer):
        attention, mlp = llama.read_layer(settings, layer).blocks
        return Layer((replace(attention, rope=None), mlp))

    tiny = model_file("tiny-llama")
    huge_divisors = {"rope_freqs.weight": np.full(32, 1e30, np.float32)}
    expected = Reference(rewrite(tiny, tmp_path / "still.gguf", tensors=huge_divisors)).logits(
        TOKENS
    )
    monkeypatch.setitem(MODEL_FAMILIES, "llama", replace(llama.FAMILY, read_layer=without_rope))
    path = rewrite(tiny, tmp_path / "nope.gguf", tensors={"rope_freqs.weight": None})
    assert np.abs(logits_of(path) - expected).max() < 2e-3
