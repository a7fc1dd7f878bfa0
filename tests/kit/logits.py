"""Small helpers for comparing whole models."""

import random
import threading

import jax
import numpy as np

from llmdeploy.engine.request import Request
from llmdeploy.spec.recipe import Sampling


def recipe(path, kernels="xla", cache="f32", **serving):
    return {
        "model": {"source": path},
        "kernels": kernels,
        "quantization": {"kv_cache": cache},
        "serving": {"context": 1024, "parallel": 3} | serving,
    }


def ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, 384, count).tolist()


def divergence(exact_logits, logits, average=np.mean):
    """KL divergence, over the positions."""
    p, q = (np.asarray(jax.nn.log_softmax(x), np.float64) for x in (exact_logits, logits))
    return average((np.exp(p) * (p - q)).sum(-1))


def greedy_request(llm, prompt, count):
    """The finished request, with the logits behind each token as `seen`."""
    seen, finished = [], threading.Event()

    def deliver(token):
        if isinstance(token, Exception) or len(seen) == count:
            finished.set()
        return len(seen) < count

    request = Request(
        prompt, count, Sampling(temperature=0), random.Random(), deliver, observe=seen.append
    )
    llm.engine.submit(request)
    assert finished.wait(120) and len(seen) == count
    request.seen = seen
    return request


def greedy_ids(llm, prompt, count):
    return greedy_request(llm, prompt, count).tokens[len(prompt) :]
