"""Runs a `project` kernel on random inputs, and compares it with float64."""

import jax
import numpy as np

from pallas_kernels.formats import FORMATS
from pallas_kernels.matrix import Matrix
from pallas_kernels.operands import Linear, RMSNorm
from tests.kit.blocks import random_matrix

TOP_K = 2


def worst_relative_error(actual, expected):
    """The largest relative L2 error of any vector along the last axis."""
    errors = np.linalg.norm(np.float64(actual) - expected, axis=-1)
    return (errors / np.linalg.norm(expected, axis=-1)).max()


def matmul_error(
    kernel, layout, types, rows, columns, tokens, *, live=None, gate=None, experts=0, extras=""
):
    """Returns the worst token's relative error, with a matrix for each weight type in `types`.

    Only the first `live` tokens count, and the rest are NaN. `extras` holds any of the words norm,
    scale, bias, residual, per_pair (x has a row for each chosen expert) and absent (expert 0 is on
    another device).
    """
    rng = np.random.default_rng(1)
    live = live or tokens
    routes = None
    if experts:
        routes = np.int32([rng.permutation(experts)[:TOP_K] for _ in range(tokens)])
    x_shape = (tokens, TOP_K, columns) if "per_pair" in extras else (tokens, columns)
    x = rng.standard_normal(x_shape).astype(np.float32)
    x[live:] = np.nan
    exact_x = x.astype(np.float64)
    norm = None
    if "norm" in extras:
        x = 30 * x  # which the norm must undo
        norm = RMSNorm(rng.uniform(0.5, 1.5, columns).astype(np.float32), 1e-5)
        exact_x = exact_x / np.sqrt((exact_x**2).mean(-1, keepdims=True)) * norm.weight

    shape = (experts, rows, columns) if experts else (rows, columns)
    linears = []
    products = []
    for name in types:
        raw, weights = random_matrix(name, shape, rng)
        bias = np.float32(rng.normal(size=shape[:-1])) if "bias" in extras else None
        scale = np.float32(rng.uniform(0.5, 2, experts or 1)) if "scale" in extras else None
        linears.append(Linear(Matrix.from_gguf(layout(FORMATS[name]), raw, shape), bias, scale))
        products.append(_exact_product(exact_x, weights, scale, bias, routes))
    if gate:
        expected = gate(*products, np.exp, np.maximum, np.minimum)
    else:
        expected = np.concatenate(products, -1)
    residual = None
    if "residual" in extras:
        residual = np.float32(rng.normal(size=expected.shape))
        expected = expected + residual

    needs_result = np.arange(tokens) < live
    if "absent" in extras:
        needs_result = needs_result[:, None] & (routes != 0)
        routes = np.where(routes == 0, experts, routes)
    actual = jax.jit(kernel, static_argnames="gate")(
        x, linears, np.int32([live, 0]), norm=norm, gate=gate, residual=residual, routes=routes
    )
    assert actual.shape == expected.shape
    return worst_relative_error(np.asarray(actual)[needs_result], expected[needs_result])


def _exact_product(x, weights, scale, bias, routes):
    if scale is not None:
        weights = (weights.T * scale).T
    if routes is None:
        y = x @ weights.T
        return y if bias is None else y + bias
    y = (weights[routes] @ x.reshape(len(x), -1, x.shape[-1], 1))[..., 0]
    return y if bias is None else y + bias[routes]
