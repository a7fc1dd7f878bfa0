"""Whole models with sparse attention, against the float64 reference."""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import llmdeploy
from llmdeploy.errors import InputError
from llmdeploy.tune.command import count_calls
from tests.engine.speculation.test_drafters import verify_every_draft  # noqa: F401
from tests.kit import sparse_models
from tests.kit.logits import generate_greedy, random_tokens, recipe
from tests.kit.sparse_models import SparseReference
from tests.runner.kernel_check.plans import emulated_plan, first_call
from tests.runner.kernel_check.test_trials import run_trials

TOLERANCE = 2e-3
EMULATED = {"profile": {"extends": "emulated", "gpus": {"0": {"count": 2}}}}


@pytest.fixture(scope="module")
def sparse_file(tmp_path_factory):
    @functools.cache
    def make(name):
        return sparse_models.write(name, tmp_path_factory.mktemp("sparse") / f"{name}.gguf")

    return make


def assert_matches(result, path, tolerance=TOLERANCE):
    """Each generated token's logits must be those of the reference."""
    expected = SparseReference(path).logits(result.tokens)[-len(result.logits) - 1 : -1]
    assert np.abs(np.array(result.logits) - expected).max() < tolerance


def assert_memory_is_as_planned(llm):
    for pool, allocated in llm.memory().items():
        planned = llm.plan.memory[pool]
        assert allocated["cache"] == planned.cache
        assert allocated["scratch"] <= planned.scratch


@pytest.mark.parametrize(("name", "kernels"), [("tiny-deepseek32", "xla"), ("tiny-glm-dsa", "cpu")])
def test_prefill_batched_decoding_and_the_prefix_cache(sparse_file, name, kernels):
    path = sparse_file(name)
    long_prompt = random_tokens(530)  # It takes several steps.
    prompts = [long_prompt, random_tokens(5, seed=1), random_tokens(35, seed=2)]
    with llmdeploy.load(recipe(path, kernels)) as llm, ThreadPoolExecutor(3) as clients:
        for result in clients.map(lambda prompt: generate_greedy(llm, prompt, 10), prompts):
            assert_matches(result, path)
        branch = generate_greedy(llm, long_prompt[:200] + [1] * 9, 3)
        assert branch.output.num_cached_tokens == 192
        assert_matches(branch, path)
        assert_memory_is_as_planned(llm)


@pytest.mark.parametrize(
    "keys",
    [
        {"split": "tensor"},
        {"placement": [{"regex": r"blk\.1\.|2.indexer.attn_q", "to": "cpu"}], "split": "layer"},
        {"kernels": "gemm"},
    ],
    ids=["tensor split", "a selection crosses devices", "gemm"],
)
def test_emulated_gpus(sparse_file, keys, unchecked_kernels):
    path = sparse_file("tiny-glm-dsa")
    tokens = random_tokens(60)
    with llmdeploy.load(recipe(path, "cpu", context=64, parallel=1) | EMULATED | keys) as llm:
        errors = np.abs(llm.logits(tokens) - SparseReference(path).logits(tokens)).max(1)
        assert_memory_is_as_planned(llm)
    if "kernels" in keys:  # float16 operands now and then select another key
        assert np.median(errors[40:]) < 0.1
    else:
        assert errors.max() < TOLERANCE


def test_draft_tokens_and_the_host_cache(sparse_file, verify_every_draft):  # noqa: F811
    path = sparse_file("tiny-glm-dsa")
    serving = {"context": 256, "cache_tokens": 256, "parallel": 1, "host_cache_tokens": 1024}
    draft = {"type": "draft", "source": sparse_file("tiny-deepseek32"), "max_tokens": 3}
    prompts = [random_tokens(200, seed) for seed in (0, 1, 0)]
    with llmdeploy.load(recipe(path, "cpu", speculative=draft, **serving) | EMULATED) as llm:
        outputs = [generate_greedy(llm, prompt, 12) for prompt in prompts]
    assert outputs[-1].output.num_cached_tokens >= 192  # The second prompt had evicted them.
    for result in outputs:
        assert result.output.num_draft_tokens > result.output.num_accepted_tokens
        assert_matches(result, path)


@pytest.mark.gpu_kernels
@pytest.mark.parametrize("operation", ["select_keys", "attend"])
def test_the_gpu_kernels_pass_the_check_at_startup(sparse_file, operation):
    plan = emulated_plan(sparse_file("tiny-deepseek32"), "serving.context=2k")
    assert not any(run_trials(plan.kernels, first_call(plan, operation, tokens=1)))


def test_only_layers_with_an_indexer_run_one(sparse_file):
    calls = count_calls(emulated_plan(sparse_file("tiny-glm-dsa")), [1])
    counts = {call.operation: count for call, count in calls.items()}
    assert (counts["select_keys"], counts["attend"]) == (2, 4)


@pytest.mark.parametrize(
    ("context", "expected"), [(202752, [0, 1, 2, 3, 4, 5, 6]), (1 << 20, [0, 1, 2, 6])]
)
def test_a_glm_file_that_does_not_list_its_indexers(tmp_path, monkeypatch, context, expected):
    """Every layer has an indexer's tensors, as in the first files of GLM-5.2."""
    glm = sparse_models.MODELS["tiny-glm-dsa"]
    build = functools.partial(glm.build, has_indexer=None)
    monkeypatch.setitem(sparse_models.MODELS, "tiny-glm-dsa", replace(glm, build=build))
    metadata = {"context_length": context, "nextn_predict_layers": 1}
    path = sparse_models.write("tiny-glm-dsa", tmp_path / "m.gguf", layers=8, metadata=metadata)
    layers = llmdeploy.plan(recipe(path)).model.layers
    assert [i for i, layer in enumerate(layers) if layer.blocks[0].indexer] == expected


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("attention.indexer.types", [False] * 4, "first layer has no indexer"),
        ("attention.indexer.types", [True], "a flag for each layer"),
        ("attention.indexer.key_length", 16, "turn 32 of 16"),
        ("attention.indexer.top_k", None, "top_k is missing"),
    ],
)
def test_impossible_settings_are_refused(tmp_path, key, value, message):
    path = sparse_models.write("tiny-glm-dsa", tmp_path / "m.gguf", metadata={key: value})
    with pytest.raises(InputError, match=message):
        llmdeploy.plan(recipe(path))


@pytest.mark.gpu_kernels
def test_prefill_and_decode_in_the_emulator(tmp_path, unchecked_kernels):
    metadata = {"attention.indexer.top_k": 3}
    path = sparse_models.write("tiny-glm-dsa", tmp_path / "m.gguf", layers=2, metadata=metadata)
    keys = recipe(path, "pallas", "f16", context=64, parallel=1) | {"profile": "emulated"}
    with llmdeploy.load(keys) as llm:
        result = generate_greedy(llm, random_tokens(6), 3)
    assert_matches(result, path, tolerance=0.05)
