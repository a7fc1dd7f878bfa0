import jax
import numpy as np
import pytest

from pallas_kernels.activation import GatedActivation
from pallas_kernels.formats import FORMATS
from pallas_kernels.fragments import fragments
from pallas_kernels.matrix import Matrix
from pallas_kernels.mosaic.embedding import take_rows
from pallas_kernels.tiles import has_int8_route
from tests.kit.blocks import random_matrix
from tests.kit.matmul_case import matmul_error
from tests.kit.mlp_case import heads_error, mlp_error

pytestmark = pytest.mark.gpu_kernels

FLOAT16_ERROR, INT8_ERROR = 2e-3, 3e-2
# By name: the architecture, its processors, tile settings, and tokens.
ROUTES = {
    "matvec": ("sm_86", 2, {}, 3),
    "matvec-split": ("sm_90", 64, {"dependent_launch": True, "columns": 64, "prefetch": 2}, 1),
    "mma": ("sm_86", 2, {}, 70),
    "mma-split": ("sm_90", 64, {"dependent_launch": True, "tokens": 16}, 70),
    "wgmma": ("sm_90", 2, {}, 90),
    "int8": ("sm_86", 8, {"int8": True, "tokens": 32}, 70),
    "gemm": ("sm_86", 2, {"gemm": True}, 70),
}
OSS_GATE = GatedActivation(1.702, 0, 1.0, 1.0)


@pytest.mark.parametrize("name", FORMATS)
def test_repacking_keeps_the_values_and_the_size(name):
    raw, expected = random_matrix(name, (32, 512), np.random.default_rng(0))
    matrix = Matrix.from_gguf(fragments(FORMATS[name]), raw, expected.shape)
    np.testing.assert_array_equal(jax.jit(take_rows)(matrix, np.arange(32)), expected)
    assert matrix.words.nbytes <= 1.1 * raw.nbytes


@pytest.mark.parametrize("name", FORMATS)
def test_every_format(mosaic, name):
    assert matmul_error(mosaic().project, fragments, [name], 20, 1280, 1) < FLOAT16_ERROR


@pytest.mark.parametrize("name", [name for name, fmt in FORMATS.items() if has_int8_route(fmt)])
def test_every_format_with_int8_activations(mosaic, name):
    error = matmul_error(mosaic(int8=True).project, fragments, [name], 520, 256, 8)
    assert FLOAT16_ERROR < error < INT8_ERROR


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "case",
    [
        {"types": ["Q4_K", "Q8_0"], "rows": 64, "columns": 512, "extras": "norm bias"},
        {"types": ["Q5_0"], "rows": 80, "columns": 544, "extras": "residual scale"},
        {
            "types": ["Q6_K", "F16"],
            "rows": 64,
            "columns": 256,
            "gate": GatedActivation(),
            "extras": "norm",
        },
        {
            "types": ["MXFP4"] * 2,
            "rows": 32,
            "columns": 320,
            "gate": OSS_GATE,
            "experts": 5,
            "extras": "norm bias",
        },
        {
            "types": ["Q4_0"],
            "rows": 32,
            "columns": 192,
            "experts": 3,
            "extras": "per_pair scale bias absent",
        },
    ],
    ids=["qkv", "residual", "gate", "experts-up", "experts-down"],
)
def test_fused_forms(mosaic, route, case):
    architecture, processors, settings, tokens = ROUTES[route]
    project = mosaic(architecture, processors, **settings).project
    error = matmul_error(project, fragments, tokens=tokens + 1, live=tokens, **case)
    assert error < (INT8_ERROR if route == "int8" else FLOAT16_ERROR)


@pytest.mark.parametrize("architecture", ["sm_86", "sm_90"])
@pytest.mark.parametrize(
    "settings",
    [
        {"columns": 512, "rows": 128, "tokens": 96, "stages": 2, "waves": 1},
        {"columns": 64, "rows": 64, "tokens": 32, "stages": 8, "waves": 8},
    ],
    ids=["wide", "split"],
)
def test_tuned_tiles_with_an_overlapping_last_tile(mosaic, architecture, settings):
    project = mosaic(architecture, **settings).project
    error = matmul_error(project, fragments, ["Q8_0"], 128, 512, 120, extras="bias residual")
    assert error < FLOAT16_ERROR


@pytest.mark.parametrize("steps", [1, 3, 7])
def test_wgmma_with_an_odd_number_of_steps(mosaic, steps):
    project = mosaic("sm_90", 1, waves=1).project
    assert matmul_error(project, fragments, ["MXFP4"], 64, 64 * steps, 72) < FLOAT16_ERROR


def test_a_long_row_is_prefetched_within_its_matrix(mosaic):
    project = mosaic("sm_90", 1, columns=64, prefetch=2, waves=1).project
    assert matmul_error(project, fragments, ["Q4_0"], 20, 1344, 2, extras="norm") < FLOAT16_ERROR


def test_a_small_matrix_takes_many_tokens_in_groups(mosaic):
    project = mosaic(processors=16).project
    error = matmul_error(project, fragments, ["F32"], 32, 576, 16, live=9, extras="norm bias")
    assert error < FLOAT16_ERROR


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("gain", [1, 200], ids=["plain", "past-float16"])
def test_a_feed_forward_network(mosaic, route, gain):
    """With that gain the hidden activations reach a million, as Gemma's do."""
    architecture, processors, settings, tokens = ROUTES[route]
    ops = mosaic(architecture, processors, **settings)
    error = mlp_error(ops, fragments, ["Q4_K", "Q4_K", "Q6_K"], tokens + 1, live=tokens, gain=gain)
    assert error < (INT8_ERROR if route == "int8" else FLOAT16_ERROR)


@pytest.mark.parametrize("route", ["matvec", "mma", "int8", "gemm"])
def test_activations_past_the_headroom_are_not_clipped(mosaic, route):
    architecture, processors, settings, tokens = ROUTES[route]
    ops = mosaic(architecture, processors, **settings)
    assert not np.isfinite(mlp_error(ops, fragments, ["Q8_0"] * 3, tokens, gain=1e4))


@pytest.mark.parametrize("route", ["matvec", "mma", "wgmma", "int8"])
@pytest.mark.parametrize("columns", [128, 96])
def test_a_matrix_for_each_head(mosaic, route, columns):
    architecture, processors, settings, tokens = ROUTES[route]
    ops = mosaic(architecture, processors, **settings)
    error = heads_error(ops, fragments, "Q8_0", tokens, heads=3, rows=48, columns=columns)
    assert error < (INT8_ERROR if route == "int8" else FLOAT16_ERROR)
