"""The convolution and the recurrences in plain XLA and in every version of the CPU kernels."""

import pytest

from pallas_kernels.heads import DeltaHeads, MambaHeads
from tests.kit.delta_case import CONVOLUTIONS, convolution_error, delta_error, scan_error

STEPS = [[70, 0, 3], [1, 130, 1], [1, 1, 66]]  # the new tokens of three sequences, in each step


@pytest.mark.parametrize("drafts", [False, True])
def test_the_delta_rule_matches_float64(ops, drafts):
    assert delta_error(ops.delta_rule, DeltaHeads(2, 4, 64), STEPS, drafts) < 1e-4


@pytest.mark.quick
@pytest.mark.parametrize("ops", ["xla", "portable"], indirect=True)
def test_a_state_carries_over_from_prefill_to_decode(ops):
    assert delta_error(ops.delta_rule, DeltaHeads(2, 4, 16, grouped=True), [[5], [1]]) < 1e-4


@pytest.mark.parametrize(
    ("heads", "drafts"),
    [(MambaHeads(8, 2, 80, 32), False), (MambaHeads(3, 1, 16, 16), True)],
    ids=str,
)
def test_the_selective_scan_matches_float64(ops, heads, drafts):
    assert scan_error(ops.selective_scan, heads, STEPS, drafts) < 1e-4


@pytest.mark.parametrize(
    "case", [pytest.param("delta-net-32", marks=pytest.mark.quick), "mamba", "lfm2"]
)
def test_the_convolution_reaches_into_each_sequences_own_state(ops, case):
    assert convolution_error(ops.convolve, *CONVOLUTIONS[case]) < 1e-5
