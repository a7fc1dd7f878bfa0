"""The matmul kernels against float64."""

from typing import NamedTuple

import numpy as np
import pytest

from pallas_kernels.activation import GatedActivation
from pallas_kernels.formats import FORMATS
from pallas_kernels.fragments import fragments
from pallas_kernels.tiles import supports_int8
from tests.kit.matmul_case import matmul_error
from tests.kit.mlp_case import heads_error, mlp_error
from tests.pallas_kernels.mosaic.accuracy import FLOAT16_ERROR, INT8_ERROR

pytestmark = pytest.mark.gpu_kernels


class Route(NamedTuple):
    """A GPU, tile settings and a number of tokens that together select one kernel."""

    architecture: str
    num_sms: int
    settings: dict
    num_tokens: int

    def ops(self, mosaic):
        return mosaic(self.architecture, self.num_sms, **self.settings)

    @property
    def tolerance(self):
        return INT8_ERROR if self.settings.get("int8") else FLOAT16_ERROR


ROUTES = {
    "matvec": Route("sm_86", 2, {}, 3),
    "matvec-split": Route("sm_90", 64, {"dependent_launch": True, "columns": 64, "prefetch": 2}, 1),
    "mma": Route("sm_86", 2, {}, 70),
    "mma-split": Route("sm_90", 64, {"dependent_launch": True, "tokens": 16}, 70),
    "wgmma": Route("sm_90", 2, {}, 90),
    "int8": Route("sm_86", 8, {"int8": True, "tokens": 32}, 70),
    "gemm": Route("sm_86", 2, {"gemm": True}, 70),
}
GPT_OSS_GATE = GatedActivation(slope=1.702, limit=1.0, up_offset=1.0)


def on_routes(*names):
    return pytest.mark.parametrize("route", [ROUTES[name] for name in names], ids=names)


@pytest.mark.parametrize("name", FORMATS)
def test_every_format(mosaic, name):
    error = matmul_error(mosaic().project, fragments, [name], rows=20, columns=1280, tokens=1)
    assert error < FLOAT16_ERROR


@pytest.mark.parametrize("name", [name for name, fmt in FORMATS.items() if supports_int8(fmt)])
def test_every_format_with_int8_activations(mosaic, name):
    error = matmul_error(
        mosaic(int8=True).project, fragments, [name], rows=520, columns=256, tokens=8
    )
    assert FLOAT16_ERROR < error < INT8_ERROR


@on_routes(*ROUTES)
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
            "gate": GPT_OSS_GATE,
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
def test_fused_norms_epilogues_and_experts(mosaic, route, case):
    tokens = route.num_tokens
    project = route.ops(mosaic).project
    error = matmul_error(project, fragments, tokens=tokens + 1, live=tokens, **case)
    assert error < route.tolerance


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
    error = matmul_error(
        project, fragments, ["Q8_0"], rows=128, columns=512, tokens=120, extras="bias residual"
    )
    assert error < FLOAT16_ERROR


@pytest.mark.parametrize("k_steps", [1, 3, 7])
def test_wgmma_with_an_odd_number_of_k_steps(mosaic, k_steps):
    project = mosaic("sm_90", 1, waves=1).project
    error = matmul_error(project, fragments, ["MXFP4"], rows=64, columns=64 * k_steps, tokens=72)
    assert error < FLOAT16_ERROR


def test_a_long_row_is_prefetched_within_its_matrix(mosaic):
    project = mosaic("sm_90", 1, columns=64, prefetch=2, waves=1).project
    error = matmul_error(
        project, fragments, ["Q4_0"], rows=20, columns=1344, tokens=2, extras="norm"
    )
    assert error < FLOAT16_ERROR


def test_a_small_matrix_takes_many_tokens_in_groups(mosaic):
    project = mosaic(processors=16).project
    error = matmul_error(
        project, fragments, ["F32"], rows=32, columns=576, tokens=16, live=9, extras="norm bias"
    )
    assert error < FLOAT16_ERROR


@on_routes(*ROUTES)
@pytest.mark.parametrize("gain", [1, 200], ids=["plain", "past-float16"])
def test_a_feed_forward_network(mosaic, route, gain):
    """With the large gain the intermediate activations reach a million, as Gemma's do."""
    tokens = route.num_tokens
    ops = route.ops(mosaic)
    error = mlp_error(ops, fragments, ["Q4_K", "Q4_K", "Q6_K"], tokens + 1, live=tokens, gain=gain)
    assert error < route.tolerance


@on_routes(*ROUTES)
def test_a_squared_relu_needs_no_gate(mosaic, route):
    types = ["Q5_0", "Q8_0"]
    error = mlp_error(route.ops(mosaic), fragments, types, route.num_tokens, sizes=(64, 160))
    assert error < route.tolerance


@on_routes("matvec", "mma", "int8", "gemm")
def test_activations_past_the_headroom_are_not_clipped(mosaic, route):
    tokens = route.num_tokens
    ops = route.ops(mosaic)
    assert not np.isfinite(mlp_error(ops, fragments, ["Q8_0"] * 3, tokens, gain=1e4))


@on_routes("matvec", "mma", "wgmma", "int8")
@pytest.mark.parametrize("columns", [128, 96])
def test_a_matrix_for_each_head(mosaic, route, columns):
    tokens = route.num_tokens
    ops = route.ops(mosaic)
    error = heads_error(ops, fragments, "Q8_0", tokens, heads=3, rows=48, columns=columns)
    assert error < route.tolerance
