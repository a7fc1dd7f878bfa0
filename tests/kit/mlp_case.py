"""One call of `feed_forward`, `fused_moe` or `project_heads`, beside its float64 answer."""

import jax
import numpy as np

from pallas_kernels.activation import GatedActivation
from pallas_kernels.composed import Mlp
from pallas_kernels.formats import FORMATS
from pallas_kernels.matrix import Matrix
from pallas_kernels.operands import Linear, RMSNorm
from pallas_kernels.routing import Routing
from tests.kit.blocks import random_matrix


def worst_error(got, expected):
    got = np.float64(got)[: len(expected)]
    return (np.linalg.norm(got - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


def random_linear(layout, name, shape, rng, bias=False):
    raw, values = random_matrix(name, shape, rng)
    biases = np.float32(rng.normal(size=shape[:-1])) * bias
    matrix = Matrix.from_gguf(layout(FORMATS[name]), raw, shape)
    return Linear(matrix, biases if bias else None), np.float64(values), biases


def choose(router, scores, bias):
    """Each token's experts and weights, as DeepSeek-V3's paper gives them."""
    routes, weights = [], []
    for row in np.float64(scores):
        odds = 1 / (1 + np.exp(-row)) if router.sigmoid else np.exp(row) / np.exp(row).sum()
        merit = (odds if bias is None else odds + bias).reshape(router.num_groups, -1).copy()
        group_merit = np.sort(merit)[:, -2:].sum(1)
        merit[np.argsort(-group_merit, kind="stable")[router.top_k_groups :]] = -np.inf
        chosen = np.argsort(-merit.ravel(), kind="stable")[: router.top_k]
        routes.append(chosen)
        weights.append(
            odds[chosen] * router.scale / (odds[chosen].sum() if router.normalized else 1)
        )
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
    """`held` is the range of experts on this device. `gain` scales the norm's weights."""
    rng, live, (width, hidden) = np.random.default_rng(2), live or tokens, sizes or (256, 256)
    held = held or range(experts)
    stack = (len(held),) if router else ()
    shapes = (hidden, width), (hidden, width), (width, hidden)
    linears, values, biases = zip(
        *(
            random_linear(layout, name, (*stack, *shape), rng, bias=bool(router))
            for name, shape in zip(types, shapes, strict=True)
        ),
        strict=True,
    )
    x, residual = rng.standard_normal((2, tokens, width), np.float32)
    x[live:] = np.nan
    norm = RMSNorm(np.float32(gain * rng.uniform(0.5, 1.5, width)), 1e-5)
    normed = x[:live] / np.sqrt(np.mean(np.float64(x[:live]) ** 2, 1, keepdims=True)) * norm.weight

    def network(row, expert=()):
        gate, up = (values[i][expert] @ row + biases[i][expert] for i in range(2))
        return values[2][expert] @ (gate * (1 + np.tanh(gate / 2)) / 2 * up) + biases[2][expert]

    mlp, counts = Mlp(norm, *linears, GatedActivation()), np.int32([live, 0])
    if not router:
        got = jax.jit(ops.feed_forward)(x, mlp, counts, residual)
        return worst_error(got, residual[:live] + np.array(list(map(network, normed))))
    scores = rng.standard_normal((tokens, experts), np.float32)
    scores[live:] = np.nan
    expected = np.float64(residual[:live])
    for token, choices in enumerate(zip(*choose(router, scores[:live], None), strict=True)):
        for expert, weight in zip(*choices, strict=True):
            if expert in held:
                expected[token] += weight * network(normed[token], expert - held.start)
    first = np.int32([held.start]) if len(held) < experts else None
    got = jax.jit(ops.fused_moe)(x, mlp, Routing(router, scores, None, first), counts, residual)
    return worst_error(got, expected)


def heads_error(ops, layout, name, tokens, heads, rows, columns):
    rng = np.random.default_rng(3)
    linear, values, _ = random_linear(layout, name, (heads, rows, columns), rng)
    x = rng.standard_normal((tokens + 1, heads, columns), np.float32)
    x[tokens:] = np.nan
    got = jax.jit(ops.project_heads)(x, linear, np.int32([tokens, 0]))
    return worst_error(got, np.einsum("thc,hrc->thr", x[:tokens], values))
