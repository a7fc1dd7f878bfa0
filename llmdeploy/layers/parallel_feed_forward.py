"""An MLP and a mixture of experts side by side."""

import jax

from llmdeploy.arch.blocks.parallel_feed_forward import ParallelFeedForward
from llmdeploy.layers import mlp, moe
from llmdeploy.layers.scope import Scope


def forward(
    block: ParallelFeedForward, scope: Scope, x: jax.Array, residual: jax.Array | None
) -> jax.Array:
    dense = mlp.forward(block.mlp, scope, x, residual=None)
    sparse = moe.forward(block.moe, scope, x, residual=None)
    y = scope.rms_norm("post_ffw_norm_1")(dense) + scope.rms_norm("post_ffw_norm_2")(sparse)
    return y if residual is None else residual + y
