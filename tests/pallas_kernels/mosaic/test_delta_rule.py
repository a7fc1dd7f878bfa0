"""The convolve and delta_rule kernels against float64."""

import pytest

from pallas_kernels.heads import DeltaHeads
from tests.kit.delta_case import convolution_error, delta_error

pytestmark = pytest.mark.gpu_kernels


@pytest.mark.parametrize("drafts", [False, True])
def test_states_carry_over_from_step_to_step(mosaic, drafts):
    steps = [[5, 0, 3], [1, 2, 1]]
    assert delta_error(mosaic().delta_rule, DeltaHeads(2, 4, 64), steps, drafts) < 1e-4


@pytest.mark.parametrize("heads", [DeltaHeads(1, 2, 32), DeltaHeads(1, 3, 128)], ids=str)
def test_the_convolution_reaches_into_each_sequences_own_state(mosaic, heads):
    assert convolution_error(mosaic("sm_90").convolve, heads) < 1e-5
