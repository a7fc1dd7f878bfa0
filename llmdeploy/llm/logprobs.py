"""Computes the logprobs that a reply reports for each of its tokens."""

from array import array

import numpy as np

from llmdeploy.text.detokenizer import Logprobs

_MIN_LOGPROB = -9999.0  # OpenAI reports this for an impossible token, since JSON has no infinity


def compute_logprobs(logits: np.ndarray, token: int, num_top_tokens: int) -> Logprobs:
    """Returns the logprob of the sampled token, and those of the likeliest tokens."""
    shifted = logits - logits.max()
    log_sum = float(np.log(np.exp(shifted).sum()))
    top_tokens = np.zeros(0, int)
    if num_top_tokens:
        top_tokens = np.argpartition(shifted, -num_top_tokens)[-num_top_tokens:]
        top_tokens = top_tokens[np.argsort(-shifted[top_tokens], kind="stable")]
    reported = shifted[[token, *top_tokens]].astype(np.float64)
    logprob, *top_logprobs = np.maximum(reported - log_sum, _MIN_LOGPROB).tolist()
    return Logprobs(
        logprob=logprob,
        top_tokens=array("i", top_tokens.tolist()),
        top_logprobs=array("d", top_logprobs),
    )
