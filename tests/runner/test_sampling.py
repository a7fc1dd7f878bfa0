import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmdeploy.runner.sampling import sample
from llmdeploy.runner.sampling_metadata import NAN_TOKEN, RowSettings

pytestmark = pytest.mark.quick

NUM_SAMPLES = 400
VOCAB_SIZE = 700


def sample_rows(logits, uniform, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """Samples a row for each `uniform`. The other arguments are for all rows, or for each."""
    num_rows = len(uniform)
    settings = RowSettings(
        is_live=True,
        has_logit_adjustments=False,
        top_k=top_k,
        temperature=temperature,
        top_p=top_p,
        min_p=min_p,
        uniform=uniform,
    )
    columns = RowSettings(*(np.broadcast_to(np.float32(value), num_rows) for value in settings))
    rows = np.broadcast_to(np.float32(logits), (num_rows, VOCAB_SIZE))
    return np.asarray(jax.jit(sample)(rows, columns))


def reference_distribution(logits, temperature, top_k, top_p, min_p):
    """Applies the filters in the plain way, by sorting."""
    order = np.argsort(-logits)[: top_k or None]
    odds = np.exp(logits[order] - logits.max())
    kept = (np.cumsum(odds) - odds < max(top_p, 1e-9) * odds.sum()) & (odds >= min_p)
    weights = np.zeros(len(logits))
    weights[order[kept]] = odds[kept] ** (1 / temperature)
    return weights / weights.sum()


@given(
    seed=st.integers(0, 1000),
    temperature=st.sampled_from([0.3, 1.0, 2.0]),
    top_k=st.sampled_from([0, 1, 5, 40, 10_000]),
    top_p=st.sampled_from([0.0, 0.5, 0.9, 1.0]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
)
def test_evenly_spread_random_numbers_give_the_filtered_distribution(seed, **settings):
    logits = np.random.default_rng(seed).normal(0, 2.5, VOCAB_SIZE).astype(np.float32)
    expected = reference_distribution(logits.astype(np.float64), **settings)
    uniform = (np.arange(NUM_SAMPLES) + 0.5) / NUM_SAMPLES
    counts = np.bincount(sample_rows(logits, uniform, **settings), minlength=VOCAB_SIZE)
    assert not counts[expected == 0].any()
    assert np.abs(counts - NUM_SAMPLES * expected).max() <= 1.01


def test_rows_keep_their_own_settings_and_the_ends_of_the_range_are_safe():
    logits = np.full(VOCAB_SIZE, -50.0)
    logits[[3, 300, 650]] = 1, 2, 1.5
    tokens = sample_rows(logits, [0, 1, 0, 0], temperature=[1, 1, 0, 1], top_k=[3, 3, 0, 2])
    assert tokens.tolist() == [3, 650, 300, 300]


@pytest.mark.parametrize("bad_logit", [np.nan, np.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_broken_logits_are_reported_for_their_row_only(bad_logit, temperature):
    logits = np.zeros((2, VOCAB_SIZE))
    logits[0, 500] = bad_logit
    logits[1, 7] = 99
    tokens = sample_rows(logits, [0.5, 0.5], temperature=temperature, top_p=0.9)
    assert tokens.tolist() == [NAN_TOKEN, 7]
