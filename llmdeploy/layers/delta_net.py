"""The gated delta net: a causal convolution, then a state that each token decays and corrects."""

from functools import partial

import jax
import jax.numpy as jnp

from llmdeploy.arch.blocks.delta_net import GatedDeltaNet
from llmdeploy.layers import recurrent
from llmdeploy.layers.scope import Scope
from llmdeploy.layers.tensor_parallel import row_parallel_project
from pallas_kernels.conv_form import ConvForm


def forward(
    block: GatedDeltaNet, scope: Scope, x: jax.Array, residual: jax.Array | None
) -> jax.Array:
    heads = block.local_heads
    weights = scope.weights

    qkv = scope.project(x, "attn_qkv", norm="attn_norm")
    form = ConvForm(normed_heads=heads, epsilon=scope.norm_eps)
    qkv = recurrent.convolve(scope, qkv, "ssm_conv1d", form).reshape(len(x), -1, heads.head_dim)

    gates = scope.project(x, "attn_gate", "ssm_alpha", "ssm_beta", norm="attn_norm")
    value_size = heads.num_v_heads * heads.head_dim
    gate, alpha, beta = jnp.split(gates, [value_size, value_size + heads.num_v_heads], 1)
    log_decay = weights["ssm_a"] * jax.nn.softplus(alpha + weights["ssm_dt.bias"])

    delta_rule = partial(scope.ops.delta_rule, heads=heads)
    y = recurrent.advance(scope, delta_rule, (qkv, log_decay, jax.nn.sigmoid(beta)))
    y = scope.rms_norm("ssm_norm")(y).reshape(gate.shape) * jax.nn.silu(gate)
    y = recurrent.after_state_is_written(scope, y)
    return row_parallel_project(scope, y, "ssm_out", residual, block.tp_size)
