"""Helpers for running whole models and comparing their logits."""

import threading
from dataclasses import dataclass

import jax
import numpy as np

from llmdeploy.engine.request import Request, RequestOutput
from llmdeploy.spec.recipe import Sampling

TINY_VOCAB_SIZE = 384
_TIMEOUT_SECONDS = 120


def recipe(path, kernels="xla", cache="f32", **serving):
    return {
        "model": {"source": path},
        "kernels": kernels,
        "quantization": {"kv_cache": cache},
        "serving": {"context": 1024, "parallel": 3} | serving,
    }


def random_tokens(count, seed=0):
    """Returns random token ids for a tiny model."""
    return np.random.default_rng(seed).integers(0, TINY_VOCAB_SIZE, count).tolist()


def kl_divergence(exact_logits, logits, average=np.mean):
    """Returns the KL divergence from the exact logits, averaged over the positions."""
    exact_logprobs = np.asarray(jax.nn.log_softmax(exact_logits), np.float64)
    logprobs = np.asarray(jax.nn.log_softmax(logits), np.float64)
    return average((np.exp(exact_logprobs) * (exact_logprobs - logprobs)).sum(-1))


@dataclass(frozen=True)
class GreedyResult:
    tokens: list[int]  # the prompt, then the generated tokens
    logits: list[np.ndarray]  # the logits from which each generated token was picked
    output: RequestOutput


def generate_greedy(llm, prompt, count, images=()):
    """Generates exactly `count` tokens at temperature 0."""
    logits = []
    errors = []
    done = threading.Event()

    def on_token(_):
        if len(logits) == count:
            done.set()
        return len(logits) < count

    def on_error(error):
        errors.append(error)
        done.set()

    request = Request(
        prompt=prompt,
        images=images,
        max_tokens=count,
        sampling=Sampling(temperature=0),
        on_token=on_token,
        on_error=on_error,
        on_logits=logits.append,
    )
    llm.engine.submit(request)
    assert done.wait(_TIMEOUT_SECONDS)
    assert not errors and len(logits) == count, errors
    return GreedyResult([*prompt, *request.output.tokens], logits, request.output)


def greedy_ids(llm, prompt, count):
    return generate_greedy(llm, prompt, count).output.tokens
