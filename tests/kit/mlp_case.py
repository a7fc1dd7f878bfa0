"""Runs `feed_forward`, `fused_moe` or `project_heads` on random inputs, against float64."""

import jax
import numpy as np

from pallas_kernels.activation import GatedActivation
from pallas_kernels.composed import Mlp
from pallas_kernels.formats import FORMATS
from pallas_kernels.matrix import Matrix
from pallas_kernels.operands import Linear, RMSNorm
from pallas_kernels.routing import Routing
from tests.kit.blocks import random_matrix
from tests.kit.matmul_case import worst_relative_error


def _random_linear(layout, type_name, shape, rng, has_bias=False):
    """Returns a layer, its weights as float64, and its bias or zeros."""
    raw, weights = random_matrix(type_name, shape, rng)
    bias = np.float32(rng.normal(size=shape[:-1]))
    matrix = Matrix.from_gguf(layout(FORMATS[type_name]), raw, shape)
    if has_bias:
        return Linear(matrix, bias), np.float64(weights), bias
    return Linear(matrix), np.float64(weights), np.zeros_like(bias)


def choose(router, scores, bias):
    """Returns each token's experts and their weights, as DeepSeek-V3's paper gives them."""
    routes = []
    weights = []
    for logits in np.float64(scores):
        if router.sigmoid:
            probabilities = 1 / (1 + np.exp(-logits))
        else:
            probabilities = np.exp(logits) / np.exp(logits).sum()
        biased = probabilities if bias is None else probabilities + bias
        grouped = biased.reshape(router.num_groups, -1).copy()
        group_scores = np.sort(grouped)[:, -2:].sum(1)
        grouped[np.argsort(-group_scores, kind="stable")[router.top_k_groups :]] = -np.inf
        chosen = np.argsort(-grouped.ravel(), kind="stable")[: router.top_k]
        divisor = probabilities[chosen].sum() if router.normalized else 1
        routes.append(chosen)
        weights.append(probabilities[chosen] * router.scale / divisor)
    return np.array(routes), np.array(weights)


def mlp_error(
    ops,
    layout,
    types,
    tokens,
    *,
    live=None,
    router=None,
    experts=0,
    held=None,
    gain=1.0,
    sizes=None,
):
    """Returns the worst token's relative error in a dense MLP or, with `router`, a mixture.

    `types` are those of the gate, up and down matrices, or only of up and down for a squared ReLU.
    `held` is the range of experts on this device, `gain` scales the norm's weights, and `sizes` is
    (hidden_size, intermediate_size).
    """
    rng = np.random.default_rng(2)
    live = live or tokens
    hidden_size, intermediate_size = sizes or (256, 256)
    local_experts = held or range(experts)
    leading = (len(local_experts),) if router else ()
    up_shape = (*leading, intermediate_size, hidden_size)
    down_shape = (*leading, hidden_size, intermediate_size)
    is_gated = len(types) == 3
    shapes = (up_shape, up_shape, down_shape) if is_gated else (up_shape, down_shape)
    layers = [
        _random_linear(layout, name, shape, rng, has_bias=router is not None)
        for name, shape in zip(types, shapes, strict=True)
    ]
    linears, weights, biases = zip(*layers, strict=True)
    x, residual = rng.standard_normal((2, tokens, hidden_size), np.float32)
    x[live:] = np.nan
    norm = RMSNorm(np.float32(gain * rng.uniform(0.5, 1.5, hidden_size)), 1e-5)
    normed = x[:live] / np.sqrt(np.mean(np.float64(x[:live]) ** 2, 1, keepdims=True)) * norm.weight

    def exact_mlp(row, expert=()):
        if not is_gated:
            up = weights[0][expert] @ row + biases[0][expert]
            return weights[1][expert] @ np.maximum(up, 0) ** 2 + biases[1][expert]
        gate, up = (weights[i][expert] @ row + biases[i][expert] for i in range(2))
        silu = gate * (1 + np.tanh(gate / 2)) / 2  # this form cannot overflow
        return weights[2][expert] @ (silu * up) + biases[2][expert]

    gate = linears[0] if is_gated else None
    mlp = Mlp(norm, gate, *linears[-2:], GatedActivation(squared_relu=not is_gated))
    live_counts = np.int32([live, 0])
    expected = np.float64(residual[:live])
    if not router:
        expected += [exact_mlp(row) for row in normed]
        actual = jax.jit(ops.feed_forward)(x, mlp, live_counts, residual)
        return worst_relative_error(np.asarray(actual)[:live], expected)

    scores = rng.standard_normal((tokens, experts), np.float32)
    scores[live:] = np.nan
    routes, route_weights = choose(router, scores[:live], None)
    for token in range(live):
        for expert, weight in zip(routes[token], route_weights[token], strict=True):
            if expert in local_experts:
                expected[token] += weight * exact_mlp(normed[token], expert - local_experts.start)
    first_expert = np.int32([local_experts.start]) if len(local_experts) < experts else None
    routing = Routing(router, scores, first_expert=first_expert)
    actual = jax.jit(ops.fused_moe)(x, mlp, routing, live_counts, residual)
    return worst_relative_error(np.asarray(actual)[:live], expected)


def heads_error(ops, layout, name, tokens, heads, rows, columns):
    """Returns the worst relative error of `project_heads`, with weights of the type `name`."""
    rng = np.random.default_rng(3)
    linear, weights, _ = _random_linear(layout, name, (heads, rows, columns), rng)
    x = rng.standard_normal((tokens + 1, heads, columns), np.float32)
    x[tokens:] = np.nan
    actual = jax.jit(ops.project_heads)(x, linear, np.int32([tokens, 0]))
    expected = np.einsum("thc,hrc->thr", x[:tokens], weights)
    return worst_relative_error(np.asarray(actual)[:tokens], expected)
