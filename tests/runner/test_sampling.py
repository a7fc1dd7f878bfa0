import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmdeploy.runner.sampling import NOT_A_NUMBER, sample

DRAWS, VOCABULARY = 400, 700


def draw(logits, uniform, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    def column(value, dtype=np.float32):
        return np.broadcast_to(dtype(value), len(uniform))

    rows = np.broadcast_to(np.float32(logits), (len(uniform), np.shape(logits)[-1]))
    settings = map(column, (temperature, top_p, min_p, uniform))
    return np.asarray(jax.jit(sample)(rows, column(top_k, np.int32), *settings))


def distribution(logits, temperature, top_k, top_p, min_p):
    """By sorting."""
    order = np.argsort(-logits)[: top_k or None]
    odds = np.exp(logits[order] - logits.max())
    kept = (np.cumsum(odds) - odds < max(top_p, 1e-9) * odds.sum()) & (odds >= min_p)
    weights = np.zeros(len(logits))
    weights[order[kept]] = odds[kept] ** (1 / temperature)
    return weights / weights.sum()


@given(
    st.integers(0, 1000),
    st.sampled_from([0.3, 1.0, 2.0]),
    st.sampled_from([0, 1, 5, 40, 10_000]),
    st.sampled_from([0.0, 0.5, 0.9, 1.0]),
    st.sampled_from([0.0, 0.05, 1.0]),
)
def test_evenly_spread_draws_give_the_filtered_distribution(seed, temperature, top_k, top_p, min_p):
    logits = np.random.default_rng(seed).normal(0, 2.5, VOCABULARY).astype(np.float32)
    settings = temperature, top_k, top_p, min_p
    expected = distribution(logits.astype(np.float64), *settings)
    counts = np.bincount(
        draw(logits, (np.arange(DRAWS) + 0.5) / DRAWS, *settings), minlength=VOCABULARY
    )
    assert not counts[expected == 0].any()
    assert np.abs(counts - DRAWS * expected).max() <= 1.01


def test_rows_keep_their_own_settings_and_the_ends_of_the_range_are_safe():
    logits = np.full(VOCABULARY, -50.0)
    logits[[3, 300, 650]] = 1, 2, 1.5
    drawn = draw(logits, [0, 1, 0, 0], temperature=[1, 1, 0, 1], top_k=[3, 3, 0, 2])
    assert drawn.tolist() == [3, 650, 300, 300]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_broken_logits_are_reported_for_their_row_only(bad, temperature):
    logits = np.zeros((2, VOCABULARY))
    logits[0, 500], logits[1, 7] = bad, 99
    assert draw(logits, [0.5, 0.5], temperature, top_p=0.9).tolist() == [NOT_A_NUMBER, 7]
