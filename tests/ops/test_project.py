"""`project` in plain XLA and in every version of the CPU kernels, against float64."""

import pytest

from llmdeploy.ops.cpu.ops import CpuOps
from llmdeploy.ops.interface import XlaOps
from pallas_kernels.activation import GatedActivation
from pallas_kernels.formats import FORMATS
from pallas_kernels.lanes import lanes
from pallas_kernels.router import Router
from tests.kit.matmul_case import matmul_error
from tests.kit.mlp_case import mlp_error

FUSED_CASES = {
    "qkv": {"types": ["Q4_K", "Q8_0", "Q6_K"], "extras": "norm bias"},
    "residual": {"types": ["Q5_0"], "extras": "residual scale"},
    "gate": {"types": ["Q4_K", "F16"], "gate": GatedActivation(), "extras": "norm"},
    "experts-up": {
        "types": ["MXFP4"] * 2,
        "gate": GatedActivation(slope=1.702, limit=1.0, up_offset=1.0),
        "experts": 5,
        "extras": "norm bias absent",
    },
    "experts-down": {"types": ["Q6_K"], "experts": 40, "extras": "per_pair scale bias"},
}


def tolerance(ops, type_name):
    """Quantizing activations to int8 costs about 0.7%."""
    return 0.012 if isinstance(ops, CpuOps) and FORMATS[type_name].codes else 1e-5


@pytest.mark.parametrize("name", FORMATS)
def test_every_format(ops, name):
    # On the CPU, the last batches of these counts use each version of the microkernel.
    live_counts = (9,) if isinstance(ops, XlaOps) else (1, 2, 9, 12)
    for live in live_counts:
        error = matmul_error(ops.project, lanes, [name], rows=70, columns=512, tokens=12, live=live)
        assert error < tolerance(ops, name)


@pytest.mark.parametrize("name", ["IQ1_M", "IQ3_S", "Q3_K", "Q5_1", "Q6_K", "F16", "BF16"])
def test_formats_that_are_unpacked_once_for_many_tokens(ops, name):
    error = matmul_error(ops.project, lanes, [name], rows=70, columns=512, tokens=32, live=27)
    assert error < max(tolerance(ops, name), 3e-4)  # floats may be multiplied as 14-bit integers


@pytest.mark.parametrize("tokens", [1, 19])
@pytest.mark.parametrize("case", FUSED_CASES)
def test_fused_forms(ops, case, tokens):
    sizes = {"rows": 96, "columns": 256, "tokens": tokens + 1, "live": tokens}
    error = matmul_error(ops.project, lanes, **sizes, **FUSED_CASES[case])
    assert error < 2 * tolerance(ops, "Q8_0")


@pytest.mark.parametrize(("types", "extras"), [(["F16"] * 2, "bias"), (["F32"], "residual")])
def test_matrices_that_end_within_a_tile(ops, types, extras):
    error = matmul_error(ops.project, lanes, types, rows=48, columns=48, tokens=3, extras=extras)
    assert error < 1e-5


@pytest.mark.quick
@pytest.mark.parametrize("ops", ["xla", "portable"], indirect=True)
def test_a_mixture_of_experts(ops):
    mixture = {"router": Router(top_k=2), "experts": 4, "sizes": (64, 32)}
    error = mlp_error(ops, lanes, ["Q4_0"] * 3, tokens=3, **mixture)
    assert error < 2 * tolerance(ops, "Q4_0")


@pytest.mark.parametrize(
    "mixture", [{}, {"router": Router(top_k=2), "experts": 4}], ids=["mlp", "moe"]
)
def test_a_squared_relu_needs_no_gate(ops, mixture):
    error = mlp_error(ops, lanes, ["Q4_0"] * 2, tokens=3, sizes=(64, 96), **mixture)
    assert error < 2 * tolerance(ops, "Q4_0")


@pytest.mark.quick
@pytest.mark.parametrize("ops", ["avx2", "neon-dot"], indirect=True)
def test_an_unpacked_tile_with_a_fused_norm(ops):
    error = matmul_error(
        ops.project, lanes, ["Q5_1"], rows=32, columns=64, tokens=32, extras="norm"
    )
    assert error < tolerance(ops, "Q5_1")
