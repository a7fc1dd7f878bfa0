"""The convolve, delta_rule and selective_scan kernels against float64."""

import pytest

from pallas_kernels.heads import DeltaHeads, MambaHeads
from tests.kit.delta_case import CONVOLUTIONS, convolution_error, delta_error, scan_error

pytestmark = pytest.mark.gpu_kernels


@pytest.mark.parametrize("drafts", [False, True])
def test_states_carry_over_from_step_to_step(mosaic, drafts):
    steps = [[5, 0, 3], [1, 2, 1]]
    assert (
        delta_error(mosaic().delta_rule, DeltaHeads(2, 4, 64, grouped=bool(drafts)), steps, drafts)
        < 1e-4
    )


@pytest.mark.parametrize("drafts", [False, True])
def test_a_strip_of_the_selective_scan_may_span_two_heads(mosaic, drafts):
    steps = [[3, 0, 2], [1, 2, 1]]
    assert scan_error(mosaic().selective_scan, MambaHeads(4, 2, 48, 32), steps, drafts) < 1e-4


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_the_convolution_reaches_into_each_sequences_own_state(mosaic, case):
    assert convolution_error(mosaic("sm_90").convolve, *CONVOLUTIONS[case]) < 1e-5
