"""The plain-XLA kernels and every version of the CPU kernels, against float64."""

import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import psutil
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from llmdeploy.ops.cpu.isa import INSTRUCTION_SETS
from llmdeploy.ops.cpu.ops import CpuOps
from llmdeploy.ops.interface import XlaOps
from llmdeploy.spec.machine import instruction_sets
from pallas_kernels.activation import GatedActivation
from pallas_kernels.formats import FORMATS
from pallas_kernels.heads import CACHE_TYPES, DeltaHeads, Heads
from pallas_kernels.lanes import lanes
from pallas_kernels.operands import SequenceTable
from tests.kit.attention_case import TOLERANCE, attention_error
from tests.kit.delta_case import delta_error
from tests.kit.matmul_case import matmul_error

STEPS = [[70, 0, 3], [1, 130, 1], [1, 1, 66]]


@pytest.fixture(params=["xla", *INSTRUCTION_SETS])
def ops(request):
    if request.param == "xla":
        return XlaOps()
    if request.param not in instruction_sets():
        pytest.skip(f"this processor lacks {request.param}")
    return CpuOps(request.param, threads=3)


def bound(ops, name):
    """Rounding activations to int8 costs about 0.7%."""
    return 0.012 if isinstance(ops, CpuOps) and FORMATS[name].codes else 1e-5


@pytest.mark.parametrize("name", FORMATS)
def test_every_format(ops, name):
    # These counts end in each of the kernel's sizes.
    for live in (9,) if isinstance(ops, XlaOps) else (1, 2, 9, 12):
        assert matmul_error(ops.project, lanes, [name], 70, 512, 12, live=live) < bound(ops, name)


@pytest.mark.parametrize("name", ["IQ1_M", "IQ3_S", "Q3_K", "Q5_1", "Q6_K", "F16", "BF16"])
def test_formats_that_are_unpacked_once_for_many_rows(ops, name):
    error = matmul_error(ops.project, lanes, [name], 70, 512, 32, live=27)
    assert error < max(bound(ops, name), 3e-4)  # floats may be multiplied as 14-bit integers


@pytest.mark.parametrize("tokens", [1, 19])
@pytest.mark.parametrize(
    "case",
    [
        {"types": ["Q4_K", "Q8_0", "Q6_K"], "extras": "norm bias"},
        {"types": ["Q5_0"], "extras": "residual scale"},
        {"types": ["Q4_K", "F16"], "gate": GatedActivation(), "extras": "norm"},
        {
            "types": ["MXFP4"] * 2,
            "gate": GatedActivation(1.702, 0, 1.0, 1.0),
            "experts": 5,
            "extras": "norm bias absent",
        },
        {"types": ["Q6_K"], "experts": 40, "extras": "per_pair scale bias"},
    ],
    ids=["qkv", "residual", "gate", "experts-up", "experts-down"],
)
def test_fused_forms(ops, case, tokens):
    error = matmul_error(
        ops.project, lanes, rows=96, columns=256, tokens=tokens + 1, live=tokens, **case
    )
    assert error < 2 * bound(ops, "Q8_0")


@pytest.mark.parametrize(("types", "extras"), [(["F16"] * 2, "bias"), (["F32"], "residual")])
def test_matrices_that_end_within_a_tile(ops, types, extras):
    assert matmul_error(ops.project, lanes, types, 48, 48, 3, extras=extras) < 1e-5


@pytest.mark.parametrize("cache_type", CACHE_TYPES)
def test_attention_with_every_cache_type(ops, cache_type):
    heads = Heads(6, 2, 64, 0.125, 64, interleaved_rope=True)
    size = ops.tile_tokens(heads, 128, 3)
    error = attention_error(ops.attend, size, heads, cache_type, STEPS, stale=float("nan"))
    assert error < TOLERANCE[cache_type]


@pytest.mark.parametrize(
    "heads",
    [
        Heads(2, 2, 80, 0.1, 32, interleaved_rope=False),
        Heads(8, 1, 64, 0.125, 64, interleaved_rope=False, sliding_window=8),
        Heads(5, 1, 128, 0.09, 128, interleaved_rope=True, sliding_window=100),
    ],
    ids=["partial-rope", "short-window", "long-window"],
)
def test_attention_with_sinks_and_windows(ops, heads):
    size = ops.tile_tokens(heads, 128, 3)
    assert attention_error(ops.attend, size, heads, "f32", STEPS, sinks=True) < TOLERANCE["f32"]


@pytest.mark.parametrize("normed_values", [False, True])
def test_attention_with_head_norms(ops, normed_values):
    heads = Heads(4, 2, 96, 0.1, 32, interleaved_rope=False, normed_values=normed_values)
    assert attention_error(ops.attend, 8, heads, "f32", STEPS, norms=True) < TOLERANCE["f32"]


@pytest.mark.parametrize("cache_type", CACHE_TYPES)
def test_latent_attention(ops, cache_type):
    heads = Heads(40, 1, 96, 0.1, 32, interleaved_rope=True, latent_dim=64)
    error = attention_error(ops.attend, 1, heads, cache_type, [[66, 2], [1, 1]], stale=float("nan"))
    assert error < TOLERANCE[cache_type]


@pytest.mark.parametrize("window", [0, 600])
def test_long_keys_are_shared_among_the_threads(ops, window):
    heads = Heads(2, 1, 32, 0.3, 32, interleaved_rope=False, sliding_window=window)
    steps = [[800, 0], [1, 1], [3, 2], [1, 0]]  # the short sequence leaves some parts empty
    assert attention_error(ops.attend, 32, heads, "f32", steps, sinks=True) < TOLERANCE["f32"]


def test_the_tokens_of_an_image_see_each_other(ops):
    heads = Heads(4, 2, 64, 0.1, 64, interleaved_rope=False, sliding_window=100)
    assert attention_error(ops.attend, 8, heads, "f32", STEPS, ahead=True) < TOLERANCE["f32"]


@pytest.mark.parametrize("drafts", [False, True])
def test_the_delta_rule(ops, drafts):
    assert delta_error(ops.delta_rule, DeltaHeads(2, 4, 64), STEPS, drafts) < 1e-4


def test_the_convolution_reaches_into_each_sequences_own_history(ops):
    heads, rng, counts = DeltaHeads(1, 2, 32), np.random.default_rng(0), [2, 6, 1]
    x, taps, recent = (
        rng.standard_normal(shape, np.float32) for shape in ((10, 128), (128, 4), (3, 3, 128))
    )
    table = np.int32([(0, 2, 5, 0), (2, 6, 9, 1), (8, 1, 3, 2)])
    runs = SequenceTable(np.int32([9, 3]), table, np.int32([*np.repeat(range(3), counts), 0]))
    got = jax.jit(ops.convolve, static_argnums=(3, 5))(x, taps, recent, heads, runs, 1e-6)
    rows = (np.vstack([recent[s], x[first : first + n]]) for first, n, _, s in table)
    mixed = np.vstack([(sliding_window_view(r, 4, 0) * taps).sum(2) for r in rows])
    expected = (mixed / (1 + np.exp(-mixed))).reshape(9, 4, 32)
    expected[:, :2] /= np.linalg.norm(expected[:, :2], axis=2, keepdims=True)
    expected[:, 0] /= 32**0.5
    np.testing.assert_allclose(got[:9], expected, atol=1e-5)


def test_callers_share_the_workers_which_then_sleep():
    def call(threads):
        ops = CpuOps(instruction_sets()[0], threads)
        return max(matmul_error(ops.project, lanes, ["Q8_0"], 640, 64, 8) for _ in range(10))

    with ThreadPoolExecutor(3) as callers:
        assert max(callers.map(call, (2, 5, 9))) < 0.012
    time.sleep(1)
    before = sum(psutil.Process().cpu_times()[:2])
    time.sleep(0.5)
    assert sum(psutil.Process().cpu_times()[:2]) - before < 0.1
