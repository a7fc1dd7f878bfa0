"""The last block of a vision encoder. The patches of each token are next to each other."""

import jax
import jax.numpy as jnp

from llmdeploy.arch.blocks.mlp import EXACT_GELU
from llmdeploy.arch.blocks.patch_merger import MlpPatchMerger, PoolingPatchMerger
from llmdeploy.layers.scope import Scope
from pallas_kernels.operands import RMSNorm


def mlp_forward(block: MlpPatchMerger, scope: Scope, x: jax.Array, residual: None) -> jax.Array:
    merged = scope.layer_norm("v.post_ln", x).reshape(len(x) // block.patches_per_token, -1)
    return _mlp(scope, merged, "mm.0", "mm.2")


def deepstack_forward(scope: Scope, x: jax.Array, patches_per_token: int) -> jax.Array:
    """Unlike the last merger, it applies its norm after joining the patches."""
    merged = scope.layer_norm("norm", x.reshape(len(x) // patches_per_token, -1))
    return _mlp(scope, merged, "fc1", "fc2")


def _mlp(scope: Scope, x: jax.Array, first: str, second: str) -> jax.Array:
    return scope.project(scope.project(x, first, gate=EXACT_GELU), second)


def pooling_forward(
    block: PoolingPatchMerger, scope: Scope, x: jax.Array, residual: None
) -> jax.Array:
    hidden_size = x.shape[1]
    x = x.reshape(-1, block.patches_per_token, hidden_size).mean(1) * hidden_size**0.5
    if "v.std_bias" in scope.weights and "v.std_scale" in scope.weights:
        x = (x - scope.weights["v.std_bias"]) * scope.weights["v.std_scale"]
    return scope.project(RMSNorm(jnp.ones(1), scope.norm_eps)(x), "mm.input_projection")
