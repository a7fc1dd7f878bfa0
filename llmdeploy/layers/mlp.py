"""The dense feed-forward network."""

import jax
import jax.numpy as jnp

from llmdeploy.arch.blocks.mlp import Mlp
from llmdeploy.layers.scope import Scope
from llmdeploy.layers.tensor_parallel import (
    all_reduce,
    on_first_device,
)
from pallas_kernels.composed import Mlp as MlpWeights


def forward(block: Mlp, scope: Scope, x: jax.Array, residual: jax.Array | None) -> jax.Array:
    partial_sum = forward_on_device(block, scope, x, on_first_device(residual, block.tp_size))
    return all_reduce(partial_sum, block.tp_size)


def forward_on_device(
    block: Mlp, scope: Scope, x: jax.Array, residual: jax.Array | None
) -> jax.Array:
    """This device's part of the result, before the all-reduce."""
    gate, up, down = (f"ffn_{name}{block.suffix}" for name in ("gate", "up", "down"))
    # Quantizing on loading pads a matrix to whole blocks.
    padding = scope.linear(down).matrix.columns - block.intermediate_size // block.tp_size
    inputs = (gate, up) if block.gated else (up,)
    if block.norm and not block.layer_norm and not padding:
        weights = MlpWeights(
            norm=scope.rms_norm(block.norm),
            gate=scope.linear(gate) if block.gated else None,
            up=scope.linear(up),
            down=scope.linear(down),
            activation=block.activation,
        )
        return scope.ops_for_all(*inputs, down).feed_forward(x, weights, scope.live, residual)

    rms_norm = None
    if block.norm and block.layer_norm:
        x = scope.layer_norm(block.norm, x)
    else:
        rms_norm = block.norm
    intermediate = scope.project(x, *inputs, norm=rms_norm, gate=block.activation)
    return scope.project(jnp.pad(intermediate, ((0, 0), (0, padding))), down, residual=residual)
