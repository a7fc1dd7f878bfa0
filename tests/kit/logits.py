"""Small helpers for comparing whole models."""

import jax
import numpy as np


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
