import numpy as np
import pytest

from llmdeploy.llm.logprobs import compute_logprobs

pytestmark = pytest.mark.quick


def test_the_likeliest_tokens_come_first_and_an_impossible_one_is_finite():
    logits = np.array([np.log(0.1), np.log(0.7), -np.inf, np.log(0.2)], np.float32) + 5
    logprobs = compute_logprobs(logits, token=2, num_top_tokens=2)
    assert logprobs.logprob == -9999
    assert list(logprobs.top_tokens) == [1, 3]
    assert np.allclose(np.exp(logprobs.top_logprobs), [0.7, 0.2])
    assert not compute_logprobs(logits, token=1, num_top_tokens=0).top_tokens
