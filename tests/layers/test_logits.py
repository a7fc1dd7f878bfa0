"""The logits of whole models, compared with the float64 reference and with llama.cpp."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import llmdeploy
from llmdeploy.plans.model_plan import ModelPlan
from llmdeploy.quantize.convert import prepare_gguf
from pallas_kernels.heads import CACHE_TYPES
from tests.kit import oracle
from tests.kit.logits import generate_greedy, greedy_ids, kl_divergence, random_tokens, recipe
from tests.kit.make_gguf import TINY
from tests.kit.reference import Reference

FLOAT32_TOLERANCE = 2e-3
TINY_MODELS = [
    pytest.param(name, marks=pytest.mark.quick) if name == "tiny-llama" else name
    for name in TINY
    if name != "tiny-qwen35"  # tiny-qwen35-mtp has the same layers.
]
TEXT = (
    "The lighthouse keeper climbed the stairs every evening at dusk. He trimmed the wick, wiped "
    "the salt from the glass, and wrote the weather in a ledger: wind from the west, 14 knots, "
    "rain by morning. In 1921 the lamp was replaced by an electric one, and he learned to repair "
    "motors instead.\n\ndef mean(values):\n    return sum(values) / len(values)\n\nThe capital of "
    "Australia is Canberra, although many people believe that it is Sydney. Water boils at a lower "
    "temperature on a mountain because the pressure of the air is lower there."
)


@pytest.fixture(scope="module", params=TINY_MODELS)
def float32_model(request, model_file):
    """A tiny model on the xla kernels with a float32 KV cache, and its float64 reference."""
    path = model_file(request.param)
    with llmdeploy.load(recipe(path)) as llm:
        yield llm, Reference(path)


def assert_greedy(logits, tokens):
    """Each token must have the largest logit of its row, or one that ties with it."""
    chosen_logits = logits[np.arange(len(logits)), tokens]
    assert (logits.max(axis=1) - chosen_logits).max() < FLOAT32_TOLERANCE


def test_prefill_matches_the_reference(float32_model):
    llm, reference = float32_model
    tokens = random_tokens(500)  # They fill several pages, and wrap a sliding window's ring buffer.
    logits = llm.logits(tokens)
    assert logits.dtype == np.float32
    assert np.abs(logits - reference.logits(tokens)).max() < FLOAT32_TOLERANCE


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_batched_decoding_matches_the_reference(float32_model, async_scheduling, monkeypatch):
    llm, reference = float32_model
    monkeypatch.setattr(ModelPlan, "async_scheduling", async_scheduling)
    prompts = [random_tokens(length, seed=length) for length in (1, 300, 63, 7, 20)]
    with ThreadPoolExecutor(len(prompts)) as clients:
        outputs = list(clients.map(lambda prompt: greedy_ids(llm, prompt, 12), prompts))
    for prompt, output in zip(prompts, outputs, strict=True):
        assert len(output) == 12
        assert_greedy(reference.logits(prompt + output)[len(prompt) - 1 : -1], output)


def test_a_prefix_cache_hit_matches_the_reference(float32_model):
    llm, reference = float32_model
    prefix = random_tokens(420, seed=9)  # It is longer than a sliding window's ring buffer.
    prompts = {
        "first": prefix,
        "repeated": prefix,
        "extended": prefix + random_tokens(30),
        "first branch": prefix[:200] + [1] * 70,
        "second branch": prefix[:200] + [2] * 70,
    }
    num_cached = {}
    for case, prompt in prompts.items():
        result = generate_greedy(llm, prompt, 3)
        expected = reference.logits(result.tokens)[len(prompt) - 1 : -1]
        assert_greedy(expected, result.tokens[-3:])
        assert np.abs(np.array(result.logits) - expected).max() < FLOAT32_TOLERANCE
        num_cached[case] = result.output.num_cached_tokens
    assert num_cached["first"] == 0
    assert num_cached["repeated"] >= 384
    assert num_cached["extended"] >= 384
    assert num_cached["second branch"] == 192


def test_allocated_memory_is_what_the_plan_counted(float32_model):
    llm, _ = float32_model
    planned = llm.plan.memory["host"]
    allocated = llm.memory()["host"]
    assert allocated["weights"] == planned.weights
    assert allocated["cache"] == planned.cache
    assert allocated["scratch"] <= planned.scratch <= allocated["scratch"] + (100 << 20)


@pytest.mark.parametrize("name", TINY_MODELS)
def test_the_cpu_kernels_match_the_reference(model_file, name):
    path = model_file(name)
    tokens = random_tokens(700)
    expected = Reference(path).logits(tokens)
    max_divergence = 0.01 if name == "tiny-gpt-oss" else 1e-6  # Only gpt-oss is quantized.
    with llmdeploy.load(recipe(path, "cpu", parallel=1)) as llm:
        assert abs(kl_divergence(expected, llm.logits(tokens))) < max_divergence
        assert llm.memory()["host"]["scratch"] <= llm.plan.memory["host"].scratch


MODELS_FOR_CACHE_TYPES = [
    "tiny-qwen3",
    "tiny-gpt-oss",
    "tiny-qwen35",
    "tiny-deepseek2",
    "tiny-gemma4",
]


@pytest.mark.parametrize(
    ("name", "cache_type"), list(zip(MODELS_FOR_CACHE_TYPES, CACHE_TYPES, strict=True))
)
def test_the_cpu_and_xla_kernels_agree_for_each_kv_cache_type(model_file, name, cache_type):
    def logits_on(kernels):
        recipe_keys = recipe(model_file(name), kernels, cache_type, context=64, parallel=1)
        with llmdeploy.load(recipe_keys) as llm:
            return llm.logits(random_tokens(64))

    assert kl_divergence(logits_on("xla"), logits_on("cpu"), np.median) < 2e-3


def quantized_llama_cpp_logits(path, tokens):
    # It gets one token at a time. Otherwise it hands the batch to BLAS and rounds no activations.
    return oracle.logits(path, tokens, dequantize=False, ubatch=1)


@pytest.mark.parametrize("name", ["tiny-qwen3", "tiny-deepseek2", "tiny-qwen35", "tiny-gemma4"])
def test_q4_k_m_is_about_as_accurate_as_in_llama_cpp(model_file, llama_cpp, name):
    llama_cpp("llama-results")
    tokens = random_tokens(200)
    recipe_keys = recipe(model_file(name), "cpu", context=256, parallel=1)
    with llmdeploy.load(recipe_keys, ["quantization.weights=Q4_K_M"]) as llm:
        logits = llm.logits(tokens)
        folder, header = prepare_gguf(llm.plan)
    path = folder.fetch(header.tensors["token_embd.weight"].file)
    expected = Reference(path).logits(tokens)
    # These are medians, since in both programs rounding sometimes picks another expert.
    ours = kl_divergence(expected, logits, np.median)
    theirs = kl_divergence(expected, quantized_llama_cpp_logits(path, tokens), np.median)
    assert 0 < ours <= 1.5 * theirs


@pytest.fixture(scope="module")
def smollm2_reference(smollm2):
    """The quantized file, the tokens of TEXT, and the reference's logits for them."""
    (path,) = Path(os.environ["LLMDEPLOY_CACHE"]).glob("models/SmolLM2-135M*Q8_0*.gguf")
    tokens = smollm2.tokenize(TEXT)
    return path, tokens, Reference(path).logits(tokens)


def test_smollm2_stays_close_to_the_reference(smollm2, smollm2_reference):
    _, tokens, expected = smollm2_reference
    # The limit is 1.5 times llama.cpp's divergence, for machines that cannot run the next test.
    assert kl_divergence(expected, smollm2.logits(tokens)) < 0.0043


def test_smollm2_is_about_as_accurate_as_in_llama_cpp(smollm2, smollm2_reference, llama_cpp):
    llama_cpp("llama-results")
    path, tokens, expected = smollm2_reference
    ours = kl_divergence(expected, smollm2.logits(tokens))
    theirs = kl_divergence(expected, quantized_llama_cpp_logits(path, tokens))
    print(f"KL divergence: ours {ours:.6f}, llama.cpp {theirs:.6f}")
    assert ours <= 1.5 * theirs < 0.01
