"""The gemm kernels, run by XLA for the CPU, against float64."""

import pytest

from llmdeploy.ops.gemm import GemmOps
from pallas_kernels.activation import GatedActivation
from pallas_kernels.formats import FORMATS
from pallas_kernels.gemm import sizes
from pallas_kernels.heads import CACHE_TYPES, Heads
from pallas_kernels.lanes import lanes
from pallas_kernels.router import Router
from tests.kit.attention_case import TOLERANCE, attention_error
from tests.kit.matmul_case import matmul_error
from tests.kit.mlp_case import mlp_error

OPS = GemmOps()
FLOAT16_ERROR = 1e-3  # the relative error of a product of float16 operands
# Each step lists how many new tokens each sequence has.
STEPS = [[70, 0, 3], [1, 129, 1], [1, 1, 66]]
WEIGHT_TYPES = [
    pytest.param(name, marks=pytest.mark.quick) if name == "Q8_0" else name for name in FORMATS
]


@pytest.mark.parametrize("name", WEIGHT_TYPES)
def test_every_format_fused_and_through_the_gemm(name):
    error = matmul_error(OPS.project, lanes, [name], rows=70, columns=2048, tokens=3, live=2)
    assert error < 1e-5
    error = matmul_error(OPS.project, lanes, [name], rows=70, columns=512, tokens=12, live=9)
    assert error < FLOAT16_ERROR


def test_cards_without_fast_float16_multiply_in_float32():
    assert sizes.operand_type("sm_61") == "float32"
    assert sizes.operand_type("sm_70") == "float16"
    assert sizes.operand_type("gfx906") == "float16"
    ops = GemmOps("float32")
    heads = Heads(6, 2, 64, 0.125, 64, interleaved_rope=True)
    error = matmul_error(ops.project, lanes, ["Q4_K", "BF16"], rows=70, columns=512, tokens=12)
    assert error < 1e-5
    assert attention_error(ops.attend, 64, heads, "f32", STEPS) < TOLERANCE["f32"]


@pytest.mark.parametrize("tokens", [1, 150])
@pytest.mark.parametrize(
    "case",
    [
        {"types": ["Q4_K", "Q8_0", "Q6_K"], "extras": "norm bias"},
        {"types": ["Q4_K", "F16"], "gate": GatedActivation(), "extras": "norm residual scale"},
        {
            "types": ["MXFP4"] * 2,
            "gate": GatedActivation(slope=1.702, limit=1.0, up_offset=1.0),
            "experts": 3,
            "extras": "norm bias absent",
        },
        {"types": ["Q4_K", "BF16"], "experts": 20, "extras": "per_pair scale bias"},
    ],
    ids=["qkv", "gate", "experts-up", "experts-down"],
)
def test_norms_epilogues_and_experts(case, tokens, monkeypatch):
    monkeypatch.setattr(sizes, "DEQUANTIZED_AT_ONCE", 1 << 17 if "experts" in case else 64 * 256)
    error = matmul_error(
        OPS.project, lanes, rows=80, columns=256, tokens=tokens + 1, live=tokens, **case
    )
    assert error < 2 * FLOAT16_ERROR


def test_experts_without_a_gate():
    options = {"router": Router(2), "experts": 3, "sizes": (64, 96)}
    assert mlp_error(OPS, lanes, ["Q8_0"] * 2, tokens=40, **options) < 2 * FLOAT16_ERROR


@pytest.mark.quick
def test_an_expert_that_gets_more_than_a_tile():
    error = matmul_error(OPS.project, lanes, ["Q8_0"], rows=32, columns=32, tokens=600, experts=2)
    assert error < FLOAT16_ERROR


@pytest.mark.quick
def test_attention_in_decode():
    heads = Heads(2, 1, 32, 0.2, 32, interleaved_rope=True)
    assert attention_error(OPS.attend, 1, heads, "f16", [[2, 1]]) < TOLERANCE["f16"]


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
    monkeypatch.setattr(sizes, "decode_batch_sizes", lambda heads, queries: (2, 3))
    heads = Heads(4, 2, 32, 0.3, 16, interleaved_rope=False, sliding_window=window)
    steps = [[1, 1], [300, 0], [1, 1], [300, 0], [300, 2], [1, 1], [0, 1]]
    error = attention_error(OPS.attend, tile, heads, "f16", steps, sinks=True, stale=float("nan"))
    assert error < TOLERANCE["f16"]


def test_the_tokens_of_an_image_see_each_other():
    heads = Heads(4, 2, 64, 0.1, 64, interleaved_rope=False, sliding_window=100, normed_values=True)
    error = attention_error(OPS.attend, 23, heads, "f16", STEPS, ahead=True, norms=True)
    assert error < TOLERANCE["f16"]
