"""Gemma's per-layer embeddings."""

import jax

from llmdeploy.arch.blocks.mlp import GELU
from llmdeploy.arch.blocks.per_layer_input import LAYER_INPUT, PerLayerEmbedding, PerLayerInput
from llmdeploy.layers.embedding import look_up
from llmdeploy.layers.scope import Scope, activate


def embedding_forward(
    block: PerLayerEmbedding, scope: Scope, x: jax.Array, residual: None
) -> jax.Array:
    """x holds the tokens' embeddings, and `scope.metadata` their ids: [tokens, layers, size]."""
    shape = (len(x), block.num_layers, block.size)
    from_table = look_up(scope, "per_layer_token_embd", scope.metadata).reshape(shape)
    projected = scope.project(x, "per_layer_model_proj").reshape(shape) * x.shape[1] ** -0.5
    normed = scope.rms_norm("per_layer_proj_norm")(projected)
    return (normed + from_table * block.size**0.5) * 0.5**0.5


def forward(
    block: PerLayerInput, scope: Scope, x: jax.Array, residual: jax.Array | None
) -> jax.Array:
    gated = activate(GELU, scope.project(x, "inp_gate"), scope.shared[LAYER_INPUT])
    return scope.project(gated, "proj", residual=residual)
