"""`convolve` and `delta_rule` in plain XLA and in every version of the CPU kernels."""

import jax
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from pallas_kernels.heads import DeltaHeads
from pallas_kernels.operands import SequenceTable
from tests.kit.delta_case import delta_error

STEPS = [[70, 0, 3], [1, 130, 1], [1, 1, 66]]  # the new tokens of three sequences, in each step


@pytest.mark.parametrize("drafts", [False, True])
def test_the_delta_rule_matches_float64(ops, drafts):
    assert delta_error(ops.delta_rule, DeltaHeads(2, 4, 64), STEPS, drafts) < 1e-4


@pytest.mark.quick
@pytest.mark.parametrize("ops", ["xla", "portable"], indirect=True)
def test_a_state_carries_over_from_prefill_to_decode(ops):
    assert delta_error(ops.delta_rule, DeltaHeads(1, 2, 16), [[5], [1]]) < 1e-4


@pytest.mark.quick
def test_the_convolution_reaches_into_each_sequences_own_history(ops):
    heads = DeltaHeads(num_k_heads=1, num_v_heads=2, head_dim=32)
    rng = np.random.default_rng(0)
    x = rng.standard_normal((10, 128), np.float32)  # nine tokens, and one of padding
    weight = rng.standard_normal((128, 4), np.float32)
    history = rng.standard_normal((3, 3, 128), np.float32)
    table = np.int32([(0, 2, 5, 0), (2, 6, 9, 1), (8, 1, 3, 2)])
    token_sequences = np.int32([0, 0, 1, 1, 1, 1, 1, 1, 2, 0])
    sequences = SequenceTable(np.int32([9, 3]), table, token_sequences)

    actual = jax.jit(ops.convolve, static_argnums=(3, 5))(
        x, weight, history, heads, sequences, 1e-6
    )

    inputs = [np.vstack([history[slot], x[first : first + n]]) for first, n, _, slot in table]
    convolved = np.vstack([(sliding_window_view(rows, 4, 0) * weight).sum(2) for rows in inputs])
    expected = (convolved / (1 + np.exp(-convolved))).reshape(9, 4, 32)
    expected[:, :2] /= np.linalg.norm(expected[:, :2], axis=2, keepdims=True)
    expected[:, 0] /= 32**0.5
    np.testing.assert_allclose(actual[:9], expected, atol=1e-5)
