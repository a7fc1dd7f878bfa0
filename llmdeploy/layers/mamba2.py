"""Mamba-2: a causal convolution, a selective scan, and a gated RMS norm of each group of heads."""

from functools import partial

import jax
from jax import lax

from llmdeploy.arch.blocks.mamba2 import Mamba2
from llmdeploy.layers import recurrent
from llmdeploy.layers.scope import Scope
from llmdeploy.layers.tensor_parallel import all_reduce, row_parallel_project
from pallas_kernels.conv_form import ConvForm


def forward(block: Mamba2, scope: Scope, x: jax.Array, residual: jax.Array | None) -> jax.Array:
    heads = block.local_heads
    weights = scope.weights

    # A row holds z, then x, B and C, then dt. The kernels read their parts where these lie.
    projected = scope.project(x, "ssm_in", norm="attn_norm")
    xbc = recurrent.convolve(
        scope, projected, "ssm_conv1d", ConvForm(first_column=heads.inner_size)
    )
    dt = jax.nn.softplus(projected[:, -heads.num_heads :] + weights["ssm_dt.bias"])

    a, d = (weights[name].reshape(-1) for name in ("ssm_a", "ssm_d"))
    scan = partial(scope.ops.selective_scan, heads=heads, a=a, d=d)
    y = recurrent.advance(scope, scan, (xbc, dt), z=projected)
    if heads.num_groups == 1 and block.tp_size == 1:  # the matmul can apply a norm of whole rows
        y = recurrent.after_state_is_written(scope, y)
        return scope.project(y, "ssm_out", norm="ssm_norm", residual=residual)
    y = recurrent.after_state_is_written(scope, _norm_groups(block, scope, y))
    return row_parallel_project(scope, y, "ssm_out", residual, block.tp_size)


def _norm_groups(block: Mamba2, scope: Scope, y: jax.Array) -> jax.Array:
    groups = y.reshape(len(y), block.local_heads.num_groups, -1)
    sum_of_squares = (groups * groups).sum(-1, keepdims=True)
    if block.splits_a_group:
        sum_of_squares = all_reduce(sum_of_squares, block.tp_size)
    scale = lax.rsqrt(sum_of_squares / block.heads.group_size + scope.norm_eps)
    return (groups * scale * scope.weights["ssm_norm.weight"]).reshape(y.shape)
