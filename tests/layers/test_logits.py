"""Whole models against the float64 reference and llama.cpp."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import llmdeploy
from llmdeploy.plans.model_plan import ModelPlan
from llmdeploy.runner.model_runner import stage_step
from llmdeploy.runner.sites import Devices, Sites
from pallas_kernels import composed
from tests.kit import oracle
from tests.kit.logits import generate_greedy, greedy_ids, kl_divergence, random_tokens, recipe
from tests.kit.make_gguf import TINY
from tests.kit.reference import Reference

NAMES = [name for name in TINY if name != "tiny-qwen35"]  # its -mtp twin covers it
TEXT = (
    "The lighthouse keeper climbed the stairs every evening at dusk. He trimmed the wick, wiped "
    "the salt from the glass, and wrote the weather in a ledger: wind from the west, 14 knots, "
    "rain by morning. In 1921 the lamp was replaced by an electric one, and he learned to repair "
    "motors instead.\n\ndef mean(values):\n    return sum(values) / len(values)\n\nThe capital of "
    "Australia is Canberra, although many people believe that it is Sydney. Water boils at a lower "
    "temperature on a mountain because the pressure of the air is lower there."
)


@pytest.fixture(scope="module", params=NAMES)
def exact(request, model_file):
    path = model_file(request.param)
    with llmdeploy.load(recipe(path)) as llm:
        yield llm, Reference(path)


def test_the_exact_path_matches_float64(exact):
    llm, reference = exact
    tokens = random_tokens(500)  # past several pages, and around the ring of a sliding window
    logits = llm.logits(tokens)
    assert logits.dtype == np.float32
    assert np.abs(logits - reference.logits(tokens)).max() < 2e-3


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_batched_decoding_follows_the_reference(exact, async_scheduling, monkeypatch):
    llm, reference = exact
    monkeypatch.setattr(ModelPlan, "async_scheduling", async_scheduling)
    prompts = [random_tokens(n, seed=n) for n in (1, 300, 63, 7, 20)]
    with ThreadPoolExecutor(5) as clients:
        answers = list(clients.map(lambda prompt: greedy_ids(llm, prompt, 12), prompts))
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = reference.logits(prompt + answer)[len(prompt) - 1 : -1]
        assert (logits.max(1) - logits[np.arange(12), answer]).max() < 2e-3


def test_a_request_that_resumes_from_the_prefix_cache_follows_the_reference(exact):
    llm, reference = exact
    start, cached = random_tokens(420, seed=9), []  # past the ring of a sliding window
    for prompt in (
        start,
        start,
        start + random_tokens(30),
        start[:200] + [1] * 70,
        start[:200] + [2] * 70,
    ):
        request = generate_greedy(llm, prompt, 3)
        logits = reference.logits(request.tokens)[len(prompt) - 1 : -1]
        assert (logits.max(1) - logits[np.arange(3), request.tokens[-3:]]).max() < 2e-3
        assert np.abs(np.array(request.logits) - logits).max() < 2e-3
        cached.append(request.output.num_cached_tokens)
    assert cached[0] == 0 and min(cached[1:3]) >= 384 and cached[4] == 192


def test_weights_and_cache_are_what_the_plan_counted(exact):
    plan, held = exact[0].plan, exact[0].memory()["host"]
    pool = plan.memory["host"]
    assert (held["weights"], held["cache"]) == (pool.weights, pool.cache)
    assert held["scratch"] <= pool.scratch <= held["scratch"] + (100 << 20)


@pytest.mark.parametrize("name", NAMES)
def test_the_cpu_kernels_match_float64(model_file, name):
    tokens, path = random_tokens(700), model_file(name)
    expected, limit = Reference(path).logits(tokens), 0.01 if name == "tiny-gpt-oss" else 1e-6
    with llmdeploy.load(recipe(path, "cpu", parallel=1)) as llm:
        assert abs(kl_divergence(expected, llm.logits(tokens))) < limit  # only gpt-oss is quantized
        assert llm.memory()["host"]["scratch"] <= llm.plan.memory["host"].scratch


@pytest.fixture(scope="module")
def smollm2_exact(smollm2):
    (path,) = Path(os.environ["LLMDEPLOY_CACHE"]).glob("models/SmolLM2-135M*Q8_0*.gguf")
    tokens = smollm2.tokenize(TEXT)
    return path, tokens, Reference(path).logits(tokens)


def test_smollm2_stays_close_to_its_exact_logits(smollm2, smollm2_exact):
    _, tokens, expected = smollm2_exact
    # 1.5 times what llama.cpp gives on this text, for machines that cannot run the next test.
    assert kl_divergence(expected, smollm2.logits(tokens)) < 0.0043


def test_smollm2_is_about_as_accurate_as_in_llama_cpp(smollm2, smollm2_exact, llama_cpp):
    llama_cpp("llama-results")
    path, tokens, expected = smollm2_exact
    # One token at a time, or llama.cpp hands the batch to BLAS and rounds nothing.
    theirs = oracle.logits(path, tokens, dequantize=False, ubatch=1)
    ours, peer = kl_divergence(expected, smollm2.logits(tokens)), kl_divergence(expected, theirs)
    print(f"KL divergence: ours {ours:.6f}, llama.cpp {peer:.6f}")
    assert ours <= 1.5 * peer < 0.01


@pytest.mark.parametrize(
    ("name", "kernels"), [("qwen3.6-27b", "cpu"), ("qwen3.6-27b", "xla"), ("llama-3-8b", "xla")]
)
def test_scratch_does_not_grow_with_the_layers(model_file, name, kernels):
    serving = {"context": 1024, "parallel": 8, "speculative": {"type": "ngram"}}
    plan = llmdeploy.plan(
        {"model": {"source": model_file(name, 24)}, "kernels": kernels, "serving": serving},
        ["profile.host.memory=64GiB"],
    )
    staged = stage_step(Sites(plan, Devices(jax.devices()[0])), plan.capacity.steps[-1])
    with ThreadPoolExecutor(1) as pool:
        staged.compile(pool)
    assert 0 <= plan.memory["host"].scratch_bytes - max(staged.scratch_bytes().values()) < 100 << 20


def test_the_plain_step_lowers_for_rocm(model_file):
    plan = llmdeploy.plan({"model": {"source": model_file("gpt-oss-20b", 2)}, "profile": "mi300x"})
    sites = Sites(plan, Devices(jax.devices()[0], jax.devices()[1:]))
    assert plan.kernels.family == "gemm"
    for shape in plan.capacity.steps:
        ((_, traced),) = stage_step(sites, shape).traced.values()
        text = traced.lower(lowering_platforms=("rocm",)).as_text()
        assert set(re.findall(r"custom_call @(\w+)", text)) <= {"LayoutConstraint"}


def test_random_weights_spread_tokens_over_the_experts(model_file, monkeypatch):
    chosen, route = [], composed.route

    def recorded(*arguments):
        routes, shares = route(*arguments)
        jax.debug.callback(lambda routes: chosen.append(np.array(routes)), routes)
        return routes, shares

    monkeypatch.setattr(composed, "route", recorded)
    model = {"source": model_file("gpt-oss-20b", 2), "weights": "random"}
    with llmdeploy.load({"model": model, "serving": {"context": 512, "parallel": 1}}) as llm:
        chosen.clear()
        llm.logits(np.random.default_rng(0).integers(0, 200_000, 256))
    for layer in (chosen[0::2], chosen[1::2]):
        load = np.bincount(np.concatenate(layer).ravel(), minlength=32) / (256 * 4 / 32)
        assert load.min() > 0.3 and load.max() < 2.5
