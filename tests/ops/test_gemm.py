"""The gemm kernels, run by XLA for the CPU, against float64."""

import numpy as np
import pytest

import llmdeploy
from llmdeploy.ops.gemm import GemmOps
from llmdeploy.planner import kernel_choice
from llmdeploy.planner.speed import StepCosts
from pallas_kernels.activation import GatedActivation
from pallas_kernels.formats import FORMATS
from pallas_kernels.gemm import sizes
from pallas_kernels.heads import CACHE_TYPES, Heads
from pallas_kernels.lanes import lanes
from tests.kit.attention_case import TOLERANCE, attention_error
from tests.kit.logits import divergence, greedy_request, ids, recipe
from tests.kit.matmul_case import matmul_error
from tests.kit.reference import Reference

OPS = GemmOps()
HALF = 1e-3  # the relative error of a product of float16 operands
STEPS = [[70, 0, 3], [1, 129, 1], [1, 1, 66]]


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_fused_and_through_the_gemm(name):
    assert matmul_error(OPS.project, lanes, [name], 70, 2048, 3, live=2) < 1e-5
    assert matmul_error(OPS.project, lanes, [name], 70, 512, 12, live=9) < HALF


def test_cards_without_fast_float16_multiply_in_float32():
    assert [sizes.operand_type(name) for name in ("sm_61", "sm_70", "gfx906")] == [
        "float32",
        "float16",
        "float16",
    ]
    ops, heads = GemmOps("float32"), Heads(6, 2, 64, 0.125, 64, interleaved_rope=True)
    assert matmul_error(ops.project, lanes, ["Q4_K", "BF16"], 70, 512, 12) < 1e-5
    assert attention_error(ops.attend, 64, heads, "f32", STEPS) < TOLERANCE["f32"]


@pytest.mark.parametrize("tokens", [1, 150])
@pytest.mark.parametrize(
    "case",
    [
        {"types": ["Q4_K", "Q8_0", "Q6_K"], "extras": "norm bias"},
        {"types": ["Q4_K", "F16"], "gate": GatedActivation(), "extras": "norm residual scale"},
        {
            "types": ["MXFP4"] * 2,
            "gate": GatedActivation(1.702, 0, 1.0, 1.0),
            "experts": 3,
            "extras": "norm bias absent",
        },
        {"types": ["Q4_K", "BF16"], "experts": 20, "extras": "per_pair scale bias"},
    ],
    ids=["qkv", "gate", "experts-up", "experts-down"],
)
def test_fused_forms(case, tokens, monkeypatch):
    monkeypatch.setattr(sizes, "DECODED_AT_ONCE", 1 << 17 if "experts" in case else 64 * 256)
    error = matmul_error(
        OPS.project, lanes, rows=80, columns=256, tokens=tokens + 1, live=tokens, **case
    )
    assert error < 2 * HALF


def test_an_expert_that_gets_more_than_a_tile():
    assert matmul_error(OPS.project, lanes, ["Q8_0"], 32, 32, 600, experts=2) < HALF


@pytest.mark.parametrize("cache_type", CACHE_TYPES)
def test_attention_with_every_cache_type(cache_type):
    heads = Heads(6, 2, 64, 0.125, 64, interleaved_rope=True)
    error = attention_error(OPS.attend, 64, heads, cache_type, STEPS, stale=float("nan"))
    assert error < max(TOLERANCE[cache_type], TOLERANCE["f16"])


@pytest.mark.parametrize("cache_type", ["f16", "q8_0"])
def test_latent_attention(cache_type):
    heads = Heads(40, 1, 96, 0.1, 32, interleaved_rope=True, latent_dim=64)
    error = attention_error(OPS.attend, 8, heads, cache_type, [[66, 2], [1, 1]], stale=float("nan"))
    assert error < TOLERANCE[cache_type]


@pytest.mark.parametrize(("window", "tile"), [(0, 256), (600, 256), (0, 1), (100, 1)])
def test_contexts_that_take_each_batch_size_and_several_batches(window, tile, monkeypatch):
    monkeypatch.setattr(sizes, "decode_batches", lambda heads, queries: (2, 3))
    heads = Heads(4, 2, 32, 0.3, 16, interleaved_rope=False, sliding_window=window)
    steps = [[1, 1], [300, 0], [1, 1], [300, 0], [300, 2], [1, 1], [0, 1]]
    error = attention_error(OPS.attend, tile, heads, "f16", steps, sinks=True, stale=float("nan"))
    assert error < TOLERANCE["f16"]


def test_the_tokens_of_an_image_see_each_other():
    heads = Heads(4, 2, 64, 0.1, 64, interleaved_rope=False, sliding_window=100, normed_values=True)
    error = attention_error(OPS.attend, 23, heads, "f16", STEPS, ahead=True, norms=True)
    assert error < TOLERANCE["f16"]


HOST_EXPERTS = {"placement": [{"regex": "exps|attn_q", "to": "host"}]}
TWO_GPUS = {"profile": {"extends": "emulated", "gpus": {"0": {"count": 2}}}, "split": "expert"}


@pytest.mark.parametrize(
    ("name", "layers", "keys"),
    [
        ("tiny-llama", 1, {}),
        ("tiny-qwen3moe", 1, TWO_GPUS),
        ("tiny-qwen3moe", 1, HOST_EXPERTS),
        ("tiny-gpt-oss", 2, {}),
        ("tiny-deepseek2", 3, {}),
        ("tiny-qwen35", 4, {}),
        ("tiny-gemma4", 3, {}),
    ],
    ids=["llama", "split", "host", "gpt-oss", "deepseek2", "qwen35", "gemma4"],
)
@pytest.mark.usefixtures("unchecked_kernels")
def test_every_architecture_prefills_and_decodes(model_file, name, layers, keys, monkeypatch):
    monkeypatch.setitem(kernel_choice._STEP_TOKENS, "gemm", (1, 128))  # the two routes
    path, prompt = model_file(name, layers), ids(150)
    settings = recipe(path, "gemm", "f16", context=256, parallel=1) | {"profile": "emulated"}
    with llmdeploy.load(settings | keys) as llm:
        assert llm.plan.kernels.family == "gemm" and "cpu" not in llm.plan.sites
        request = greedy_request(llm, prompt, 5)
    expected = Reference(path).logits(request.tokens)[len(prompt) - 1 : -1]
    # The median, since rounding may tip a close choice of experts.
    assert abs(divergence(expected, np.array(request.seen), np.median)) < 2e-5


def test_gemm_needs_a_gpu(tiny):
    with pytest.raises(llmdeploy.InputError, match="gemm needs a GPU"):
        llmdeploy.plan(recipe(tiny, "gemm") | {"profile": "cpu"})


def test_predictions_follow_the_route(model_file):
    model = {"source": model_file("llama-3-8b")}
    radeon = StepCosts(llmdeploy.plan({"model": model, "profile": "rx-7900-xtx"}))

    def seconds(tokens, depth=0):
        return sum(radeon.seconds(tokens, 1, depth).values())

    weights = 7e9  # of the layers
    assert 2 * weights * 2048 / 123e12 < seconds(2048) < 1
    assert seconds(9) > 4 * weights / 960e9  # written as float16, and read back
    assert seconds(1) < 3 * radeon.bytes_read(1, 0) / 960e9
    assert seconds(600) > 0.9 * seconds(1024)  # the padding is computed
    assert seconds(1, 32768) > seconds(1) + 3 * 32768 * 131072 / 960e9
