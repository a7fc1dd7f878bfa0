"""One call of a `project` kernel, beside its float64 answer on the gguf package's values."""

import jax
import numpy as np

from pallas_kernels.formats import FORMATS
from pallas_kernels.matrix import Matrix
from pallas_kernels.operands import Linear, RMSNorm
from tests.kit.blocks import random_matrix


def matmul_error(
    kernel, layout, types, rows, columns, tokens, *, live=None, gate=None, experts=0, extras=""
):
    """The worst token's relative error.

    `extras`: any of norm, scale, bias, residual, per_pair, and absent (routes past the experts).
    """
    rng, live, used = np.random.default_rng(1), live or tokens, 2
    stack = (experts,) if experts else ()
    routes = np.int32([rng.permutation(experts)[:used] for _ in range(tokens)]) if stack else None
    x = rng.standard_normal((tokens, *[used] * ("per_pair" in extras), columns)).astype(np.float32)
    x[live:] = np.nan
    exact, norm = x.astype(np.float64), None
    if "norm" in extras:
        x = 30 * x
        norm = RMSNorm(rng.uniform(0.5, 1.5, columns).astype(np.float32), 1e-5)
        exact = exact / np.sqrt((exact**2).mean(-1, keepdims=True)) * norm.weight
    linears, products = [], []
    for name in types:
        raw, values = random_matrix(name, (*stack, rows, columns), rng)
        bias = np.float32(rng.normal(size=values.shape[:-1])) if "bias" in extras else None
        scale = np.float32(rng.uniform(0.5, 2, experts or 1)) if "scale" in extras else None
        values = values if scale is None else (values.T * scale).T
        linears.append(
            Linear(Matrix.from_gguf(layout(FORMATS[name]), raw, values.shape), bias, scale)
        )
        if stack:
            y = (values[routes] @ exact.reshape(tokens, -1, columns, 1))[..., 0]
        else:
            y = exact @ values.T
        products.append(y if bias is None else y + (bias[routes] if stack else bias))
    expected = (
        gate(*products, np.exp, np.maximum, np.minimum) if gate else np.concatenate(products, -1)
    )
    residual = np.float32(rng.normal(size=expected.shape)) if "residual" in extras else None
    expected = expected if residual is None else expected + residual
    wanted = np.arange(tokens) < live
    if "absent" in extras:
        wanted = wanted[:, None] & (routes != 0)
        routes = np.where(routes == 0, experts, routes)
    got = jax.jit(kernel, static_argnames="gate")(
        x, linears, np.int32([live, 0]), norm=norm, gate=gate, residual=residual, routes=routes
    )
    assert got.shape == expected.shape
    got, expected = np.float64(got)[wanted], expected[wanted]
    return (np.linalg.norm(got - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()
