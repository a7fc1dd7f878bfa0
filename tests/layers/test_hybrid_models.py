"""Models with Mamba-2 or short convolutions.

The reference kernels, on a whole text in one step, must give llama.cpp's logits. Every other way
to run a model must then give theirs.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache

import numpy as np
import pytest

import llmdeploy
from llmdeploy.errors import InputError
from llmdeploy.tune.command import count_calls
from tests.engine.speculation.test_drafters import OracleDrafter, verify_every_draft  # noqa: F401
from tests.kit import hybrid_models, oracle
from tests.kit.editing import rewrite
from tests.kit.logits import generate_greedy, random_tokens, recipe
from tests.layers.test_mosaic_steps import mosaic_logits
from tests.runner.kernel_check.plans import emulated_plan, first_call
from tests.runner.kernel_check.test_trials import run_trials
from tests.tune.test_on_card import assert_ready_to_measure, make_plan

TOLERANCE = 1e-3
FLOAT16_TOLERANCE = 0.05
CONTEXT = 128
ONE_OF_EACH_BLOCK = ["nemotron-h-latent", "lfm2"]


@pytest.fixture(scope="module")
def path_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrids")
    return cache(lambda name: hybrid_models.write(name, folder))


@pytest.fixture(scope="module")
def reference_of(path_of):
    """Gives a model's `logits` on the reference kernels."""
    with ExitStack() as stack:

        def load(name):
            keys = recipe(path_of(name), "xla", context=CONTEXT, parallel=1, prefix_cache=False)
            return stack.enter_context(llmdeploy.load(keys)).logits

        yield cache(load)


def assert_logits_match(reference, result, tolerance=TOLERANCE):
    expected = reference(result.tokens)[-len(result.logits) - 1 : -1]
    assert np.abs(np.array(result.logits) - expected).max() < tolerance


@pytest.mark.parametrize("name", hybrid_models.SMALL)
def test_logits_are_llama_cpps(path_of, reference_of, llama_cpp, name):
    llama_cpp("llama-results")
    tokens = random_tokens(80)
    expected = oracle.logits(path_of(name), tokens)
    assert np.abs(reference_of(name)(tokens) - expected).max() < TOLERANCE


@pytest.mark.usefixtures("verify_every_draft")
@pytest.mark.parametrize("kernels", ["cpu", "xla"])
@pytest.mark.parametrize("name", ONE_OF_EACH_BLOCK)
def test_a_state_survives_rejected_drafts_and_the_prefix_cache(
    path_of, reference_of, name, kernels
):
    reference = reference_of(name)
    speculative = {"type": "ngram", "max_tokens": 4}
    keys = recipe(path_of(name), kernels, context=CONTEXT, parallel=2, speculative=speculative)
    prompts = [random_tokens(length, seed=length) for length in (1, 70)]
    with llmdeploy.load(keys) as llm, ThreadPoolExecutor(2) as clients:

        def generate(prompt):
            return generate_greedy(llm, prompt, 20)

        llm.engine.speculator.drafter = OracleDrafter({})
        plain = list(clients.map(generate, prompts))
        answers = [result.output.tokens for result in plain]
        llm.engine.speculator.drafter = OracleDrafter(dict(zip((1, 70), answers, strict=True)))
        drafted = list(clients.map(generate, prompts))
    assert drafted[1].output.num_cached_tokens >= 64
    for result in drafted:
        assert 0 < result.output.num_accepted_tokens < result.output.num_draft_tokens
    for result in plain + drafted:
        assert_logits_match(reference, result)


TENSOR_SPLIT = {"split": "tensor"}
SCATTERED = {
    "placement": [
        {"regex": "conv1d.bias|ssm_d|ssm_norm|latent_up|up_exps", "to": "cpu"},
        {"regex": r"\.1\.", "to": "gpu:1"},
    ]
}
PLACED = {
    "whole groups": ("nemotron-h-latent", TENSOR_SPLIT),
    "one group": ("granite-hybrid", TENSOR_SPLIT),
    "channels": ("lfm2", TENSOR_SPLIT),
    "whole experts": ("nemotron-h-latent", {"split": "expert"}),
    "scattered": ("nemotron-h-latent", SCATTERED),
}


@pytest.mark.parametrize(("name", "settings"), PLACED.values(), ids=PLACED)
def test_two_gpus_give_the_same_logits_in_the_planned_memory(path_of, reference_of, name, settings):
    keys = recipe(path_of(name), "cpu", context=CONTEXT, parallel=1) | settings
    plan = llmdeploy.plan(keys | {"profile": {"extends": "emulated", "gpus": {"0": {"count": 2}}}})
    blocks = [block for layer in plan.model.layers for block in layer.blocks]
    assert {block.tp_size for block in blocks} == {2 if "split" in settings else 1}
    with llmdeploy.load(plan) as llm:
        result = generate_greedy(llm, random_tokens(70), 4)
        for pool, allocated in llm.memory().items():
            planned = plan.memory[pool]
            assert (allocated["weights"], allocated["cache"]) == (planned.weights, planned.cache)
            assert allocated["scratch"] <= planned.scratch
    assert_logits_match(reference_of(name), result)


@pytest.mark.usefixtures("unchecked_kernels")
@pytest.mark.parametrize("name", ONE_OF_EACH_BLOCK)
def test_whole_steps_on_the_gemm_kernels(path_of, reference_of, name):
    keys = recipe(path_of(name), "gemm", context=CONTEXT, parallel=1) | {"profile": "emulated"}
    with llmdeploy.load(keys) as llm:
        result = generate_greedy(llm, random_tokens(70), 3)
    assert_logits_match(reference_of(name), result, FLOAT16_TOLERANCE)


@pytest.mark.gpu_kernels
@pytest.mark.parametrize("name", ONE_OF_EACH_BLOCK)
def test_whole_steps_on_the_gpu_kernels(path_of, reference_of, mosaic, name):
    tokens = random_tokens(12)
    logits = mosaic_logits(path_of(name), mosaic(), tokens)
    assert np.abs(logits - reference_of(name)(tokens)).max() < FLOAT16_TOLERANCE


@pytest.mark.gpu_kernels
@pytest.mark.parametrize("operation", ["convolve", "selective_scan", "fused_moe"])
def test_the_startup_check_passes_right_kernels(path_of, operation):
    plan = emulated_plan(path_of("nemotron-h-latent"))
    assert not any(run_trials(plan.kernels, first_call(plan, operation, 4)))


@pytest.mark.parametrize("name", ONE_OF_EACH_BLOCK)
def test_every_call_can_be_tuned(path_of, name):
    plan = make_plan(path_of(name), "serving.speculative.type=ngram")
    assert_ready_to_measure(plan, count_calls(plan, [64]))


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("ssm.group_count", 3, "4 heads and 3 groups"),
        ("ssm.conv_kernel", 1, "must be at least 2"),
        ("attention.layer_norm_rms_epsilon", 0.1, "layer_norm_rms_epsilon is 0.1"),
    ],
)
def test_impossible_settings_are_refused(path_of, tmp_path, setting, value, message):
    path = rewrite(path_of("nemotron-h"), tmp_path / "model.gguf", {f"nemotron_h.{setting}": value})
    with pytest.raises(InputError, match=message):
        llmdeploy.plan(recipe(path))
