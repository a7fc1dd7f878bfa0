"""`model.weights: random` must load the experts evenly, or its benchmarks would mislead."""

import jax
import numpy as np

import llmdeploy
from pallas_kernels import composed

NUM_LAYERS = 2
NUM_TOKENS = 256
# These two are gpt-oss-20b's.
NUM_EXPERTS = 32
TOP_K = 4


def test_random_weights_spread_tokens_over_the_experts(model_file, monkeypatch):
    routed = []  # the chosen experts, for each call of a router
    route = composed.route

    def recording_route(*arguments):
        expert_ids, expert_weights = route(*arguments)
        jax.debug.callback(lambda ids: routed.append(np.array(ids)), expert_ids)
        return expert_ids, expert_weights

    monkeypatch.setattr(composed, "route", recording_route)
    model = {"source": model_file("gpt-oss-20b", layers=NUM_LAYERS), "weights": "random"}
    with llmdeploy.load({"model": model, "serving": {"context": 512, "parallel": 1}}) as llm:
        routed.clear()
        llm.logits(np.random.default_rng(0).integers(0, 200_000, NUM_TOKENS))
    even_load = NUM_TOKENS * TOP_K / NUM_EXPERTS
    for layer in range(NUM_LAYERS):
        expert_ids = np.concatenate(routed[layer::NUM_LAYERS]).ravel()
        relative_load = np.bincount(expert_ids, minlength=NUM_EXPERTS) / even_load
        assert relative_load.min() > 0.3
        assert relative_load.max() < 2.5
